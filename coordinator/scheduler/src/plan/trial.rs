//! A what-if: would the request fit, if these victims were gone?

use std::collections::{BTreeMap, BTreeSet};

use super::{Ledger, Request};
use crate::event::Victim;
use crate::state::{Level, NodeId, Resources, Sign, State, Total};

/// The room that a trial has before it takes any victim.
#[derive(Clone, Copy)]
pub enum Ground {
    Level(Level),
    /// Only this node, and only what has been spare on it for `grow_delay`.
    SpareOn(NodeId),
}

pub struct Trial<'a> {
    pub(super) state: &'a State,
    pub(super) request: &'a Request<'a>,
    pub(super) ledger: Ledger<'a>,
    /// The nodes considered that take at least one task, and how many.
    pub(super) seats: BTreeMap<NodeId, u64>,
    ground: Ground,
    victims: BTreeSet<Victim>,
    freed: BTreeMap<NodeId, Resources>,
}

impl<'a> Trial<'a> {
    pub fn new(state: &'a State, request: &'a Request<'a>, ground: Ground, total: Total) -> Self {
        let ledger = Ledger::of_request(state, request, total);
        Self {
            state,
            request,
            ledger,
            seats: BTreeMap::new(),
            ground,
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
        let (node, freed) = (&self.state.nodes[id], self.freed(id));
        let room = match self.ground {
            Ground::Level(level) => node.room_after(level, freed),
            Ground::SpareOn(only) if only == id => {
                let spare = node.spare(self.state.now, self.state.policy.scheduling.grow_delay);
                node.room_after(Level::Unpromised, freed).common(spare + freed)
            }
            Ground::SpareOn(_) => Resources::default(),
        };
        node.suiting(&self.request.demand.shape, room)
    }

    pub fn consider(&mut self, nodes: impl IntoIterator<Item = NodeId>) {
        for node in nodes {
            let seats = self.state.seats(&self.request.demand, node, self.room(node));
            match seats.min(self.state.open_seats(self.request, node)) {
                0 => self.seats.remove(&node),
                seats => self.seats.insert(node, seats),
            };
        }
    }

    pub fn take(&mut self, victim: Victim) {
        self.victims.insert(victim);
        self.count(victim, Sign::Add);
    }

    /// Gives back each of these victims, in this order, that the request still fits without.
    pub fn spare(&mut self, victims: impl Iterator<Item = Victim>) {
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
            let task = &self.state.tasks[&task];
            let freed = self.freed.entry(task.node).or_default();
            *freed = if sign == Sign::Add { *freed + task.resources } else { *freed - task.resources };
            self.consider([task.node]);
        }
    }

    pub fn fits_limits(&self) -> bool {
        self.ledger.excesses(self.request).is_empty()
    }

    pub fn fits(&self) -> bool {
        self.seats_within_max_nodes() >= self.request.demand.count.into() && self.fits_limits()
    }

    fn seats_within_max_nodes(&self) -> u64 {
        let hosts_left = self.ledger.hosts_left();
        if hosts_left >= self.seats.len() as u64 {
            return self.seats.values().sum();
        }
        let (known, mut new): (Vec<_>, Vec<_>) =
            self.seats.iter().partition(|&(&node, _)| self.ledger.has_host(self.request.job.id, node));
        new.sort_by_key(|&(_, seats)| std::cmp::Reverse(seats));
        known.iter().chain(new.iter().take(hosts_left as usize)).map(|&(_, seats)| seats).sum()
    }
}
