//! Jobs and their tasks.

use std::collections::BTreeSet;

use neap_common::api::{Hold, JobDetail, JobKind, JobState, JobView, RequestView, TaskState, TaskView};
use neap_common::ids::{JobId, TaskId};
use neap_common::job::{JobSpec, Work};
use neap_common::units::format_duration;

use crate::Refusal;
use crate::event::{Fate, Outcome};
use crate::holds::hold_for;
use crate::state::{Job, Phase, State, Task, TaskPhase};

impl State {
    /// `reference` is an id, or the name of an unfinished inference job.
    pub fn find_job(&self, reference: &str) -> Result<JobId, Refusal> {
        let by_id = reference.parse().ok().filter(|id| (1..=self.last.job).contains(id)).map(JobId);
        if let Some(id) = by_id.filter(|id| !self.jobs.contains_key(id)) {
            return Err(Refusal::Retired(id));
        }
        by_id.or_else(|| self.index.by_name.get(reference).copied()).ok_or_else(|| {
            let advice = match self.index.unfinished.iter().find(|job| self.jobs[job].spec.name == reference) {
                Some(job) => format!("training goes by its id, and job {job} has that name"),
                None => "give an id from `neap jobs --all`, or an unfinished inference job's name".to_owned(),
            };
            Refusal::Unknown(format!("there is no job {reference:?}; {advice}"))
        })
    }

    pub fn spec(&self, job: JobId) -> &JobSpec {
        &self.jobs[&job].spec
    }

    pub fn job_views(&self, with_finished: bool) -> Vec<JobView> {
        match with_finished {
            true => self.jobs.keys().map(|&id| self.job_view(id)).collect(),
            false => self.index.unfinished.iter().map(|&id| self.job_view(id)).collect(),
        }
    }

    pub fn job_view(&self, id: JobId) -> JobView {
        let job = &self.jobs[&id];
        let state = self.job_state(job);
        let running = self.tasks_of(job).filter(|task| task.running_since.is_some()).count() as u32;
        let (exit_code, message) = match &job.phase {
            Phase::Finished(outcome) => describe_outcome(job, outcome),
            Phase::Stopping(Fate::Finish(outcome)) => (None, describe_outcome(job, outcome).1),
            Phase::Waiting => (None, self.why_never(job).or_else(|| job.message.clone())),
            _ => (None, job.message.clone()),
        };
        JobView {
            id,
            name: job.spec.name.clone(),
            kind: if job.range().is_some() { JobKind::Inference } else { JobKind::Training },
            user: job.association().user.to_string(),
            bank: job.association().bank.to_string(),
            state,
            holds: if state == JobState::Held { self.holds(job) } else { Vec::new() },
            gpus: u64::from(running) * u64::from(job.spec.shape.gpus),
            replicas: if job.range().is_some() { running } else { 0 },
            attempt: job.attempt,
            exit_code,
            endpoint: self.endpoint(job),
            message,
            request: request_view(job),
            submitted_at: job.submitted_at.wall.rfc3339(),
            started_at: job.started_at.map(|moment| moment.wall.rfc3339()),
            finished_at: job.finished_at.map(|moment| moment.wall.rfc3339()),
            revision: job.revision,
            serving: job.range().map(|_| self.serving_view(job).into()),
        }
    }

    pub fn job_detail(&self, id: JobId) -> JobDetail {
        let job = &self.jobs[&id];
        let tasks: BTreeSet<&TaskId> = job.ended_tasks.iter().chain(&job.tasks).collect();
        JobDetail {
            job: self.job_view(id),
            command: Some(job.spec.program.command.clone()),
            directory: job.spec.program.directory.clone(),
            trial_command: job
                .model
                .candidate()
                .filter(|_| !job.is_finished())
                .map(|version| job.version(version).0.command.clone()),
            tasks: tasks.into_iter().map(|task| self.task_view(&self.tasks[task])).collect(),
        }
    }

    pub fn find_task(&self, id: TaskId) -> Result<(JobId, TaskView), Refusal> {
        let unknown = || Refusal::Unknown(format!("there is no task {id}; `neap show JOB` lists a job's tasks"));
        self.tasks.get(&id).map(|task| (task.job, self.task_view(task))).ok_or_else(unknown)
    }

    pub fn is_pausing(&self, job: JobId) -> bool {
        self.jobs[&job].phase == Phase::Stopping(Fate::Pause)
    }

    pub fn is_requeueing(&self, job: JobId) -> bool {
        matches!(self.jobs[&job].phase, Phase::Stopping(Fate::Requeue { .. }))
    }

    pub(crate) fn job_state(&self, job: &Job) -> JobState {
        match &job.phase {
            Phase::Waiting if self.is_held(job) => JobState::Held,
            Phase::Waiting => JobState::Queued,
            Phase::Started if job.started_at.is_some() => JobState::Running,
            Phase::Placed | Phase::Started => JobState::Starting,
            Phase::Stopping(_) => JobState::Stopping,
            Phase::Paused => JobState::Paused,
            Phase::Finished(Outcome::Succeeded) => JobState::Succeeded,
            Phase::Finished(Outcome::Failed { .. } | Outcome::TimedOut { .. }) => JobState::Failed,
            Phase::Finished(Outcome::Cancelled) => JobState::Cancelled,
        }
    }

    pub(crate) fn why_never(&self, job: &Job) -> Option<String> {
        self.never_fits(&job.demand()).map(|problem| format!("it cannot run until nodes are added: {problem}"))
    }

    fn holds(&self, job: &Job) -> Vec<Hold> {
        let own: BTreeSet<Hold> = self.excesses(job.association(), &job.demand()).iter().map(hold_for).collect();
        if own.is_empty() { vec![Hold::BehindHeldJob] } else { own.into_iter().collect() }
    }

    fn task_view(&self, task: &Task) -> TaskView {
        let node = &self.nodes[task.node];
        let (state, exit) = match &task.phase {
            TaskPhase::Planned(_) => (TaskState::Planned, None),
            TaskPhase::Starting => (TaskState::Starting, None),
            TaskPhase::Running => (TaskState::Running, None),
            TaskPhase::Stopping(_) => (TaskState::Stopping, None),
            TaskPhase::Ended(exit) => (TaskState::Ended, Some(exit.clone())),
        };
        let is_planned = state == TaskState::Planned;
        TaskView {
            id: task.id,
            index: task.index,
            attempt: if is_planned { self.jobs[&task.job].starts[task.index as usize] + 1 } else { task.attempt },
            tier: task.tier,
            state,
            node: node.name.clone(),
            simulated: node.hardware.simulated,
            address: node.hardware.address.clone(),
            port: task.listener.map(|(_, port)| port),
            gpus: task.resources.gpus.slots().map(|slot| node.slots[slot].gpu.index).collect(),
            exit,
            replica: self.jobs[&task.job].range().map(|_| self.replica_view(task)),
        }
    }
}

/// The exit code and the message.
fn describe_outcome(job: &Job, outcome: &Outcome) -> (Option<i32>, Option<String>) {
    match outcome {
        Outcome::Succeeded => (Some(0), None),
        Outcome::Failed { exit_code, message } => (*exit_code, Some(message.clone())),
        Outcome::TimedOut { exit_code } => {
            (*exit_code, request_view(job).time.map(|limit| format!("it reached its time limit of {limit}")))
        }
        Outcome::Cancelled => (None, None),
    }
}

fn request_view(job: &Job) -> RequestView {
    let (nodes, preemptible, time_limit) = match job.spec.work {
        Work::Training { nodes, preemptible, time_limit } => (Some(nodes), preemptible, time_limit),
        Work::Inference(_) => (None, false, None),
    };
    let shape = &job.spec.shape;
    RequestView {
        gpus: shape.gpus,
        cores: shape.cores,
        memory_bytes: shape.memory,
        gpu_model: shape.gpu_model.as_deref().map(str::to_owned),
        grace: format_duration(job.spec.grace),
        nodes,
        time: time_limit.map(format_duration),
        preemptible,
        requeue: job.spec.lease.is_some(),
        min_replicas: job.range().map(|range| range.min),
        max_replicas: job.range().map(|range| range.max),
        queue: job.spec.queue.as_deref().map(str::to_owned),
        constraint: shape.constraint.clone(),
        nice: job.spec.nice,
    }
}
