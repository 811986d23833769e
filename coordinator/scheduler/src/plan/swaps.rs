//! Makes room for training by changing which of an inference job's replicas are its minimum.
//!
//! Replicas are identical. So a minimum replica that is in the way can become surplus, if a surplus replica of the same
//! job elsewhere joins the minimum. No process is touched.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::ids::TaskId;

use super::filters::{has_room_for, tasks_allowed_in};
use super::request::Request;
use super::room::tasks_fitting;
use super::spread::minimum_by_node;
use super::victims::excesses_from_protected_jobs;
use crate::limits;
use crate::state::{Demand, NodeId, ReclaimLevel, Resources, Stage, State, Task};

/// A minimum replica, and the surplus one that takes its place.
pub type Swap = (TaskId, TaskId);

/// The swaps after which a training job fits, by preempting only surplus if possible. Empty if it needs none, or if
/// none would help.
pub fn find_swaps(state: &State, request: &Request) -> Vec<Swap> {
    // Swap only if a plan will follow, or two jobs could undo each other's swaps for ever.
    if !may_swap(state, &request.demand) || !excesses_from_protected_jobs(state, request).is_empty() {
        return Vec::new();
    }
    let at =
        |level| if has_room_for(state, request, level) { Some(Vec::new()) } else { swaps_at(state, request, level) };
    at(ReclaimLevel::WithoutSurplus).or_else(|| at(request.reach())).unwrap_or_default()
}

pub fn may_swap(state: &State, demand: &Demand) -> bool {
    demand.is_training() && state.has_movable_minimums()
}

fn swaps_at(state: &State, request: &Request, level: ReclaimLevel) -> Option<Vec<Swap>> {
    let Request { job, demand, .. } = request;
    // Spreading the association's own minimum over more nodes could put this very job over `max_nodes`.
    let counts_hosts = limits::has_node_limit(state, job);
    let models = state.index().with_surplus.iter().map(|model| &state.jobs()[model]);
    let mut movable: BTreeMap<NodeId, Vec<&Task>> = BTreeMap::new();
    // This search moves room one node at a time, so a replica that spans nodes keeps its tier.
    let models = models.filter(|model| model.span() == 1);
    for model in models.filter(|model| !counts_hosts || model.association() != job.association()) {
        for task in model.minimum.iter().map(|task| &state.tasks()[task]) {
            movable.entry(task.node).or_default().push(task);
        }
    }
    let rooms = state.nodes().fitting(&demand.shape, level).map(|node| (node, state.nodes()[node].room(level)));
    let mut search = Search { state, request, level, rooms: BTreeMap::new(), swaps: Vec::new() };
    search.rooms = rooms.filter(|&(node, room)| search.fits(node, room)).collect();
    for (node, replicas) in movable {
        if !search.rooms.contains_key(&node) {
            search = search.with_room_on(node, &replicas).unwrap_or(search);
        }
        let has_room = |node| search.rooms.contains_key(&node);
        if search.rooms.len() >= demand.count as usize && state.nodes().all_required(&demand.shape, has_room) {
            return Some(search.swaps);
        }
    }
    None
}

#[derive(Clone)]
struct Search<'a> {
    state: &'a State,
    request: &'a Request<'a>,
    level: ReclaimLevel,
    /// The nodes that have room for a task, and their room after the swaps.
    rooms: BTreeMap<NodeId, Resources>,
    swaps: Vec<Swap>,
}

impl Search<'_> {
    fn fits(&self, node: NodeId, room: Resources) -> bool {
        let (state, request) = (self.state, self.request);
        let reach = || room + (state.nodes()[node].room(request.reach()) - state.nodes()[node].room(self.level));
        tasks_fitting(state, &request.demand, node, room) > 0 && tasks_allowed_in(state, request, node, reach) > 0
    }

    fn with_room_on(&self, node: NodeId, replicas: &[&Task]) -> Option<Self> {
        let arrivals = self.swaps.iter().map(|(_, task)| &self.state.tasks()[task]).filter(|task| task.node == node);
        let arrived = arrivals.map(|task| task.resources).sum::<Resources>();
        let room_without = |gone| self.state.nodes()[node].room_after(self.level, gone) - arrived;
        if !self.fits(node, room_without(replicas.iter().map(|task| task.resources).sum())) {
            return None;
        }
        let (mut next, mut gone) = (self.clone(), Resources::default());
        for replica in replicas {
            if !self.fits(node, room_without(gone)) && next.swap_out(replica) {
                gone = gone + replica.resources;
            }
        }
        next.rooms.insert(node, room_without(gone));
        self.fits(node, room_without(gone)).then_some(next)
    }

    /// Whether the swap leaves a minimum that is to be spread no more crowded than it is.
    fn keeps_spread(&self, minimum: &Task, surplus: &Task) -> bool {
        let (state, job) = (self.state, &self.state.jobs()[&minimum.job]);
        if !job.spec.serving.spread {
            return true;
        }
        let mut counts = minimum_by_node(state, job, None);
        let swaps = self.swaps.iter().map(|(out, into)| (&state.tasks()[out], &state.tasks()[into]));
        for (out, into) in swaps.filter(|(out, _)| out.job == job.id) {
            counts.entry(out.node).and_modify(|tasks| *tasks = tasks.saturating_sub(1));
            *counts.entry(into.node).or_default() += 1;
        }
        counts.get(&surplus.node).unwrap_or(&0) < counts.get(&minimum.node).unwrap_or(&0)
    }

    fn swap_out(&mut self, replica: &Task) -> bool {
        let state = self.state;
        let taken: BTreeSet<TaskId> = self.swaps.iter().map(|&(_, task)| task).collect();
        let mut surplus = state.jobs()[&replica.job].surplus.iter().map(|task| &state.tasks()[task]);
        let found = surplus.find(|task| {
            let is_serving = task.stage() == Some(Stage::Started) && state.nodes()[task.node].takes_tasks();
            let leaves_room =
                self.rooms.get(&task.node).is_none_or(|&room| self.fits(task.node, room - task.resources));
            let is_as_healthy = state.health_rank(task) >= state.health_rank(replica) && !state.is_replacement(task);
            let is_alike = (limits::limited_models(state, state.jobs()[&task.job].association()))
                .all(|model| limits::gpus_of_model(state, task, model) == limits::gpus_of_model(state, replica, model));
            is_serving
                && is_as_healthy
                && is_alike
                && leaves_room
                && task.node != replica.node
                && self.keeps_spread(replica, task)
                && !taken.contains(&task.id)
        });
        // A minimum replica that has not started shares its launch with others, so it cannot be preempted alone.
        let Some(task) = found.filter(|_| replica.stage() == Some(Stage::Started)) else { return false };
        self.rooms.entry(task.node).and_modify(|room| *room = *room - task.resources);
        self.swaps.push((replica.id, task.id));
        true
    }
}
