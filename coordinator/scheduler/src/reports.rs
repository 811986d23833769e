//! What agents' reports mean. A report that says nothing new emits no event.

use neap_protocol::wire::{AgentId, Health, TaskReport, TaskStatus};
use neap_spec::hardware::Hardware;
use neap_spec::ids::{NodeName, TaskId};

use crate::Scheduler;
use crate::event::{Event, ServingEvent};
use crate::state::{NodeId, State, Task, TaskPhase};

impl Scheduler {
    /// Returns the live tasks that hold no room here: those written off, and those that a restored journal never
    /// knew. The node takes no new task while there are any, nor unless it `is_fit`.
    pub fn node_reported(
        &mut self,
        name: &NodeName,
        agent: &AgentId,
        hardware: &Hardware,
        is_fit: bool,
        tasks: &[TaskReport],
    ) -> Vec<TaskId> {
        let known = self.state.nodes.find(name).map(|id| &self.state.nodes[id]);
        let is_same_run = known.is_some_and(|node| node.agent == *agent);
        let stays_removed = is_same_run && known.is_some_and(|node| node.removed);
        let is_unchanged = is_same_run && known.is_some_and(|node| !node.removed && node.hardware == *hardware);
        let is_new_alarm = known.is_none_or(|node| node.hardware.alarm != hardware.alarm);
        if !stays_removed && !is_unchanged {
            self.emit(Event::NodeSeen { node: name.clone(), hardware: hardware.clone(), agent: agent.clone() });
            if let Some(alarm) = hardware.alarm.as_ref().filter(|_| is_new_alarm) {
                let reason = Some(alarm.reason.clone());
                self.emit(Event::Drained { node: name.clone(), gpu: None, drained: true, reason });
            }
        }
        let node = self.state.nodes.find(name).expect("it is registered now");
        for TaskReport { task, status, .. } in tasks {
            if !status.is_live() && self.state.nodes[node].written_off.contains_key(task) {
                self.emit(Event::Reconciled { node: name.clone(), task: *task });
            }
        }
        let live = tasks.iter().filter(|report| report.status.is_live()).map(|report| report.task);
        let strays: Vec<TaskId> = live.filter(|&task| self.state.occupant(node, task).is_none()).collect();
        let is_clear = strays.is_empty() && self.state.nodes[node].written_off.is_empty();
        self.set_online(name, is_fit && is_clear && !stays_removed);
        self.evacuate(node);
        self.tasks_reported(name, tasks);
        strays
    }

    /// The part of a report that is about the tasks which hold room on the node.
    pub fn tasks_reported(&mut self, name: &NodeName, tasks: &[TaskReport]) {
        let Some(node) = self.state.nodes.find(name) else { return };
        for report in tasks {
            let Some(&Task { id: task, unconfirmed, running_since, .. }) = self.state.occupant(node, report.task)
            else {
                continue;
            };
            if unconfirmed && report.status.is_live() {
                self.emit(Event::Confirmed { task });
            }
            match &report.status {
                TaskStatus::Running if running_since.is_none() => self.emit(Event::Running { task }),
                TaskStatus::Ended(exit) => self.task_ended(task, exit.clone()),
                TaskStatus::Launching | TaskStatus::Running => {}
            }
            if let Some(health) = report.health.as_ref().filter(|health| self.state.is_news(task, health)) {
                self.emit(ServingEvent::Probed { task, health: health.clone() });
            }
        }
    }

    /// A node that is not online is offered to nobody. Its tasks are left as they are.
    pub fn set_online(&mut self, name: &NodeName, online: bool) {
        if self.state.nodes.find(name).is_some_and(|id| self.state.nodes[id].online != online) {
            self.emit(Event::NodeOnline { node: name.clone(), online });
        }
    }

    pub fn set_absent(&mut self, name: &NodeName, absent: bool) {
        if self.state.nodes.find(name).is_some_and(|id| self.state.nodes[id].absent != absent) {
            self.emit(Event::NodeAbsent { node: name.clone(), absent });
        }
    }
}

impl State {
    fn is_news(&self, task: TaskId, health: &Health) -> bool {
        let is_serving = |task: &&Task| task.phase == TaskPhase::Running && self.jobs[&task.job].range().is_some();
        self.tasks.get(&task).filter(is_serving).is_some_and(|Task { replica, .. }| {
            replica.is_ready != health.ready
                || health.ready && replica.tunnel != health.tunnel
                || health.problem.is_some() && replica.problem != health.problem
        })
    }

    fn occupant(&self, node: NodeId, task: TaskId) -> Option<&Task> {
        self.tasks.get(&task).filter(|task| task.node == node && task.is_occupying())
    }
}
