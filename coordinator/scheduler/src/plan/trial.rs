//! A trial: whether the request would fit if some victims were gone.

use std::collections::{BTreeMap, BTreeSet};

use super::filters::tasks_allowed;
use super::ledger::Ledger;
use super::request::Request;
use super::room::tasks_fitting;
use crate::state::{NodeId, ReclaimLevel, Resources, Sign, State, UsageBasis, Victim};

/// The room that a trial has before it takes any victim.
#[derive(Clone, Copy)]
pub enum Baseline {
    Level(ReclaimLevel),
    /// Only the room on this node that has been idle for `grow_delay`.
    SpareOn(NodeId),
    /// The room on every node that has been idle for `grow_delay`.
    Spare,
}

pub struct PreemptionTrial<'a> {
    pub(super) state: &'a State,
    pub(super) request: &'a Request<'a>,
    pub(super) ledger: Ledger<'a>,
    /// How many tasks fit on each node considered so far. Nodes that take none are left out.
    pub(super) capacities: BTreeMap<NodeId, u64>,
    baseline: Baseline,
    victims: BTreeSet<Victim>,
    freed: BTreeMap<NodeId, Resources>,
}

impl<'a> PreemptionTrial<'a> {
    pub fn new(state: &'a State, request: &'a Request<'a>, baseline: Baseline, total: UsageBasis) -> Self {
        let ledger = Ledger::of_request(state, request, total);
        Self {
            state,
            request,
            ledger,
            capacities: BTreeMap::new(),
            baseline,
            victims: BTreeSet::new(),
            freed: BTreeMap::new(),
        }
    }

    pub fn victims(&self) -> impl Iterator<Item = Victim> {
        self.victims.iter().copied()
    }

    pub fn nodes_freed(&self) -> impl Iterator<Item = NodeId> {
        self.freed.keys().copied()
    }

    pub fn freed(&self, node: NodeId) -> Resources {
        self.freed.get(&node).copied().unwrap_or_default()
    }

    /// The room on a node that suits the request.
    pub fn room(&self, id: NodeId) -> Resources {
        let (node, freed) = (&self.state.nodes()[id], self.freed(id));
        let room = match self.baseline {
            Baseline::Level(level) => node.room_after(level, freed),
            Baseline::SpareOn(only) if only != id => Resources::default(),
            Baseline::SpareOn(_) | Baseline::Spare => {
                let spare = node.spare(self.state.now(), self.state.policy().scheduling.grow_delay);
                node.room_after(ReclaimLevel::Unpromised, freed).common(spare + freed)
            }
        };
        node.usable_by(&self.request.demand.shape, room)
    }

    /// Adds these nodes to the trial, or recounts them.
    pub fn consider(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        for node in nodes {
            let capacity = tasks_fitting(self.state, &self.request.demand, node, self.room(node));
            match capacity.min(tasks_allowed(self.state, self.request, node)) {
                0 => self.capacities.remove(&node),
                capacity => self.capacities.insert(node, capacity),
            };
        }
    }

    pub fn take(&mut self, victim: Victim) {
        self.victims.insert(victim);
        self.count(victim, Sign::Add);
    }

    pub fn put_back(&mut self, victim: Victim) {
        self.victims.remove(&victim);
        self.count(victim, Sign::Remove);
    }

    /// Removes each of these victims, in order, if the request still fits without it.
    pub fn reprieve(&mut self, victims: impl Iterator<Item = Victim>) {
        for victim in victims {
            self.count(victim, Sign::Remove);
            if self.fits() {
                self.victims.remove(&victim);
            } else {
                self.count(victim, Sign::Add);
            }
        }
    }

    fn count(&mut self, victim: Victim, sign: Sign) {
        self.ledger.count(victim, sign);
        for task in self.state.tasks_of_victim(victim) {
            let task = &self.state.tasks()[&task];
            let freed = self.freed.entry(task.node).or_default();
            *freed = if sign == Sign::Add { *freed + task.resources } else { *freed - task.resources };
            self.consider([task.node]);
        }
    }

    pub fn fits_limits(&self) -> bool {
        self.ledger.excesses(self.request).is_empty()
    }

    pub fn fits(&self) -> bool {
        self.tasks_within_max_nodes() >= self.request.demand.count.into()
            && self.state.nodes().all_required(&self.request.demand.shape, |node| self.capacities.contains_key(&node))
            && self.fits_limits()
    }

    fn tasks_within_max_nodes(&self) -> u64 {
        let hosts_left = self.ledger.hosts_left();
        if hosts_left >= self.capacities.len() as u64 {
            return self.capacities.values().sum();
        }
        let (known, mut new): (Vec<_>, Vec<_>) =
            self.capacities.iter().partition(|&(&node, _)| self.ledger.has_host(self.request.job.id, node));
        new.sort_by_key(|&(_, capacity)| std::cmp::Reverse(capacity));
        known.iter().chain(new.iter().take(hosts_left as usize)).map(|&(_, capacity)| capacity).sum()
    }
}
