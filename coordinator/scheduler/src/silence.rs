//! Giving up the work on nodes that do not report. The caller measures the silence, and judges whether to trust it.

use std::time::Duration;

use neap_protocol::wire::AgentId;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::states::Tier;
use neap_spec::units::format_duration;

use crate::Scheduler;
use crate::state::{Demand, Level, Node, NodeId, State, Task};

/// What the journal says of a node's comings and goings.
pub struct Presence<'a> {
    pub name: &'a NodeName,
    pub agent: &'a AgentId,
    pub online: bool,
    pub absent: bool,
    pub removed: bool,
    pub drained: bool,
    pub has_tasks: bool,
}

impl<'a> Presence<'a> {
    fn of(node: &'a Node) -> Self {
        let Node { name, online, absent, removed, drained, .. } = node;
        let (agent, has_tasks) = (&node.agent, node.occupied.cores > 0);
        Self { name, agent, online: *online, absent: *absent, removed: *removed, drained: *drained, has_tasks }
    }
}

impl State {
    pub fn presences(&self) -> impl Iterator<Item = Presence<'_>> {
        self.nodes.all().iter().map(Presence::of)
    }

    pub fn presence(&self, name: &NodeName) -> Option<Presence<'_>> {
        self.nodes.find(name).map(|id| Presence::of(&self.nodes[id]))
    }

    /// A replica that has nowhere else to go is better left serving, in case it does.
    fn is_replaceable(&self, task: &Task) -> bool {
        let job = &self.jobs[&task.job];
        let has_room = || self.has_room(&Demand::one_replica(job, task.tier), Level::within_reach_of(task.tier));
        let is_spare =
            task.tier == Tier::Minimum && job.surplus.iter().any(|surplus| self.nodes[self.tasks[surplus].node].online);
        job.range().is_some() && (!task.is_promised() || is_spare || has_room())
    }
}

impl Scheduler {
    /// Nobody has heard the node for `silence`, nor renewed a lease on it.
    pub fn write_off_silent(&mut self, name: &NodeName, silence: Duration) {
        let Some(node) = self.state.nodes.find(name) else { return };
        self.set_online(name, false);
        let is_long = silence >= self.state.policy.scheduling.node_lost_after;
        let reason = format!("no report for {}", format_duration(Duration::from_secs(silence.as_secs())));
        self.write_off(node, &reason, |state, task| match state.lease_of(task) {
            Some(lease) => silence >= lease,
            None => is_long || state.is_replaceable(task),
        });
        if is_long {
            self.set_absent(name, true);
        }
    }

    pub(crate) fn write_off(&mut self, node: NodeId, reason: &str, is_due: impl Fn(&State, &Task) -> bool) {
        let tasks: Vec<TaskId> = self.state.nodes[node].tasks.iter().copied().collect();
        for id in tasks {
            if self.state.tasks.get(&id).is_some_and(|task| task.is_occupying() && is_due(&self.state, task)) {
                self.task_ended(id, Exit::without_code(ExitCause::NodeLost, format!("node-lost: {reason}")));
                // So that the room for one replacement is not counted for the next as well.
                self.round();
            }
        }
    }
}
