//! A node's standing commands.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_protocol::wire::{Assignment, Command, Outline, OutlineNode, ReplicaPart, Role};
use neap_spec::exit::StopReason;
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::job::Work;
use neap_spec::program::Program;

use crate::round;
use crate::state::{Job, State, Task, TaskPhase};

pub fn commands(state: &State, node: &NodeName) -> Vec<Command> {
    let mut commands = Vec::new();
    let mut replicas: BTreeMap<JobId, Vec<Assignment>> = BTreeMap::new();
    for task in state.occupying(node) {
        let job = &state.jobs()[&task.job];
        let siblings = job.replica_range().map(|_| replicas.entry(job.id).or_default());
        match (&task.phase, siblings) {
            (&TaskPhase::Stopping(reason), _) if task.replica.drain_until.is_none() => {
                commands.push(Command::Preempt { task: task.id, reason, grace: job.spec.grace })
            }
            (_, Some(siblings)) => siblings.push(assignment(state, task)),
            (_, None) => commands.push(Command::Start(assignment(state, task).into())),
        }
    }
    let written_off = state.nodes().find(node).into_iter().flat_map(|node| &state.nodes()[node].written_off);
    let reason = StopReason::WrittenOff;
    commands.extend(written_off.map(|(&task, &grace)| Command::Preempt { task, reason, grace }));
    commands.extend(replicas.into_iter().map(|(job, replicas)| Command::Resize { job, replicas }));
    commands
}

/// The programs of the node's starting tasks that it has not `received`, oldest job first.
///
/// There are none until a restore is settled, since those jobs may have run after the backup.
pub fn programs_to_start(state: &State, node: &NodeName, received: &BTreeSet<TaskId>) -> BTreeMap<JobId, Arc<Program>> {
    let starting = state.occupying(node).filter(|task| task.phase == TaskPhase::Starting && !state.is_restoring());
    let lacking = starting.filter(|task| !received.contains(&task.id));
    lacking
        .map(|task| (task.job, state.array_or_self(&state.jobs()[&task.job]).version(task.replica.version).0.clone()))
        .collect()
}

fn assignment(state: &State, task: &Task) -> Assignment {
    let (job, node) = (&state.jobs()[&task.job], &state.nodes()[task.node]);
    let spec = &job.spec;
    let (host, port) = task.listener.expect("a started task has a port");
    let (role, time_limit) = match spec.work {
        Work::Training { nodes, time_limit, .. } => {
            let master_address = state.nodes()[host].hardware.address.clone();
            (Role::Rank { rank: task.index, nodes, master_address, master_port: port }, time_limit)
        }
        Work::Inference(_) => {
            let (spare_ports, part) = (Some(round::spare_ports(port)), replica_part(state, task).map(Box::new));
            (Role::Replica { replica: task.index, port, spare_ports, part }, None)
        }
    };
    let has_script = state.array_or_self(job).spec.program.script.is_some();
    Assignment {
        task: task.id,
        job: task.job,
        attempt: task.attempt,
        role,
        gpus: task.resources.slots().slots().map(|slot| node.slots[slot].gpu.uuid.clone()).collect(),
        gpu_memory: spec.shape.gpu_memory(),
        cores: task.resources.cores as u32,
        borrows_cores: spec.shape.gpus > 0 && state.defaults_of(spec).cores,
        memory: task.resources.memory,
        grace: spec.grace,
        time_limit,
        has_run: task.running_since.is_some(),
        lease: spec.lease,
        // Without a probe, an agent restarts no task for not listening.
        probe: job.replica_range().filter(|_| task.is_first()).map(|_| job.version(task.replica.version).1.clone()),
        user: spec.association.user.clone(),
        name: task.running_since.is_none().then(|| spec.name.to_string()),
        element: spec.element,
        outline: (task.running_since.is_none() && job.is_training() && has_script).then(|| outline(state, job).into()),
        image_digest: state.image_digest(task).cloned(),
    }
}

fn replica_part(state: &State, task: &Task) -> Option<ReplicaPart> {
    let (rank, (host, port)) = (task.rank_in_replica()?, state.tasks().get(&task.first())?.listener?);
    Some(ReplicaPart {
        rank,
        nodes: task.replica.ranks.len() as u32,
        master_address: state.nodes()[host].hardware.address.clone(),
        master_port: round::master_port(port),
    })
}

fn outline(state: &State, job: &Job) -> Outline {
    // One rank may have ended before another starts.
    let ids: BTreeSet<&TaskId> = job.ended_tasks.iter().chain(&job.tasks).collect();
    let tasks = ids.into_iter().map(|id| &state.tasks()[id]).filter(|task| task.attempt == job.attempt);
    let ranks: BTreeMap<u32, &Task> = tasks.map(|task| (task.index, task)).collect();
    let node = |task: &Task| OutlineNode {
        name: state.nodes()[task.node].name.clone(),
        cores: task.resources.cores.try_into().unwrap_or(u32::MAX),
    };
    Outline {
        bank: job.spec.association.bank.to_string(),
        queue: job.spec.queue.as_deref().map(str::to_owned),
        nodes: ranks.into_values().map(node).collect(),
        processes: job.spec.sizing.as_ref().and_then(|sizing| sizing.processes),
    }
}

/// A command that a node has been given for a task, and has not reported done.
#[derive(Clone, Copy, PartialEq)]
pub enum PendingCommand {
    Start,
    Stop,
}

/// The commands that a node has yet to carry out. A simulated node needs nothing else.
pub fn pending_commands(state: &State, node: &NodeName) -> impl Iterator<Item = (TaskId, JobId, PendingCommand)> {
    state.occupying(node).filter_map(|task| match task.phase {
        TaskPhase::Starting => Some((task.id, task.job, PendingCommand::Start)),
        TaskPhase::Stopping(_) => Some((task.id, task.job, PendingCommand::Stop)),
        _ => None,
    })
}
