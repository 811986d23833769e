//! Turns agents' reports into events. A report that says nothing new emits none.

use neap_protocol::wire::{AgentId, Health, TaskReport, TaskStatus};
use neap_spec::hardware::Hardware;
use neap_spec::ids::{NodeName, TaskId};

use super::exits::task_ended;
use super::gpu_failures::evacuate;
use super::images::image_resolved;
use crate::decider::Decider;
use crate::state::{Event, NodeId, ServingEvent, State, Task, TaskPhase};

/// Takes in a node's report, and returns its stray tasks: live ones that were written off, or that a restored journal
/// never knew. The node takes new tasks only if it `is_fit` and has no strays.
pub fn node_reported(
    decider: &mut Decider,
    name: &NodeName,
    agent: &AgentId,
    hardware: &Hardware,
    is_fit: bool,
    tasks: &[TaskReport],
) -> Vec<TaskId> {
    let known = decider.state().nodes().find(name).map(|id| &decider.state().nodes()[id]);
    let is_same_run = known.is_some_and(|node| node.agent == *agent);
    let stays_removed = is_same_run && known.is_some_and(|node| node.removed);
    let is_unchanged = is_same_run && known.is_some_and(|node| !node.removed && node.hardware == *hardware);
    let is_new_alarm = known.is_none_or(|node| node.hardware.alarm != hardware.alarm);
    if !stays_removed && !is_unchanged {
        decider.emit(Event::NodeSeen { node: name.clone(), hardware: hardware.clone(), agent: agent.clone() });
        if let Some(alarm) = hardware.alarm.as_ref().filter(|_| is_new_alarm) {
            let reason = Some(alarm.reason.clone());
            decider.emit(Event::Drained { node: name.clone(), gpu: None, drained: true, reason });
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
    set_online(decider, name, is_fit && is_clear && !stays_removed);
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

/// An offline node takes no new tasks, but keeps those that it has.
pub fn set_online(decider: &mut Decider, name: &NodeName, online: bool) {
    if decider.state().nodes().find(name).is_some_and(|id| decider.state().nodes()[id].online != online) {
        decider.emit(Event::NodeOnline { node: name.clone(), online });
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
