//! A job's own request, as `neap rerun` starts from it and the archive stores it.

use neap_protocol::api::{JobDetail, Rerun};
use neap_spec::array::Array;
use neap_spec::environment::{self, Choices};
use neap_spec::ids::JobId;
use neap_spec::job::{JobKind, Sizing, Work};
use neap_spec::program::Program;
use neap_spec::request::{JobRequest, Purpose, RangeRequest, ServingRequest, Totals};
use neap_spec::states::JobState;
use neap_spec::units::{Time, format_duration};
use neap_spec::{is_default, nonzero};
use serde::{Deserialize, Deserializer, Serialize};

use super::program::check_choices;
use super::shape::shape_request;
use crate::refusal::Refusal;
use crate::state::State;

/// A job's request in the archive. An element has none there, since its array's serves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct StoredRequest {
    pub job: JobId,
    #[serde(rename = "submission", deserialize_with = "ignoring_unknown_options")]
    pub request: JobRequest,
    /// The request leaves out the options that were left to the policy. Release 3afa9a4 stored every value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_as_asked: bool,
    /// The environment has lost its inherited variables, and has only those that the job chose.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_forgotten: bool,
}

/// The API refuses an unknown option, but the archive may hold one from a later release.
fn ignoring_unknown_options<'de, D: Deserializer<'de>>(deserializer: D) -> Result<JobRequest, D::Error> {
    // A flattened struct is shown only the fields that it knows.
    #[derive(Default, Deserialize)]
    struct Known<T> {
        #[serde(flatten)]
        options: T,
    }
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Stored {
        range: Known<RangeRequest>,
        serving: Known<ServingRequest>,
        totals: Known<Totals>,
        #[serde(flatten)]
        rest: JobRequest,
    }
    let Stored { range, serving, totals, rest } = Stored::deserialize(deserializer)?;
    Ok(JobRequest { range: range.options, serving: serving.options, totals: totals.options, ..rest })
}

pub fn stored_request(state: &State, id: JobId) -> StoredRequest {
    let has_forgotten = state.array_or_self(&state.jobs()[&id]).spec.program.has_forgotten;
    StoredRequest { job: id, request: request_of(state, id), is_as_asked: true, has_forgotten }
}

/// The inverse of `resolve`: the request that gives the job as it is now, without its dependencies.
///
/// A job in memory keeps only its spec, which records the options that were left to the policy. A copy of the request
/// would double a job's size, and every update would have to keep the two in step.
pub fn request_of(state: &State, id: JobId) -> JobRequest {
    let job = &state.jobs()[&id];
    let (spec, defaults) = (&job.spec, state.defaults_of(&job.spec));
    let program = Program::clone(&state.array_or_self(job).spec.program);
    let (notify, notify_to) =
        state.array_or_self(job).spec.notify.as_ref().map(|each| each.words()).unwrap_or_default();
    let mut common = JobRequest {
        notify,
        notify_to,
        name: Some(spec.name.to_string()),
        comment: state.array_or_self(job).spec.comment.as_deref().map(str::to_owned),
        user: Some(spec.association.user.to_string()),
        bank: (!defaults.bank).then(|| spec.association.bank.to_string()),
        queue: spec.queue.as_deref().filter(|_| !defaults.queue).map(str::to_owned),
        nice: nonzero(spec.nice),
        grace: (!defaults.grace).then(|| format_duration(spec.grace)),
        command: Some(program.command),
        script: program.script,
        directory: program.directory,
        environment: program.environment.as_deref().cloned(),
        chosen: program.chosen.into_inner(),
        umask: program.umask,
        ..shape_request(&spec.shape, &defaults).or(program.options.into_inner().into())
    };
    if let Some(&Sizing { max_nodes, gpus, cores, memory, totals, .. }) = spec.sizing.as_deref() {
        common = JobRequest { max_nodes, gpus, cores, memory_bytes: memory, totals, ..common };
    }
    match spec.work {
        Work::Training { nodes, preemptible, time_limit } => JobRequest {
            nodes: spec.sizing.as_ref().map_or((!defaults.nodes).then_some(nodes), |sizing| sizing.nodes),
            begin: spec.timing.begin.map(Time::rfc3339),
            singleton: nonzero(spec.timing.singleton),
            requeue_at_limit: nonzero(spec.timing.requeue_at_limit),
            run_once: nonzero(spec.timing.run_once),
            time: time_limit.filter(|_| !defaults.time).map(format_duration),
            preemptible: nonzero(preemptible),
            requeue: nonzero(spec.lease.is_some()),
            retries: nonzero(spec.retries),
            array: spec.array.as_ref().map(ToString::to_string),
            signal: program.warning.map(|warning| warning.to_string()),
            terminal: program.terminal.map(|terminal| terminal.window),
            ..common
        },
        Work::Inference(range) => {
            let (serving, probe) = (&spec.serving, &spec.serving.probe);
            let serving = ServingRequest {
                ready: probe.path.clone(),
                startup_limit: Some(format_duration(probe.startup_limit)),
                unready_limit: Some(format_duration(probe.unready_limit)),
                drain: (!defaults.drain).then(|| format_duration(serving.drain)),
                max_wait: Some(format_duration(serving.max_wait)),
                public: nonzero(serving.public),
                expose: nonzero(serving.expose.clone()),
                target_concurrency: serving.target_concurrency,
                cooldown: serving.target_concurrency.map(|_| format_duration(serving.cooldown)),
                spread: nonzero(serving.spread),
                share: nonzero(serving.share.clone()),
                caller_limit: nonzero(serving.caller_limits.words()),
                no_hand_over: nonzero(serving.no_hand_over),
            };
            let nodes = Some(job.span()).filter(|&nodes| nodes > 1);
            JobRequest { kind: JobKind::Inference, nodes, range: range.into(), serving, ..common }
        }
    }
}

/// For a request from release 3afa9a4, takes cores that equal today's default to be a default.
pub fn guess_defaults(state: &State, stored: &mut StoredRequest) {
    let JobRequest { gpus, cores, .. } = &mut stored.request;
    cores.take_if(|cores| !stored.is_as_asked && *cores == state.default_cores(gpus.unwrap_or(0)));
}

impl StoredRequest {
    /// Removes the inherited variables, which may hold the user's keys.
    pub fn forget_inherited(&mut self) {
        let JobRequest { environment, chosen, .. } = &mut self.request;
        let own = environment.as_ref().map(|all| chosen.without_inherited(all));
        self.has_forgotten |= own != *environment;
        *environment = own;
    }

    /// Returns the request for a new run. `detail` describes this job, or the one element of it that is to run.
    pub fn rerun(self, detail: &JobDetail, mut asked: Rerun) -> Result<JobRequest, Refusal> {
        let (mut request, job) = (self.request, &detail.job);
        Purpose::Rerun.check(&asked.request).map_err(Refusal::Invalid)?;
        let (label, env) = (job.label(), std::mem::take(&mut asked.request.env));
        let only = detail.unsuccessful.as_ref().filter(|_| asked.failed);
        if !job.state.is_finished() && only.is_none() {
            let remedy = "wait for it to end, or cancel it";
            return Err(Refusal::Conflict(format!(
                "job {label} is {}, and would run twice at once; {remedy}",
                job.state
            )));
        }
        if request.terminal.is_some() {
            return Err(Refusal::Conflict(format!("job {label} had a terminal; start another with `neap run --pty`")));
        }
        if asked.failed && job.state == JobState::Succeeded {
            return Err(Refusal::Conflict(format!(
                "job {label} succeeded; to run it again anyway, leave out --failed"
            )));
        }
        if let Some(element) = job.element {
            request.array = Some(element.index.to_string());
        } else if let Some(indices) = only {
            let parse = |text: &str| text.parse::<Array>().map_err(Refusal::Invalid);
            let indices = parse(indices)?.indices;
            let whole = parse(request.array.as_deref().unwrap_or_default())?;
            request.array = Some(Array { indices, ..whole }.to_string());
        }
        if self.has_forgotten || !env.is_empty() {
            check_choices(env.len()).map_err(Refusal::Invalid)?;
            let JobRequest { environment, chosen, directory, .. } = &mut request;
            let earlier = environment.take().unwrap_or_else(|| environment::cleaned(&[]));
            let inherited = match (&asked.caller, self.has_forgotten) {
                (Some(caller), true) => caller.environment.clone(),
                (None, true) => return Err(Refusal::Forgotten(job.id)),
                (_, false) => earlier.clone(),
            };
            let mut variables = chosen.environment(&inherited, &earlier, &env).map_err(Refusal::Invalid)?;
            // The job keeps its directory, wherever the caller is now.
            Choices { directory: true, ..chosen.clone() }.point_at(directory.as_ref(), &mut variables);
            *environment = Some(variables);
        }
        Ok(asked.request.merge(request))
    }
}
