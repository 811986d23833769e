//! Selects the exact nodes and GPUs for a trial that fits.

use std::cmp::Reverse;

use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::Plan;
use super::room::{fullness, tasks_fitting};
use super::spread::minimum_by_node;
use super::topology::best_connected;
use super::trial::PreemptionTrial;
use crate::state::{GpuSet, NodeId, ReclaimLevel, TICK};

impl PreemptionTrial<'_> {
    pub fn into_plan(self) -> Plan {
        let mut nodes: Vec<NodeId> = self.capacities.keys().copied().collect();
        // Prefer nodes where the job can start without waiting, then those reserved for it, then the longest busy and
        // the fullest, so that whole nodes come free and stay so.
        nodes.sort_by_cached_key(|&node| {
            let room = self.room(node);
            let fullness = fullness(self.state, node, self.request.demand.tier);
            let is_optional = !self.request.demand.shape.requires_node(&self.state.nodes()[node].name);
            let must_wait = self.tasks_without_waiting(node) == 0;
            let takes_a_gpu = self.tasks_beside_shares(node) == 0;
            let is_common = !self.state.is_reserved_for(node, self.request.job);
            (
                is_optional,
                must_wait,
                is_common,
                takes_a_gpu,
                Reverse(self.busy_for(node)),
                fullness,
                room.gpus.count(),
                room.cores,
            )
        });
        let mut counts = if self.request.job.spec.serving.spread { self.spread_over(&nodes) } else { Vec::new() };
        if !self.is_complete(&counts) && self.request.demand.shape.gpu_memory().is_some() {
            counts = self.pack(&nodes, |node| self.tasks_without_waiting(node));
        }
        if !self.is_complete(&counts) {
            counts = self.fill(&nodes, |node| self.tasks_without_waiting(node));
        }
        if !self.is_complete(&counts) {
            counts = self.fill(&nodes, |node| self.capacities[&node]);
        }
        if !self.is_complete(&counts) {
            nodes.sort_by_key(|&node| Reverse((self.is_known_host(node), self.capacities[&node])));
            counts = self.fill(&nodes, |node| self.capacities[&node]);
        }
        if self.request.demand.is_training() || self.request.demand.span > 1 {
            // This is the order of the ranks.
            let name = |node: NodeId| &self.state.nodes()[node].name;
            counts.sort_by(|one, other| name(one.0).natural_cmp(name(other.0)));
        }
        let allocations = counts.into_iter().flat_map(|(node, tasks)| self.choose_gpus(node, tasks)).collect();
        Plan { allocations: self.by_replica(allocations), victims: self.victims().collect() }
    }

    /// Deals tasks, which are listed by node, to the replicas in turn. No node has more tasks than there are replicas,
    /// so each replica's are on different nodes.
    fn by_replica(&self, tasks: Vec<(NodeId, GpuSet)>) -> Vec<(NodeId, GpuSet)> {
        let replicas = self.request.demand.replicas() as usize;
        (0..replicas).flat_map(|replica| tasks.iter().skip(replica).step_by(replicas).copied()).collect()
    }

    /// Like [`Self::fill`], but each task of a minimum goes to the node that then has the least of it.
    fn spread_over(&self, nodes: &[NodeId]) -> Vec<(NodeId, u64)> {
        if self.request.demand.tier != Tier::Minimum {
            return Vec::new();
        }
        let held = minimum_by_node(self.state, self.request.job, None);
        let mut counts: Vec<(NodeId, u64)> = nodes.iter().map(|&node| (node, 0)).collect();
        for _ in 0..self.request.demand.count {
            let open = counts.iter_mut().filter(|(node, tasks)| *tasks < self.capacities[node]);
            let Some((_, tasks)) = open.min_by_key(|(node, tasks)| held.get(node).unwrap_or(&0) + tasks) else { break };
            *tasks += 1;
        }
        counts.retain(|&(_, tasks)| tasks > 0);
        counts
    }

    /// For guaranteed training, how long the node is busy anyway, as a power of two. A job that joins the longest work
    /// delays no node's coming free, whatever its own length turns out to be.
    fn busy_for(&self, node: NodeId) -> Option<u32> {
        let state = self.state;
        (self.request.demand.tier == Tier::Guaranteed).then_some(())?;
        let staying = state.tasks_on(node).filter(|task| task.is_promised() && task.effective_tier().is_guaranteed());
        let last_end =
            staying.map(|task| state.expected_end(&state.jobs()[&task.job]).unwrap_or(Time(u64::MAX))).max()?;
        Some((last_end.since(state.now()) + TICK).as_secs().ilog2())
    }

    /// How many tasks could start on the node as soon as this plan's own victims are gone.
    fn tasks_without_waiting(&self, id: NodeId) -> u64 {
        let room = self.state.nodes()[id].room_after(ReclaimLevel::Idle, self.freed(id));
        tasks_fitting(self.state, &self.request.demand, id, room.common(self.room(id))).min(self.capacities[&id])
    }

    fn is_known_host(&self, node: NodeId) -> bool {
        self.ledger.has_host(self.request.job.id, node)
    }

    /// How many tasks go on each node, filling them in order.
    fn fill(&self, nodes: &[NodeId], capacity: impl Fn(NodeId) -> u64) -> Vec<(NodeId, u64)> {
        let mut left = u64::from(self.request.demand.count);
        let counts = nodes.iter().map(|&node| {
            let tasks = capacity(node).min(left);
            left -= tasks;
            (node, tasks)
        });
        counts.filter(|&(_, tasks)| tasks > 0).collect()
    }

    fn is_complete(&self, counts: &[(NodeId, u64)]) -> bool {
        let new_hosts = counts.iter().filter(|&&(node, _)| !self.is_known_host(node)).count() as u64;
        let tasks: u64 = counts.iter().map(|&(_, tasks)| tasks).sum();
        tasks == u64::from(self.request.demand.count)
            && new_hosts <= self.ledger.hosts_left()
            && self.state.nodes().all_required(&self.request.demand.shape, |id| counts.iter().any(|each| each.0 == id))
    }

    /// Chooses the best connected GPUs among those that need no further wait. Ties go to the victims' GPUs: this job
    /// waits for them anyway, and idle GPUs can serve another job at once.
    fn choose_gpus(&self, id: NodeId, tasks: u64) -> Vec<(NodeId, GpuSet)> {
        let (node, count) = (&self.state.nodes()[id], self.request.demand.shape.gpus);
        let mut room = self.room(id).gpus;
        if self.request.demand.shape.exclusive {
            return vec![(id, room - node.instances())];
        }
        if self.request.demand.shape.gpu_memory().is_some() {
            return self.choose_shares(id, tasks);
        }
        let choose = |_| {
            let from_victims = room.common(self.freed(id).slots());
            let idle = room - from_victims - node.occupied.slots();
            let mut slots: Vec<usize> = from_victims.slots().chain(idle.slots()).collect();
            if slots.len() < count as usize {
                slots.extend((room - from_victims - idle).slots());
            }
            let gpus = best_connected(node, &slots, count as usize);
            room = room - gpus;
            (id, gpus)
        };
        (0..tasks).map(choose).collect()
    }
}
