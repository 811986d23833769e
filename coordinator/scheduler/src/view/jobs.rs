//! Jobs and their tasks.

use std::collections::BTreeSet;

use neap_protocol::api::{Hold, JobDetail, JobView, RequestView, SizeView, TaskState, TaskView, WholeNode};
use neap_spec::amount::Amount;
use neap_spec::array::Indices;
use neap_spec::exit::LostOutput;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::ReplicaRange;
use neap_spec::states::JobState;
use neap_spec::units::{Time, format_duration};

use super::efficiency::{efficiency, idle_view};
use super::ending::{Ending, ending, latest_tasks, nodes_of};
use super::progress::{array_view, history};
use super::serving::{endpoint, replica_view, serving_view};
use super::steps::step_views;
use crate::limits;
use crate::refusal::Refusal;
use crate::state::{AfterStop, Job, Outcome, Phase, SingletonWait, State, Task, TaskPhase};

pub fn job_view(state: &State, id: JobId) -> JobView {
    let job = &state.jobs()[&id];
    let shown = state.job_state(job);
    let placed = job.elements.iter().flat_map(|elements| &elements.live.placed).map(|each| &state.jobs()[each]);
    let running = placed.chain([job]).flat_map(|job| state.tasks_of(job)).filter(|task| task.running_since.is_some());
    let gpus = Amount(running.map(|task| task.gpus_held().0).sum());
    let tasks = latest_tasks(state, job);
    let Ending { reason, exit_code, exit_signal, cancelled_by } = ending(job, &tasks);
    let message = match &job.phase {
        Phase::Finished(outcome) => {
            let message = describe_outcome(job, outcome);
            let lost = Some(*job.lost_output).filter(|lost| *lost != LostOutput::default());
            let parts = message.into_iter().chain(lost.map(|lost| lost.to_string()));
            parts.reduce(|first, second| format!("{first}; {second}"))
        }
        Phase::Stopping(AfterStop::Finish(outcome)) => describe_outcome(job, outcome),
        Phase::Waiting => why_never(state, job).or_else(|| job.message.clone()),
        _ => job.message.clone(),
    };
    JobView {
        id,
        name: job.spec.name.to_string(),
        kind: job.spec.work.kind(),
        user: job.association().user.to_string(),
        bank: job.association().bank.to_string(),
        state: shown,
        holds: if shown == JobState::Held { hold_reasons(state, job) } else { Vec::new() },
        gpus,
        replicas: if job.is_inference() { state.running_replicas(job) } else { 0 },
        attempt: job.attempt,
        nodes: nodes_of(state, &tasks),
        exit_code,
        exit_signal,
        end_reason: reason,
        cancelled_by,
        endpoint: endpoint(state, job),
        message,
        request: RequestView::new(&job.spec, &state.array_or_self(job).spec),
        submitted_at: job.submitted_at.wall.rfc3339(),
        started_at: job.started_at.map(|moment| moment.wall.rfc3339()),
        finished_at: job.finished_at.map(|moment| moment.wall.rfc3339()),
        deadline: job.deadline().map(|deadline| state.to_wall_clock(deadline).rfc3339()),
        revision: job.revision,
        idle: idle_view(state, job).map(Box::new),
        serving: job.replica_range().map(|_| serving_view(state, job).into()),
        array: array_view(job).map(Box::new),
        element: job.spec.element,
    }
}

pub fn job_detail(state: &State, id: JobId) -> JobDetail {
    let job = &state.jobs()[&id];
    let tasks: BTreeSet<&TaskId> = job.ended_tasks.iter().chain(&job.tasks).collect();
    let (view, program) = (job_view(state, id), &state.array_or_self(job).spec.program);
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
        image: program.options.image.clone(),
        image_digest: state.array_or_self(job).image_digests.get(&job.model.version).cloned(),
        output: program.options.output.clone(),
        error: program.options.error.clone(),
        sizes: job.timeline.sizes.iter().map(size).collect(),
        steps: step_views(job),
        gpu_use: Vec::new(),
        efficiency: efficiency(state, job),
        may_control: false,
        unsuccessful: unsuccessful.map(|indices| Indices::from(indices).to_string()),
        trial_command: job
            .model
            .candidate()
            .filter(|_| !job.is_finished())
            .map(|version| job.version(version).0.command.clone()),
        tasks: tasks.into_iter().map(|task| task_view(state, &state.tasks()[task])).collect(),
    }
}

pub fn find_task(state: &State, id: TaskId) -> Result<(JobId, TaskView), Refusal> {
    let unknown = || Refusal::Unknown(format!("there is no task {id}; `neap show JOB` lists a job's tasks"));
    state.tasks().get(&id).map(|task| (task.job, task_view(state, task))).ok_or_else(unknown)
}

pub fn why_never(state: &State, job: &Job) -> Option<String> {
    limits::never_fits(state, &job.demand().without_capabilities())
        .map(|problem| format!("it cannot run until nodes are added: {problem}"))
}

pub fn hold_reasons(state: &State, job: &Job) -> Vec<Hold> {
    let job = state.leading_element(job).unwrap_or(job);
    if job.phase == Phase::Gated {
        let gate = &state.array_or_self(job).gate;
        let conditions = [
            (Hold::Dependency, !gate.awaits.is_empty() || !job.gate.awaits.is_empty()),
            (Hold::BeginTime, gate.begin.is_some()),
            (Hold::Singleton, matches!(gate.singleton, SingletonWait::Behind(_))),
        ];
        let holds: Vec<Hold> = conditions.into_iter().filter(|&(_, holds)| holds).map(|(hold, _)| hold).collect();
        return if holds.is_empty() { vec![Hold::ArrayLimit] } else { holds };
    }
    let mut own: BTreeSet<Hold> =
        limits::excesses(state, job.association(), &job.demand()).iter().map(limits::hold_for).collect();
    own.extend(state.budgets_holding(job.association(), &job.demand()).first().map(|_| Hold::Budget));
    if own.is_empty() { vec![Hold::BehindHeldJob] } else { own.into_iter().collect() }
}

pub(super) fn task_view(state: &State, task: &Task) -> TaskView {
    let node = &state.nodes()[task.node];
    let (shown, exit) = match &task.phase {
        TaskPhase::Planned(_) => (TaskState::Planned, None),
        TaskPhase::Starting => (TaskState::Starting, None),
        TaskPhase::Running => (TaskState::Running, None),
        TaskPhase::Stopping(_) => (TaskState::Stopping, None),
        TaskPhase::Ended(exit) => (TaskState::Ended, Some(exit.clone())),
    };
    let is_planned = shown == TaskState::Planned;
    TaskView {
        id: task.id,
        index: task.index,
        attempt: if is_planned { state.jobs()[&task.job].starts[task.index as usize] + 1 } else { task.attempt },
        tier: task.effective_tier(),
        state: shown,
        node: node.name.clone(),
        simulated: node.hardware.simulated,
        address: node.hardware.address.clone(),
        port: task.listener.map(|(_, port)| port),
        gpus: task.resources.slots().slots().map(|slot| node.slots[slot].gpu.index).collect(),
        whole_node: state
            .spec(task.job)
            .shape
            .exclusive
            .then_some(WholeNode { cores: task.resources.cores, memory_bytes: task.resources.memory }),
        exit,
        replica: state.jobs()[&task.job].replica_range().map(|_| replica_view(state, task)),
    }
}

fn describe_outcome(job: &Job, outcome: &Outcome) -> Option<String> {
    match outcome {
        Outcome::Succeeded | Outcome::Cancelled => None,
        Outcome::Failed { message, .. } | Outcome::Unmet { message } => Some(message.clone()),
        Outcome::TimedOut { .. } => {
            job.time_limit().map(|limit| format!("it reached its time limit of {}", format_duration(limit)))
        }
    }
}
