//! Turns a submission into a job, or says why it can never run.

mod amend;
mod changes;
mod program;
mod recipe;
mod serving;
mod update;

pub use amend::{Leeway, amend};
pub use changes::too_late;
pub use program::check_program;
pub use recipe::{Recipe, guess_defaults, recipe};
pub use update::{abort_update, forecast_update, scale, update};

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use neap_policy::{Limit, Queue};
use neap_protocol::api::{JobName, RangeRequest, ReservedName, ServingRequest, Submission};
use neap_spec::array::Array;
use neap_spec::capability::Capabilities;
use neap_spec::ids::{check_label, check_model_name};
use neap_spec::job::{Defaults, Dependency, Ending, JobKind, JobSpec, ReplicaRange, Shape, Work};
use neap_spec::labels::parse_constraint;
use neap_spec::program::Program;
use neap_spec::serving::Serving;
use neap_spec::text::counted;
use neap_spec::units::{format_duration, format_size, parse_duration};

use self::program::{name_after, terminal, warning};
use self::serving::resolve_serving;
use crate::refusal::Refusal;
use crate::state::{Demand, State};
use crate::{limits, view};

const USUAL_GRACE: Duration = Duration::from_secs(30);
/// Every view of an array has them.
const LONGEST_INDICES: usize = 64 << 10;
/// Each element has a copy, in memory and in every snapshot.
const ALL_CONSTRAINTS: usize = 16 << 20;
const MOST_DEPENDENCIES: usize = 1000;

pub fn admit(state: &State, user: &str, submission: Submission) -> Result<JobSpec, Refusal> {
    let spec = complete(state, user, submission)?;
    if let Some(job) = state.index().by_name.get(&spec.name).filter(|_| matches!(spec.work, Work::Inference(_))) {
        let message =
            format!("job {job} is already called {}; change it with `neap update`, or choose another name", spec.name);
        return Err(Refusal::Conflict(message));
    }
    if matches!(spec.work, Work::Inference(_)) {
        check_name_is_free(state, &spec.name, user)?;
    }
    let active = state.accounts().get(&spec.association).map_or(0, |account| account.active_jobs);
    let added = spec.array.as_ref().map_or(1, |array| u64::from(array.indices.count()));
    let most = state.policy().limit(&spec.association, Limit::ActiveJobs);
    if let Some(most) = most.filter(|&most| active + added > most) {
        let (user, bank, jobs) = (&spec.association.user, &spec.association.bank, counted(active, "unfinished job"));
        let remedy = match added {
            1 => "; wait for one to end, or cancel one".to_owned(),
            _ => format!(", and this array would add {added}; submit a smaller one"),
        };
        return Err(Refusal::Conflict(format!(
            "max_active_jobs is {most}, and {user} has {jobs} in the bank {bank}{remedy}"
        )));
    }
    check_possible(state, &spec)?;
    Ok(spec)
}

/// Fills in the defaults.
fn complete(state: &State, user: &str, submission: Submission) -> Result<JobSpec, Refusal> {
    check_label("a user's name", user).map_err(Refusal::Invalid)?;
    let association = state.policy().association(user, submission.bank.as_deref()).map_err(Refusal::Conflict)?;
    let queue = state.policy().queue_for(&association.bank, submission.queue.as_deref()).map_err(Refusal::Conflict)?;
    let mut shape = resolve_shape(state, &submission).map_err(Refusal::Invalid)?;
    let mut work = work(&submission, &shape).map_err(Refusal::Invalid)?;
    let own_labels = shape.constraint.clone();
    if let Some((name, queue)) = queue {
        join_queue(name, queue, &mut shape, &mut work).map_err(Refusal::Conflict)?;
    }
    let labels: Vec<String> = shape.constraint.iter().filter(|each| !own_labels.contains(each)).cloned().collect();
    let defaults = Defaults {
        bank: submission.bank.is_none(),
        queue: submission.queue.is_none(),
        cores: submission.cores.is_none(),
        time: submission.time.is_none(),
        grace: submission.grace.is_none(),
        drain: submission.serving.drain.is_none(),
        labels: labels.into(),
    };
    let grace = within_max_grace(state, "--grace", submission.grace.as_deref(), USUAL_GRACE)?;
    let serving = match submission.kind {
        JobKind::Inference => resolve_serving(state, &submission.serving, &Serving::default())?,
        JobKind::Training => Serving::default(),
    };
    let lease = submission.requeue.then_some(state.policy().scheduling.node_lost_after);
    let after = resolve_after(state, &submission)?;
    let array = submission.array.as_deref().map(str::parse).transpose().map_err(Refusal::Invalid)?.map(Arc::new);
    array.iter().try_for_each(|array: &Arc<Array>| check_array(array, &shape)).map_err(Refusal::Invalid)?;
    let terminal = terminal(&submission).map_err(Refusal::Invalid)?;
    let warning = warning(&submission, work).map_err(Refusal::Invalid)?;
    let Submission { kind, name, command, directory, environment, umask, nice, retries, .. } = submission;
    let Submission { script, output, error, chosen, attached: is_attached, .. } = submission;
    let program = Program {
        command,
        directory,
        environment: environment.map(Arc::new),
        umask,
        script,
        output,
        error,
        terminal,
        warning,
        chosen,
        has_forgotten: false,
        is_attached,
    };
    check_program(&program).map_err(Refusal::Invalid)?;
    shape.capabilities = Capabilities::required_by(&program);
    let name = name.unwrap_or_else(|| name_after(&program));
    match kind {
        JobKind::Training => check_label("a job's name", &name),
        JobKind::Inference => check_model_name(&name),
    }
    .map_err(Refusal::Invalid)?;
    Ok(JobSpec {
        name,
        association,
        shape,
        work,
        grace,
        program: Arc::new(program),
        lease,
        serving: serving.into(),
        queue: queue.map(|(name, _)| name.into()),
        nice,
        retries,
        after,
        array,
        element: None,
        defaults: Some(defaults),
    })
}

fn resolve_after(state: &State, submission: &Submission) -> Result<Vec<Dependency>, Refusal> {
    let Submission { after, after_any, after_failure, .. } = submission;
    check_dependencies(submission)?;
    let mut dependencies = BTreeSet::new();
    for (names, on) in [(after, Ending::Success), (after_any, Ending::Any), (after_failure, Ending::Failure)] {
        for name in names {
            let job = match (name, state.find_job(&name.to_string())) {
                (JobName::Id(_), Err(Refusal::Retired(job))) => job,
                (_, found) => found?,
            };
            dependencies.insert(Dependency { job, on });
        }
    }
    Ok(dependencies.into_iter().collect())
}

pub fn resolve_shape(state: &State, submission: &Submission) -> Result<Shape, String> {
    let gpus = submission.gpus.unwrap_or((submission.kind == JobKind::Inference).into());
    let cores = submission.cores.unwrap_or(state.usual_cores(gpus));
    if cores == 0 {
        return Err("a task needs at least 1 core; raise --cores, or leave it out".to_owned());
    }
    if let Some(model) = &submission.gpu_model {
        check_label("--gpu-model", model)?;
        if gpus == 0 {
            return Err("--gpu-model is given, but no GPU is asked for; add --gpus".to_owned());
        }
    }
    let gpu_model = submission.gpu_model.as_ref().map(|model| model.to_lowercase().into());
    let constraint = submission.constraint.as_deref().map(parse_constraint).transpose()?.unwrap_or_default();
    Ok(Shape { gpus, cores, memory: submission.memory_bytes.unwrap_or(0), gpu_model, constraint, ..Shape::default() })
}

pub fn within_max_grace(state: &State, flag: &str, asked: Option<&str>, usual: Duration) -> Result<Duration, Refusal> {
    let most = state.policy().scheduling.max_grace;
    match asked.map(parse_duration).transpose().map_err(Refusal::Invalid)? {
        None => Ok(usual.min(most)),
        Some(grace) if grace <= most => Ok(grace),
        Some(grace) => Err(Refusal::Conflict(format!(
            "max_grace is {}, and this job asks for {}; lower {flag}",
            format_duration(most),
            format_duration(grace)
        ))),
    }
}

/// Refuses a job that is too big by itself, for a limit or for the registered nodes.
pub fn check_possible(state: &State, spec: &JobSpec) -> Result<(), Refusal> {
    let demand = Demand::of(spec).without_capabilities();
    let excesses = limits::excesses(state, &spec.association, &demand);
    let mut problems: Vec<String> = excesses
        .iter()
        .filter(|excess| limits::is_too_big_alone(excess))
        .map(|excess| format!("{}, and this job alone needs {}", limits::describe_limit(excess), excess.needed))
        .collect();
    problems.extend(limits::never_fits(state, &demand));
    if problems.is_empty() {
        return Ok(());
    }
    let advice = "`neap limits` and `neap nodes` show what you can ask for";
    Err(Refusal::Conflict(format!("this job could never run: {}; {advice}", problems.join("; "))))
}

fn check_array(array: &Array, shape: &Shape) -> Result<(), String> {
    if array.to_string().len() > LONGEST_INDICES {
        let most = format_size(LONGEST_INDICES as u64);
        return Err(format!("these indices take over {most} to list; use ranges, or several arrays"));
    }
    let constraint: usize = shape.constraint.iter().map(String::len).sum();
    if constraint.saturating_mul(array.indices.count() as usize) > ALL_CONSTRAINTS {
        return Err("--constraint is too long for so large an array; shorten it, or submit fewer".to_owned());
    }
    Ok(())
}

pub fn check_dependencies(Submission { after, after_any, after_failure, .. }: &Submission) -> Result<(), Refusal> {
    if after.len() + after_any.len() + after_failure.len() > MOST_DEPENDENCIES {
        let remedy = "make those jobs an array, and wait for that";
        return Err(Refusal::Invalid(format!("a job may wait for {MOST_DEPENDENCIES} others; {remedy}")));
    }
    Ok(())
}

pub fn join_queue(name: &str, queue: &Queue, shape: &mut Shape, work: &mut Work) -> Result<(), String> {
    let kind = if matches!(work, Work::Inference(_)) { JobKind::Inference } else { JobKind::Training };
    if let Some(only) = queue.kind.filter(|&only| only != kind) {
        let only = if only == JobKind::Inference { "inference" } else { "training" };
        return Err(format!("the queue {name} takes only {only}; choose another --queue"));
    }
    shape.constraint.extend(queue.labels.iter().cloned());
    shape.constraint.sort();
    shape.constraint.dedup();
    let (time, remedy) = match work {
        Work::Training { time_limit, .. } => {
            *time_limit = time_limit.or(queue.default_time).or(queue.max_time);
            (*time_limit, "lower --time, or choose another --queue")
        }
        Work::Inference(_) => (None, "choose a --queue that has no max_time"),
    };
    match queue.max_time.filter(|&most| time.is_none_or(|time| time > most)) {
        None => Ok(()),
        Some(most) => {
            let asked = time.map_or("inference never ends".to_owned(), |time| {
                format!("this job asks for {}", format_duration(time))
            });
            Err(format!("max_time in the queue {name} is {}, and {asked}; {remedy}", format_duration(most)))
        }
    }
}

fn work(submission: &Submission, shape: &Shape) -> Result<Work, String> {
    if submission.kind == JobKind::Inference {
        if submission.nodes.is_some() || submission.time.is_some() || submission.preemptible || submission.requeue {
            return Err("nodes, time, preemptible and requeue are for training; leave them out here".to_owned());
        }
        if submission.array.is_some() || submission.retries > 0 {
            return Err("array and retries are for training; leave them out here".to_owned());
        }
        return resolve_range(submission.range, shape, None).map(Work::Inference);
    }
    if submission.range != RangeRequest::default() {
        return Err("a range is for inference; leave it out of a training job".to_owned());
    }
    if submission.serving != ServingRequest::default() {
        return Err("serving is for inference; leave it out of a training job".to_owned());
    }
    let nodes = submission.nodes.unwrap_or(1);
    let time_limit = submission.time.as_deref().map(parse_time_limit).transpose()?;
    if nodes == 0 {
        return Err("a job needs at least 1 node; raise --nodes".to_owned());
    }
    Ok(Work::Training { nodes, preemptible: submission.preemptible, time_limit })
}

pub fn parse_time_limit(text: &str) -> Result<Duration, String> {
    let limit = Some(parse_duration(text)?).filter(|limit| !limit.is_zero());
    limit.ok_or_else(|| "a time limit of 0 would stop the job at once; leave out --time for no limit".to_owned())
}

/// An end that is not given stays as it is in `current`. For a new job, it is one replica, or the minimum.
pub fn resolve_range(
    asked: RangeRequest,
    shape: &Shape,
    current: Option<ReplicaRange>,
) -> Result<ReplicaRange, String> {
    let replicas = |end: &str, gpus: Option<u32>, replicas: Option<u32>| match (gpus, shape.gpus) {
        (None, _) => Ok(replicas),
        _ if replicas.is_some() => Err(format!("give --{end}-gpu or --{end}-replicas, not both")),
        (Some(_), 0) => Err(format!("this job's replicas have no GPU; use --{end}-replicas in place of --{end}-gpu")),
        (Some(gpus), each) if gpus % each == 0 => Ok(Some(gpus / each)),
        (Some(gpus), each) => Err(format!("--{end}-gpu is {gpus}, and must be a multiple of a replica's {each} GPUs")),
    };
    let min = replicas("min", asked.min_gpu, asked.min_replicas)?.unwrap_or(current.map_or(1, |range| range.min));
    let max = replicas("max", asked.max_gpu, asked.max_replicas)?.unwrap_or(current.map_or(min, |range| range.max));
    let in_gpus = asked.min_gpu.or(asked.max_gpu).is_some();
    let shown = |replicas: u32| match in_gpus {
        true => counted(u64::from(replicas) * u64::from(shape.gpus), "GPU"),
        false => counted(replicas, "replica"),
    };
    if max < min {
        return Err(format!("the maximum, {}, is below the minimum, {}; raise it", shown(max), shown(min)));
    }
    if max == 0 {
        return Err(
            "a maximum of 0 would never run a replica; give a higher one, with --max-gpu or --max-replicas".to_owned()
        );
    }
    Ok(ReplicaRange { min, max })
}

fn check_name_is_free(state: &State, name: &str, asking: &str) -> Result<(), Refusal> {
    match view::reserved_name(state, name).filter(|reserved| reserved.user != asking) {
        None => Ok(()),
        Some(ReservedName { user, until, .. }) => Err(Refusal::Conflict(format!(
            "the name {name} is {user}'s until {until}, since their clients may still call it; choose another, or \
             ask them or an administrator to run `neap names release {name}`"
        ))),
    }
}
