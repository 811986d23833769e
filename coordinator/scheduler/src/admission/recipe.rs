//! What it takes to run a job again.

use neap_protocol::api::{JobDetail, RangeRequest, Rerun, ServingRequest, Submission};
use neap_spec::array::Array;
use neap_spec::environment::{self, Choices};
use neap_spec::ids::JobId;
use neap_spec::is_default;
use neap_spec::job::{JobKind, Work};
use neap_spec::program::Program;
use neap_spec::states::JobState;
use neap_spec::units::format_duration;
use serde::{Deserialize, Serialize};

use super::program::check_choices;
use crate::refusal::Refusal;
use crate::state::State;
use crate::view;

/// The archive stores these. An element has none there, since its array's serves.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recipe {
    pub job: JobId,
    /// Without dependencies, which were about the first run.
    pub submission: Submission,
    /// It leaves out what was left to the policy. Release 3afa9a4 stored every value.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_as_asked: bool,
    /// Its environment has only the variables that the job chose.
    #[serde(default, skip_serializing_if = "is_default")]
    pub has_forgotten: bool,
}

pub fn recipe(state: &State, id: JobId) -> Recipe {
    let (job, origin) = (&state.jobs()[&id], state.array_or_self(&state.jobs()[&id]));
    let (spec, shape) = (&job.spec, &job.spec.shape);
    let program = Program::clone(&origin.spec.program);
    let Program { command, directory, environment, umask, script, output, error, terminal, warning, .. } = program;
    let defaults = state.defaults_of(spec);
    let labels: Vec<&str> =
        shape.constraint.iter().filter(|each| !defaults.labels.contains(each)).map(|each| &**each).collect();
    let mut submission = Submission {
        name: Some(spec.name.clone()),
        user: Some(spec.association.user.to_string()),
        bank: (!defaults.bank).then(|| spec.association.bank.to_string()),
        gpus: Some(shape.gpus),
        cores: (!defaults.cores).then_some(shape.cores),
        memory_bytes: Some(shape.memory),
        gpu_model: shape.gpu_model.as_deref().map(str::to_owned),
        grace: (!defaults.grace).then(|| format_duration(spec.grace)),
        queue: spec.queue.as_deref().filter(|_| !defaults.queue).map(str::to_owned),
        constraint: Some(labels.join(",")).filter(|labels| !labels.is_empty()),
        nice: spec.nice,
        requeue: spec.lease.is_some(),
        array: spec.array.as_ref().map(ToString::to_string),
        retries: spec.retries,
        signal: warning.map(|warning| warning.to_string()),
        terminal: terminal.map(|terminal| terminal.window),
        command,
        directory,
        environment: environment.as_deref().cloned(),
        umask,
        script,
        output,
        error,
        chosen: program.chosen,
        ..Submission::default()
    };
    match spec.work {
        Work::Training { nodes, preemptible, time_limit } => {
            (submission.nodes, submission.preemptible) = (Some(nodes), preemptible);
            submission.time = time_limit.filter(|_| !defaults.time).map(format_duration);
        }
        Work::Inference(range) => {
            let view = view::serving_view(state, job);
            submission.kind = JobKind::Inference;
            submission.range =
                RangeRequest { min_replicas: Some(range.min), max_replicas: Some(range.max), ..Default::default() };
            submission.serving = ServingRequest {
                unready_limit: view.ready.as_ref().map(|_| view.unready_limit),
                cooldown: view.target_concurrency.map(|_| view.cooldown),
                ready: view.ready,
                startup_limit: Some(view.startup_limit),
                drain: (!defaults.drain).then_some(view.drain),
                max_wait: Some(view.max_wait),
                public: Some(view.public),
                expose: Some(view.expose).filter(|paths| !paths.is_empty()),
                target_concurrency: view.target_concurrency,
            };
        }
    }
    Recipe { job: id, submission, is_as_asked: true, has_forgotten: program.has_forgotten }
}

/// As [`defaults_of`] does for a job in memory.
pub fn guess_defaults(state: &State, recipe: &mut Recipe) {
    let Submission { gpus, cores, .. } = &mut recipe.submission;
    cores.take_if(|cores| !recipe.is_as_asked && *cores == state.usual_cores(gpus.unwrap_or(0)));
}

impl Recipe {
    /// Leaves it only the variables that the job chose.
    pub fn forget_inherited(&mut self) {
        let Submission { environment, chosen, .. } = &mut self.submission;
        let own = environment.as_ref().map(|all| chosen.without_inherited(all));
        self.has_forgotten |= own != *environment;
        *environment = own;
    }

    /// `detail` is of the job to run again: this recipe's own, or one of its elements.
    pub fn rerun(self, detail: &JobDetail, asked: Rerun) -> Result<Submission, Refusal> {
        let (mut submission, job) = (self.submission, &detail.job);
        let label = job.label();
        let only = detail.unsuccessful.as_ref().filter(|_| asked.failed);
        if !job.state.is_finished() && only.is_none() {
            let remedy = "wait for it to end, or cancel it";
            return Err(Refusal::Conflict(format!(
                "job {label} is {}, and would run twice at once; {remedy}",
                job.state
            )));
        }
        if submission.terminal.is_some() {
            return Err(Refusal::Conflict(format!("job {label} had a terminal; start another with `neap run --pty`")));
        }
        if asked.failed && job.state == JobState::Succeeded {
            return Err(Refusal::Conflict(format!(
                "job {label} succeeded; to run it again anyway, leave out --failed"
            )));
        }
        if let Some(element) = job.element {
            submission.array = Some(element.index.to_string());
        } else if let Some(indices) = only {
            let parse = |text: &str| text.parse::<Array>().map_err(Refusal::Invalid);
            let indices = parse(indices)?.indices;
            let whole = parse(submission.array.as_deref().unwrap_or_default())?;
            submission.array = Some(Array { indices, ..whole }.to_string());
        }
        if self.has_forgotten || !asked.env.is_empty() {
            check_choices(asked.env.len()).map_err(Refusal::Invalid)?;
            let Submission { environment, chosen, directory, .. } = &mut submission;
            let earlier = environment.take().unwrap_or_else(|| environment::cleaned(&[]));
            let inherited = match (&asked.caller, self.has_forgotten) {
                (Some(caller), true) => caller.environment.clone(),
                (None, true) => return Err(Refusal::Forgotten(job.id)),
                (_, false) => earlier.clone(),
            };
            let mut variables = chosen.environment(&inherited, &earlier, &asked.env).map_err(Refusal::Invalid)?;
            // It runs where it ran, wherever the caller is now.
            Choices { directory: true, ..chosen.clone() }.point_at(directory.as_ref(), &mut variables);
            *environment = Some(variables);
        }
        Ok(Submission {
            time: asked.time.or(submission.time),
            gpus: asked.gpus.or(submission.gpus),
            cores: asked.cores.or(submission.cores),
            memory_bytes: asked.memory_bytes.or(submission.memory_bytes),
            gpu_model: asked.gpu_model.or(submission.gpu_model),
            grace: asked.grace.or(submission.grace),
            ..submission
        })
    }
}
