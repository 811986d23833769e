//! A job's steps as Slurm lists them: its script, which is called `batch`, and then the numbered ones.

use std::rc::Rc;
use std::time::Duration;

use neap_protocol::api::StepView;
use neap_spec::ids::NodeName;
use neap_spec::text::printable;
use neap_spec::units::Time;
use nix::sys::signal::Signal;

use super::job_fields::elapsed;
use super::jobs::Job;
use super::states::{self, State};
use super::tres::Tres;

pub struct Step {
    pub job: Rc<Job>,
    /// `batch`, or a number.
    pub id: String,
    pub name: String,
    pub nodes: Vec<NodeName>,
    pub processes: u32,
    pub amounts: Tres,
    pub started: Time,
    pub finished: Option<Time>,
    pub state: State,
    /// The exit code and the signal.
    pub exit: (i32, i32),
}

impl Step {
    pub fn label(&self) -> String {
        format!("{}.{}", self.job.label(), self.id)
    }

    pub fn elapsed(&self) -> Duration {
        elapsed(self.started, self.finished)
    }
}

/// The steps of a job's latest attempt. The job must have been fetched with its particulars.
pub fn steps_of(job: &Rc<Job>) -> Vec<Step> {
    let numbered = job.row.particulars.iter().flat_map(|particulars| &particulars.steps);
    let numbered = numbered.filter(|step| job.row.run.is_some() && step.attempt == job.row.attempt);
    batch_step(job)
        .filter(|_| job.is_batch())
        .into_iter()
        .chain(numbered.map(|step| numbered_step(job, step)))
        .collect()
}

fn numbered_step(job: &Rc<Job>, step: &StepView) -> Step {
    let (state, exit) = match (&step.finished_at, step.signal, step.exit_code) {
        (None, ..) => (states::RUNNING, (0, 0)),
        (_, Some(signal), _) => (states::CANCELLED, (0, signal)),
        (.., Some(0)) => (states::COMPLETED, (0, 0)),
        (.., Some(code)) => (states::FAILED, (code, 0)),
        // It was stopped along with its job.
        (.., None) => (states::CANCELLED, (0, Signal::SIGTERM as i32)),
    };
    let (nodes, whole) = (step.nodes.len() as u64, job.amounts());
    // A step shares all of its job's memory on each of its nodes.
    let memory = whole.memory / whole.nodes.max(1) * nodes;
    Step {
        job: job.clone(),
        id: step.id.to_string(),
        name: printable(&step.name),
        nodes: step.nodes.clone(),
        processes: step.processes,
        amounts: Tres { nodes, cores: step.cores.into(), memory, gpus: step.gpus.into() },
        started: Time::from_rfc3339(&step.started_at).unwrap_or_default(),
        finished: step.finished_at.as_deref().and_then(Time::from_rfc3339),
        state,
        exit,
    }
}

fn batch_step(job: &Rc<Job>) -> Option<Step> {
    let (whole, first) = (job.allocated()?, job.nodes().first()?);
    let (code, signal) = job.row.end.as_ref().map_or((None, None), |end| (end.exit_code, end.exit_signal));
    let (state, exit) = match job.state() {
        states::RUNNING | states::COMPLETING => (states::RUNNING, (0, 0)),
        state @ (states::COMPLETED | states::OUT_OF_MEMORY) => (state, job.exit()),
        states::FAILED if signal.is_none() => (states::FAILED, job.exit()),
        _ => (states::CANCELLED, signal.map_or((code.unwrap_or(0), 0), |signal| (0, signal))),
    };
    let [cores, memory, gpus] = [whole.cores, whole.memory, whole.gpus].map(|amount| amount / whole.nodes);
    Some(Step {
        job: job.clone(),
        id: "batch".to_owned(),
        name: "batch".to_owned(),
        nodes: vec![first.clone()],
        processes: 1,
        amounts: Tres { nodes: 1, cores, memory, gpus },
        started: job.started()?,
        finished: job.finished(),
        state,
        exit,
    })
}

/// The worst exit of the numbered steps.
pub fn derived_exit(steps: &[Step]) -> (i32, i32) {
    steps.iter().filter(|step| step.id != "batch").map(|step| step.exit).max().unwrap_or_default()
}
