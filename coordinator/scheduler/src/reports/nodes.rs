//! Turns agents' reports into events. A report that says nothing new emits none.

use neap_protocol::wire::{AgentId, Health, TaskReport, TaskStatus};
use neap_spec::hardware::{GpuCondition, Hardware};
use neap_spec::ids::{NodeName, TaskId};

use super::broken_nodes::drain_automatically;
use super::exits::task_ended;
use super::gpu_failures::evacuate;
use super::idle_jobs::forget_idleness_on;
use super::images::image_resolved;
use crate::decider::Decider;
use crate::state::{Event, Node, NodeId, ServingEvent, Slot, State, Task, TaskPhase};

/// Takes in a node's report, and returns its stray tasks: live ones that were written off, or that a restored journal
/// never knew. The node takes new tasks only if it has no reason to be `unfit`, and has no strays.
pub fn node_reported(
    decider: &mut Decider,
    name: &NodeName,
    agent: &AgentId,
    hardware: &Hardware,
    unfit: Option<&str>,
    tasks: &[TaskReport],
) -> Vec<TaskId> {
    let known = decider.state().nodes().find(name).map(|id| &decider.state().nodes()[id]);
    let is_same_run = known.is_some_and(|node| node.agent == *agent);
    let stays_removed = is_same_run && known.is_some_and(|node| node.removed);
    let is_unchanged = is_same_run && known.is_some_and(|node| !node.removed && node.hardware == *hardware);
    let is_new_alarm = known.is_none_or(|node| node.hardware.alarm != hardware.alarm);
    let is_new = known.is_none_or(|node| node.removed);
    if !stays_removed && !is_unchanged {
        let known_faults = known.map(gpu_faults).unwrap_or_default();
        decider.emit(Event::NodeSeen { node: name.clone(), hardware: hardware.clone(), agent: agent.clone() });
        if let Some(alarm) = hardware.alarm.as_ref().filter(|_| is_new_alarm) {
            drain_automatically(decider, name.clone(), alarm.reason.clone());
        }
        let node = decider.state().nodes().find(name).map(|id| &decider.state().nodes()[id]);
        for fault in node.map(gpu_faults).unwrap_or_default().into_iter().filter(|each| !known_faults.contains(each)) {
            decider.announce("gpu-fault", Some(name.clone()), fault);
        }
    }
    let node = decider.state().nodes().find(name).expect("it is registered now");
    for TaskReport { task, status, .. } in tasks {
        if !status.is_live() && decider.state().nodes()[node].written_off.contains_key(task) {
            decider.emit(Event::Reconciled { node: name.clone(), task: *task });
        }
    }
    let live = tasks.iter().filter(|report| report.status.is_live()).map(|report| report.task);
    let strays: Vec<TaskId> = live.filter(|&task| task_occupying(decider.state(), node, task).is_none()).collect();
    let is_clear = strays.is_empty() && decider.state().nodes()[node].written_off.is_empty();
    let problem = unfit.or((!is_clear).then_some("it may run tasks that were given up"));
    match problem.or(stays_removed.then_some("it was removed")) {
        Some(problem) => set_offline(decider, node, problem),
        None if !decider.state().nodes()[node].online => {
            decider.emit(Event::NodeOnline { node: name.clone(), online: true });
            if !is_new {
                decider.announce("node-up", Some(name.clone()), format!("{name} is back"));
            }
        }
        None => {}
    }
    evacuate(decider, node);
    tasks_reported(decider, name, tasks);
    strays
}

/// Takes in the part of a report that concerns the tasks which occupy the node.
pub fn tasks_reported(decider: &mut Decider, name: &NodeName, tasks: &[TaskReport]) {
    let Some(node) = decider.state().nodes().find(name) else { return };
    for report in tasks {
        let Some(&Task { id: task, unconfirmed, running_since, .. }) =
            task_occupying(decider.state(), node, report.task)
        else {
            continue;
        };
        if unconfirmed && report.status.is_live() {
            decider.emit(Event::Confirmed { task });
        }
        match &report.status {
            TaskStatus::Running if running_since.is_none() => decider.emit(Event::Running { task }),
            TaskStatus::Ended(exit) => task_ended(decider, task, exit.clone()),
            TaskStatus::Launching | TaskStatus::Running => {}
        }
        report.found_digest.iter().for_each(|digest| image_resolved(decider, task, digest));
        if let Some(health) = report.health.as_ref().filter(|health| is_new_health(decider.state(), task, health)) {
            decider.emit(ServingEvent::Probed { task, health: health.clone() });
        }
    }
}

/// Describes each GPU that needs an administrator.
fn gpu_faults(node: &Node) -> Vec<String> {
    let describe = |slot: &Slot| {
        let obstacle = slot.gpu.obstacle.as_deref().filter(|_| slot.gpu.condition == GpuCondition::Unready);
        let stuck = (slot.gpu.condition == GpuCondition::Stuck).then_some("a process on it has outlived SIGKILL");
        Some(format!("{}:{} is out of service: {}", node.name, slot.gpu.index, slot.failure().or(obstacle).or(stuck)?))
    };
    node.slots.iter().filter(|slot| slot.present).filter_map(describe).collect()
}

pub fn set_silent(decider: &mut Decider, name: &NodeName) {
    if let Some(node) = decider.state().nodes().find(name) {
        set_offline(decider, node, "it has stopped reporting");
    }
}

/// An offline node takes no new tasks, but keeps those that it has.
fn set_offline(decider: &mut Decider, id: NodeId, problem: &str) {
    if decider.state().nodes()[id].online {
        let node = decider.state().nodes()[id].name.clone();
        decider.emit(Event::NodeOnline { node: node.clone(), online: false });
        forget_idleness_on(decider, id);
        decider.announce("node-down", Some(node.clone()), format!("{node} takes no new task: {problem}"));
    }
}

pub fn set_absent(decider: &mut Decider, name: &NodeName, absent: bool) {
    if decider.state().nodes().find(name).is_some_and(|id| decider.state().nodes()[id].absent != absent) {
        decider.emit(Event::NodeAbsent { node: name.clone(), absent });
    }
}

fn is_new_health(state: &State, task: TaskId, health: &Health) -> bool {
    let is_serving =
        |task: &&Task| task.phase == TaskPhase::Running && task.is_first() && state.jobs()[&task.job].is_inference();
    state.tasks().get(&task).filter(is_serving).filter(|task| !task.replica.is_sick).is_some_and(
        |Task { replica, .. }| {
            replica.is_ready != health.ready
                || health.ready && replica.tunnel != health.tunnel
                || health.problem.is_some() && replica.problem != health.problem
        },
    )
}

fn task_occupying(state: &State, node: NodeId, task: TaskId) -> Option<&Task> {
    state.tasks().get(&task).filter(|task| task.node == node && task.is_occupying())
}
