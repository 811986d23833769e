//! Resolves a [`JobRequest`] against the policy into a [`JobSpec`]. `rerun::request_of` is the inverse.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use neap_policy::Queue;
use neap_spec::array::Array;
use neap_spec::capability::Capabilities;
use neap_spec::ids::{check_label, check_model_name};
use neap_spec::job::{
    Defaults, Dependency, JobKind, JobSpec, MAX_COMMENT_LENGTH, ReplicaRange, Shape, Terms, Timing, Work,
};
use neap_spec::nonzero;
use neap_spec::notify::{Notify, Recipient};
use neap_spec::request::{JobName, JobRequest, Purpose, RangeRequest, ServingRequest};
use neap_spec::serving::Serving;
use neap_spec::states::Tier;
use neap_spec::text::counted;
use neap_spec::units::{Time, format_duration, format_size, parse_duration};

use super::fraction::{add_fraction, asks_for_fraction};
use super::program::{name_after, resolve_program};
use super::serving::{resolve_serving, resolve_span};
use super::shape::resolve_shape;
use super::sizing::resolve_size;
use crate::limits;
use crate::refusal::Refusal;
use crate::state::{Demand, State};

const DEFAULT_GRACE: Duration = Duration::from_secs(30);
/// The most bytes that an array's indices may take as text, since every view of the array lists them.
const MAX_INDICES_LENGTH: usize = 64 << 10;
/// In bytes, over all of an array's elements. Each has a copy of the constraint, in memory and in every snapshot.
const MAX_CONSTRAINTS_SIZE: usize = 16 << 20;
const MAX_DEPENDENCIES: usize = 1000;
/// Over all of an array's elements, each of which has a dependency of its own for each array in `--after-each`.
const MAX_ELEMENT_DEPENDENCIES: usize = 500_000;

/// Checks every option, and fills in the defaults.
pub fn resolve(state: &State, user: &str, mut request: JobRequest) -> Result<JobSpec, Refusal> {
    check_label("a user's name", user).map_err(Refusal::Invalid)?;
    let association = state.policy().association(user, request.bank.as_deref()).map_err(Refusal::Conflict)?;
    let queue = state.policy().queue_for(&association.bank, request.queue.as_deref()).map_err(Refusal::Conflict)?;
    let mut shape = resolve_shape(state, &request).map_err(Refusal::Invalid)?;
    let mut work = work(&request, &shape).map_err(Refusal::Invalid)?;
    let own_labels = shape.constraint.clone();
    if let Some((name, queue)) = queue {
        join_queue(name, queue, &mut shape, &mut work).map_err(Refusal::Conflict)?;
    }
    add_fraction(state, &request, &association, &mut shape).map_err(Refusal::Invalid)?;
    if shape.fraction.is_some() {
        request.gpus = Some(shape.gpus);
    }
    let labels: Vec<String> = shape.constraint.iter().filter(|each| !own_labels.contains(each)).cloned().collect();
    let defaults = Defaults {
        bank: request.bank.is_none(),
        queue: request.queue.is_none(),
        nodes: request.nodes.is_none(),
        cores: request.cores.or(request.totals.cores_per_process).or(request.totals.cores_per_gpu).is_none(),
        time: request.time.is_none(),
        grace: request.grace.is_none(),
        drain: request.serving.drain.is_none(),
        labels: labels.into(),
    };
    let mut sizing = None;
    if let Work::Training { nodes, preemptible, .. } = &mut work {
        let tier = if *preemptible { Tier::Preemptible } else { Tier::Guaranteed };
        let fits_limits = |shape: &Shape, count| {
            let demand =
                Demand { tier, shape: shape.clone(), count, span: 1, queue: queue.map(|(name, _)| name.into()) };
            limits::excesses(state, &association, &demand).is_empty()
        };
        let size = resolve_size(state, &request, shape, fits_limits)?;
        (*nodes, shape, sizing, request.nodes) = (size.nodes, size.shape, size.sizing, Some(size.nodes));
    }
    let timing = resolve_timing(state, &request, work).map_err(Refusal::Invalid)?;
    let grace = within_max_grace(state, "--grace", request.grace.as_deref(), DEFAULT_GRACE)?;
    let serving = match request.kind {
        JobKind::Inference => resolve_serving(state, &request, &Serving::default())?,
        JobKind::Training => Serving::default(),
    };
    let lease = (request.requeue == Some(true)).then_some(state.policy().scheduling.node_lost_after);
    let after = resolve_after(state, &request)?;
    let array = resolve_array(&request, &shape).map_err(Refusal::Invalid)?;
    let comment = resolve_comment(&request)?;
    let notify = resolve_notify(&request, None)?;
    let (kind, name) = (request.kind, request.name.clone());
    let (nice, retries) = (request.nice.unwrap_or(0), request.retries.unwrap_or(0));
    let program = resolve_program(request, work).map_err(Refusal::Invalid)?;
    shape.capabilities = Capabilities::required_by(&program)
        | Capabilities::required_for(&shape)
        | Capabilities::required_to_serve(&serving);
    let name = name.unwrap_or_else(|| name_after(&program));
    match kind {
        JobKind::Training => check_label("a job's name", &name),
        JobKind::Inference => check_model_name(&name),
    }
    .map_err(Refusal::Invalid)?;
    let terms = Terms {
        comment,
        notify,
        shape,
        work,
        grace,
        lease,
        serving: serving.into(),
        queue: queue.map(|(name, _)| name.into()),
        nice,
        retries,
        after,
        timing: timing.into(),
        sizing,
        array,
        defaults: Some(defaults),
    };
    Ok(JobSpec { name: name.into(), association, program: Arc::new(program), element: None, terms: terms.into() })
}

pub fn resolve_comment(request: &JobRequest) -> Result<Option<Arc<str>>, Refusal> {
    match request.comment.as_deref().filter(|comment| !comment.is_empty()) {
        Some(comment) if comment.len() > MAX_COMMENT_LENGTH => {
            Err(Refusal::Invalid(format!("a comment may have {MAX_COMMENT_LENGTH} bytes; shorten it")))
        }
        comment => Ok(comment.map(Arc::from)),
    }
}

/// Each of the two options that is left out stays as it is in `old`.
pub fn resolve_notify(request: &JobRequest, old: Option<&Arc<Notify>>) -> Result<Option<Arc<Notify>>, Refusal> {
    if request.notify.is_empty() && request.notify_to.is_empty() {
        return Ok(old.cloned());
    }
    let (on, to) = old.map(|old| old.words()).unwrap_or_default();
    let [on, to] = [(&request.notify, on), (&request.notify_to, to)]
        .map(|(new, old)| if new.is_empty() { old } else { new.clone() });
    Ok(Some(Arc::new(Notify::parse(&on, &to).map_err(Refusal::Invalid)?)))
}

/// Checks only what a caller gives, so that a webhook which is no longer allowed stops no other change to its job.
pub fn check_webhooks(state: &State, request: &JobRequest) -> Result<(), Refusal> {
    let given = Notify::parse(&[], &request.notify_to).map_err(Refusal::Invalid)?;
    let mut urls = given.to.iter().filter_map(Recipient::url);
    urls.try_for_each(|url| state.policy().notifications.allow_webhook(url).map(drop)).map_err(Refusal::Conflict)
}

fn resolve_after(state: &State, request: &JobRequest) -> Result<Vec<Dependency>, Refusal> {
    check_dependencies(request)?;
    let mut dependencies = BTreeSet::new();
    for (name, on) in request.dependencies() {
        let job = match (name, state.find_job(&name.to_string())) {
            (JobName::Id(_), Err(Refusal::Retired(job))) => job,
            (_, found) => found?,
        };
        dependencies.insert(Dependency { job, on });
    }
    Ok(dependencies.into_iter().collect())
}

fn resolve_timing(state: &State, request: &JobRequest, work: Work) -> Result<Timing, String> {
    let [singleton, requeue_at_limit, run_once] =
        [request.singleton, request.requeue_at_limit, request.run_once].map(|flag| flag == Some(true));
    if run_once && request.asks_to_run_again() {
        return Err("--run-once rules out --requeue, --requeue-at-limit and --retries; leave one out".to_owned());
    }
    if requeue_at_limit && matches!(work, Work::Training { time_limit: None, .. }) {
        return Err("--requeue-at-limit does nothing without a time limit; add --time".to_owned());
    }
    let parse = |text: &str| match text.strip_prefix('+') {
        Some(wait) => parse_duration(wait).map(|wait| state.wall_time() + wait),
        None => Time::from_rfc3339(text)
            .ok_or_else(|| format!("{text:?} is not a time to begin; write it like 2026-03-01T08:00:00Z or +2h")),
    };
    Ok(Timing { begin: request.begin.as_deref().map(parse).transpose()?, singleton, requeue_at_limit, run_once })
}

fn resolve_array(request: &JobRequest, shape: &Shape) -> Result<Option<Arc<Array>>, String> {
    let Some(mut array) = request.array.as_deref().map(str::parse::<Array>).transpose()? else {
        return request.array_limit.map_or(Ok(None), |_| Err("--array-limit is for an array; leave it out".to_owned()));
    };
    array.at_once = request.array_limit.map_or(array.at_once, nonzero);
    check_array(&array, shape)?;
    if request.after_each.len() * array.indices.count() as usize > MAX_ELEMENT_DEPENDENCIES {
        return Err("--after-each names too many arrays for so large an array; name fewer, or use --after".to_owned());
    }
    Ok(Some(Arc::new(array)))
}

/// Parses `--grace` or `--drain`, which the policy caps at `max_grace`.
pub fn within_max_grace(
    state: &State,
    flag: &str,
    asked: Option<&str>,
    default: Duration,
) -> Result<Duration, Refusal> {
    let most = state.policy().scheduling.max_grace;
    match asked.map(parse_duration).transpose().map_err(Refusal::Invalid)? {
        None => Ok(default.min(most)),
        Some(grace) if grace <= most => Ok(grace),
        Some(grace) => Err(Refusal::Conflict(format!(
            "max_grace is {}, and this job asks for {}; lower {flag}",
            format_duration(most),
            format_duration(grace)
        ))),
    }
}

fn check_array(array: &Array, shape: &Shape) -> Result<(), String> {
    if array.to_string().len() > MAX_INDICES_LENGTH {
        let most = format_size(MAX_INDICES_LENGTH as u64);
        return Err(format!("these indices take over {most} to list; use ranges, or several arrays"));
    }
    let constraint: usize = shape.constraint.iter().map(String::len).sum();
    if constraint.saturating_mul(array.indices.count() as usize) > MAX_CONSTRAINTS_SIZE {
        return Err("--constraint is too long for so large an array; shorten it, or submit fewer".to_owned());
    }
    Ok(())
}

pub fn check_dependencies(request: &JobRequest) -> Result<(), Refusal> {
    if request.dependencies().count() > MAX_DEPENDENCIES {
        let remedy = "make those jobs an array, and wait for that";
        return Err(Refusal::Invalid(format!("a job may wait for {MAX_DEPENDENCIES} others; {remedy}")));
    }
    Ok(())
}

/// Applies a queue's labels and default time, and checks its kind and `max_time`.
pub fn join_queue(name: &str, queue: &Queue, shape: &mut Shape, work: &mut Work) -> Result<(), String> {
    if let Some(only) = queue.kind.filter(|&only| only != work.kind()) {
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

fn work(request: &JobRequest, shape: &Shape) -> Result<Work, String> {
    let [preemptible, requeue] = [request.preemptible, request.requeue].map(|flag| flag == Some(true));
    if request.kind == JobKind::Inference {
        if request.time.is_some() || preemptible || requeue {
            return Err("time, preemptible and requeue are for training; leave them out here".to_owned());
        }
        if request.array.is_some() || request.retries > Some(0) {
            return Err("array and retries are for training; leave them out here".to_owned());
        }
        let is_for_training = |field: &&str| {
            Purpose::Update.takes(field) && !Purpose::Submit(JobKind::Inference).takes(field) || *field == "paused"
        };
        // These are checked above, or are open to a model through the API.
        let is_allowed =
            |field: &&str| ["preemptible", "requeue", "retries", "after", "after_any", "after_failure"].contains(field);
        if let Some(field) = request.given().filter(is_for_training).find(|field| !is_allowed(field)) {
            return Err(format!("{field} is for training; leave it out here"));
        }
        if asks_for_fraction(request) {
            check_range_of_fractions(request.range)?;
        }
        return resolve_range(request.range, shape, resolve_span(request, 1)?).map(Work::Inference);
    }
    if request.range != RangeRequest::default() {
        return Err("a range is for inference; leave it out of a training job".to_owned());
    }
    if request.serving != ServingRequest::default() {
        return Err("serving is for inference; leave it out of a training job".to_owned());
    }
    let nodes = request.nodes.unwrap_or(1);
    let time_limit = request.time.as_deref().map(parse_time_limit).transpose()?;
    if nodes == 0 {
        return Err("a job needs at least 1 node; raise --nodes".to_owned());
    }
    Ok(Work::Training { nodes, preemptible, time_limit })
}

pub fn parse_time_limit(text: &str) -> Result<Duration, String> {
    let limit = Some(parse_duration(text)?).filter(|limit| !limit.is_zero());
    limit.ok_or_else(|| "a time limit of 0 would stop the job at once; leave out --time for no limit".to_owned())
}

fn check_range_of_fractions(asked: RangeRequest) -> Result<(), String> {
    match asked.min_gpu.or(asked.max_gpu) {
        Some(_) => Err("this job's replicas have parts of GPUs; use --min-replicas and --max-replicas".to_owned()),
        None => Ok(()),
    }
}

/// The minimum defaults to one replica, and the maximum to the minimum.
pub fn resolve_range(asked: RangeRequest, shape: &Shape, span: u32) -> Result<ReplicaRange, String> {
    if shape.fraction.is_some() {
        check_range_of_fractions(asked)?;
    }
    let each = shape.gpus.saturating_mul(span);
    let replicas = |end: &str, gpus: Option<u32>, replicas: Option<u32>| match (gpus, each) {
        (None, _) => Ok(replicas),
        _ if replicas.is_some() => Err(format!("give --{end}-gpu or --{end}-replicas, not both")),
        (Some(_), 0) => Err(format!("this job's replicas have no GPU; use --{end}-replicas in place of --{end}-gpu")),
        (Some(gpus), each) if gpus % each == 0 => Ok(Some(gpus / each)),
        (Some(gpus), each) => Err(format!("--{end}-gpu is {gpus}, and must be a multiple of a replica's {each} GPUs")),
    };
    let min = replicas("min", asked.min_gpu, asked.min_replicas)?.unwrap_or(1);
    let max = replicas("max", asked.max_gpu, asked.max_replicas)?.unwrap_or(min);
    let in_gpus = asked.min_gpu.or(asked.max_gpu).is_some();
    let shown = |replicas: u32| match in_gpus {
        true => counted(u64::from(replicas) * u64::from(each), "GPU"),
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
