//! Starts placed work once the room that it was promised is really free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use neap_common::ids::TaskId;
use neap_common::policy::Limit;

use crate::Scheduler;
use crate::event::Event;
use crate::holds::excess;
use crate::state::{Launch, LaunchId, Level, NodeId, Phase, Resources, State, Task, Total};

/// Below the range from which Linux takes the ports of outgoing connections.
const PORTS: Range<u16> = 20_000..30_000;

impl Scheduler {
    pub(super) fn withdraw_stranded_launches(&mut self) {
        for launch in self.pending_launches() {
            // Withdrawing a job's first launch takes its others with it.
            if self.state.launches.get(&launch).is_some_and(|launch| self.state.is_stranded(launch)) {
                self.emit(Event::Withdrawn { launch });
            }
        }
    }

    pub(super) fn start_ready_launches(&mut self) {
        for id in self.pending_launches() {
            let launch = &self.state.launches[&id];
            if launch.not_before > self.state.now {
                self.wake_by(launch.not_before);
            } else if self.state.is_ready(id, launch) {
                self.emit(Event::Started { launch: id, ports: self.choose_ports(launch) });
            }
        }
    }

    fn pending_launches(&self) -> Vec<LaunchId> {
        self.state.launches.keys().copied().collect()
    }

    /// Ports follow task ids, so that they differ between nodes too: simulated nodes share a host.
    fn choose_ports(&self, launch: &Launch) -> Vec<u16> {
        let is_training = self.state.jobs[&launch.job].range().is_none();
        let port_for = |id: &TaskId| {
            let taken: BTreeSet<u16> =
                self.state.tasks_on(self.state.tasks[id].node).filter_map(|task| Some(task.listener?.1)).collect();
            let nth =
                |step: u64| PORTS.start + ((id.0 + u64::from(self.port_offset) + step) % PORTS.len() as u64) as u16;
            (0..PORTS.len() as u64).map(nth).find(|port| !taken.contains(port)).unwrap_or(nth(0))
        };
        match launch.tasks.first() {
            Some(rank_zero) if is_training => vec![port_for(rank_zero); launch.tasks.len()],
            _ => launch.tasks.iter().map(port_for).collect(),
        }
    }
}

impl State {
    fn launching<'a>(&'a self, launch: &'a Launch) -> impl Iterator<Item = &'a Task> {
        launch.tasks.iter().map(|task| &self.tasks[task])
    }

    /// Its room has been drained, has gone silent or has shrunk.
    fn is_stranded(&self, launch: &Launch) -> bool {
        self.launching(launch).any(|task| {
            let node = &self.nodes[task.node];
            let others = node.load(Level::Unpromised) - task.resources;
            !(node.in_service() - others).covers(task.resources)
        })
    }

    fn is_ready(&self, id: LaunchId, launch: &Launch) -> bool {
        let job = &self.jobs[&launch.job];
        let is_first = job.placed_by == id;
        (is_first || job.phase == Phase::Started)
            && !launch.after.iter().any(|task| self.tasks[task].is_occupying())
            && self.nodes_have_room(launch)
            && self.limits_have_room(launch, is_first)
    }

    fn nodes_have_room(&self, launch: &Launch) -> bool {
        let mut needed: BTreeMap<NodeId, Resources> = BTreeMap::new();
        for task in self.launching(launch) {
            let sum = needed.entry(task.node).or_default();
            *sum = *sum + task.resources;
        }
        needed.into_iter().all(|(id, needed)| (self.nodes[id].in_service() - self.nodes[id].occupied).covers(needed))
    }

    fn limits_have_room(&self, launch: &Launch, is_first: bool) -> bool {
        let association = self.jobs[&launch.job].association();
        let account = &self.accounts[association];
        // With nothing stopping, all that runs was promised within the limits of its day. Lowering one stops nothing.
        if account.stopping_tasks == 0 {
            return true;
        }
        let occupied = &account[Total::Occupied];
        let hosts: BTreeSet<_> = self.launching(launch).map(|task| (task.job, task.node)).collect();
        let needs = [
            (Limit::RunningJobs, is_first.into()),
            (Limit::Nodes, hosts.iter().filter(|host| !occupied.hosts.contains_key(host)).count() as u64),
            (Limit::Cores, self.launching(launch).map(|task| task.resources.cores).sum()),
            (Limit::Gpus, self.launching(launch).map(|task| u64::from(task.resources.gpus.count())).sum()),
        ];
        needs.into_iter().all(|(limit, needed)| {
            let allowed = self.policy.limit(association, limit);
            allowed.and_then(|allowed| excess(limit.key(), None, allowed, occupied.used(limit), needed)).is_none()
        })
    }
}
