//! Jobs and their tasks.

use std::collections::BTreeSet;

use neap_protocol::api::{Hold, JobDetail, JobView, RequestView, SizeView, TaskState, TaskView};
use neap_spec::array::{Element, Indices};
use neap_spec::exit::LostOutput;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::{JobKind, JobSpec, ReplicaRange, Work};
use neap_spec::states::JobState;
use neap_spec::units::{Time, format_duration};

use super::progress::{array_view, find_element, history};
use crate::Refusal;
use crate::event::{Fate, Outcome};
use crate::holds::hold_for;
use crate::state::{Job, Phase, State, Task, TaskPhase};

impl State {
    /// `reference` is an id, the name of an unfinished inference job, or an element like `7_3`. For an element whose
    /// array has left memory, the refusal has the array.
    pub fn find_job(&self, reference: &str) -> Result<JobId, Refusal> {
        if let Some(element) = Element::parse(reference).filter(|_| !self.index.by_name.contains_key(reference)) {
            let array = &self.jobs[&self.find_job(&element.array.to_string())?].spec.array;
            return self.find_job(&find_element(array.as_deref(), element)?.to_string());
        }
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

    pub fn job_view(&self, id: JobId) -> JobView {
        let job = &self.jobs[&id];
        let state = self.job_state(job);
        let placed = job.elements.iter().flat_map(|elements| &elements.live.placed).map(|each| &self.jobs[each]);
        let running: u32 = placed.chain([job]).map(|job| self.running_tasks(job)).sum();
        let (exit_code, message) = match &job.phase {
            Phase::Finished(outcome) => {
                let (exit_code, message) = describe_outcome(job, outcome);
                let lost = Some(*job.lost_output).filter(|lost| *lost != LostOutput::default());
                let parts = message.into_iter().chain(lost.map(|lost| lost.to_string()));
                (exit_code, parts.reduce(|first, second| format!("{first}; {second}")))
            }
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
            request: request_view(job, self.origin(job)),
            submitted_at: job.submitted_at.wall.rfc3339(),
            started_at: job.started_at.map(|moment| moment.wall.rfc3339()),
            finished_at: job.finished_at.map(|moment| moment.wall.rfc3339()),
            revision: job.revision,
            serving: job.range().map(|_| self.serving_view(job).into()),
            array: array_view(job).map(Box::new),
            element: job.spec.element,
        }
    }

    pub fn job_detail(&self, id: JobId) -> JobDetail {
        let job = &self.jobs[&id];
        let tasks: BTreeSet<&TaskId> = job.ended_tasks.iter().chain(&job.tasks).collect();
        let (view, program) = (self.job_view(id), &self.origin(job).spec.program);
        let size = |&(at, range, replicas): &(Time, ReplicaRange, u32)| SizeView {
            at_ms: at.0,
            min: range.min,
            max: range.max,
            replicas,
        };
        let unsuccessful = job.elements.as_ref().map(|elements| &elements.unsuccessful).filter(|set| !set.is_empty());
        JobDetail {
            history: history(job, &view),
            job: view,
            command: Some(program.command.clone()),
            directory: program.directory.clone(),
            output: program.output.clone(),
            sizes: job.story.sizes.iter().map(size).collect(),
            gpu_use: Vec::new(),
            may_control: false,
            unsuccessful: unsuccessful.map(|indices| Indices::from(indices).to_string()),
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
            Phase::Gated => JobState::Held,
            Phase::Array => match self.foremost(job) {
                Some(element) if element.stage().is_none() => self.job_state(element),
                _ if self.is_winding_down(job) => JobState::Stopping,
                _ if job.started_at.is_some() => JobState::Running,
                _ => JobState::Starting,
            },
            Phase::Waiting if self.is_held(job) => JobState::Held,
            Phase::Waiting => JobState::Queued,
            Phase::Started if job.started_at.is_some() => JobState::Running,
            Phase::Placed | Phase::Started => JobState::Starting,
            Phase::Stopping(_) => JobState::Stopping,
            Phase::Paused => JobState::Paused,
            Phase::Finished(outcome) => outcome.state(),
        }
    }

    /// None of the array's elements runs on, or waits to.
    fn is_winding_down(&self, array: &Job) -> bool {
        let mut elements = array.elements.iter().flat_map(|elements| elements.live.all());
        elements.all(|element| matches!(self.jobs[&element].phase, Phase::Stopping(_) | Phase::Paused))
    }

    /// The element that stands for an array: one that runs, or else the next to.
    pub(crate) fn foremost(&self, array: &Job) -> Option<&Job> {
        array.elements.as_ref()?.live.all().next().map(|element| &*self.jobs[&element])
    }

    pub(crate) fn why_never(&self, job: &Job) -> Option<String> {
        self.never_fits(&job.demand()).map(|problem| format!("it cannot run until nodes are added: {problem}"))
    }

    fn holds(&self, job: &Job) -> Vec<Hold> {
        let job = self.foremost(job).unwrap_or(job);
        if job.phase == Phase::Gated {
            return vec![if self.origin(job).gate.awaits.is_empty() { Hold::ArrayLimit } else { Hold::Dependency }];
        }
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
        Outcome::TimedOut { exit_code } => (
            *exit_code,
            job.time_limit().map(|limit| format!("it reached its time limit of {}", format_duration(limit))),
        ),
        Outcome::Cancelled => (None, None),
        Outcome::Unmet { message } => (None, Some(message.clone())),
    }
}

fn request_view(job: &Job, origin: &Job) -> RequestView {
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
        retries: job.spec.retries,
        after: job.spec.after.clone(),
        signal: origin.spec.program.warning.as_ref().map(ToString::to_string),
    }
}
