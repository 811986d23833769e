//! The fourth pass: inference grows into spare room, one replica at a time, poorest job first.

use std::collections::BTreeSet;

use neap_policy::SurplusWhileWaiting;
use neap_protocol::api::Excess;
use neap_spec::ids::JobId;
use neap_spec::job::Shape;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use crate::Scheduler;
use crate::plan::{self, Ledger, Plan, Request, Share};
use crate::state::{Demand, Job, Level, NodeId, Place, State, Total};

/// Why an inference job gets no further replica now.
pub enum Obstacle {
    Limits(Vec<Excess>),
    /// There is room, which has not been spare for long enough. Without a time, it is still being freed.
    GrowDelay(Option<Time>),
    /// There is room only on nodes that a waiting training job could use.
    Frozen,
    NoRoom,
}

impl Scheduler {
    pub(super) fn share_surplus(&mut self) {
        if self.state.index.below_maximum.is_empty() {
            return;
        }
        let waiting = self.waiting_shapes();
        let turn = |scheduler: &Self, id: JobId| {
            let job = &scheduler.state.jobs[&id];
            job.is_below_maximum().then(|| (Share::of(&scheduler.state, job), job.place()))
        };
        let mut hungry: BTreeSet<_> = self.state.index.below_maximum.iter().filter_map(|&id| turn(self, id)).collect();
        while let Some((_, place)) = hungry.pop_first() {
            match self.next_replica(&self.state.jobs[&place.job], &waiting) {
                Ok(plan) => {
                    let changes_other_shares = !plan.victims.is_empty();
                    self.place(place.job, Tier::Surplus, plan);
                    if changes_other_shares {
                        // The round comes back here, with a fresh order.
                        return;
                    }
                    hungry.extend(turn(self, place.job));
                }
                Err(Obstacle::GrowDelay(Some(time))) => self.wake_by(time),
                Err(_) => {}
            }
        }
    }

    /// The shapes of the training jobs that are queued, and placeable once other training has ended.
    pub(crate) fn waiting_shapes(&self) -> Vec<Shape> {
        let state = &self.state;
        if state.policy.scheduling.surplus_while_waiting == SurplusWhileWaiting::Lend {
            return Vec::new();
        }
        // A victim counts from the moment it is stopped, or surplus would take the room that it leaves over.
        // Its own tasks are still charged, so it will be held if the usage is over a limit as it stands.
        let will_be_held =
            |job: &Job| state.excesses(job.association(), &job.demand()).iter().any(|over| over.in_use > over.allowed);
        let victims = state.index.requeueing.iter().map(|job| &*state.jobs[job]);
        let requeueing = victims.filter(|job| !will_be_held(job)).map(Job::demand);
        let is_open = |job: &Job, node| u64::from(state.drain_in_the_way(job, node, state.tick()).is_none());
        let ends_before_drains = |demand: &Demand, place: &Place| {
            state.planned_drains.is_empty()
                || state.has_seats(demand, Level::WithoutTraining, |node| is_open(&state.jobs[&place.job], node))
        };
        let queued = self.heads.by_demand();
        let queued = queued.filter(|(demand, places)| places.iter().any(|place| ends_before_drains(demand, place)));
        let demands: BTreeSet<Demand> = queued.map(|(demand, _)| demand.clone()).chain(requeueing).collect();
        let is_waiting = |demand: &Demand| demand.is_training() && state.has_room(demand, Level::WithoutTraining);
        demands.into_iter().filter(is_waiting).map(|demand| demand.shape).collect()
    }

    pub(crate) fn next_replica(&self, job: &Job, waiting: &[Shape]) -> Result<Plan, Obstacle> {
        let (state, request) = (&self.state, Request::replica(&self.state, job, Tier::Surplus));
        let (shape, is_open) = (&request.demand.shape, |node: NodeId| !state.is_frozen(node, waiting));
        let ledger = Ledger::of_request(state, &request, Total::Promised);
        let mut excesses = ledger.excesses(&request);
        let (mut is_frozen, mut coming, mut spare_at) = (false, 0, Vec::new());
        let within_limits = excesses.is_empty();
        let nodes = state.nodes.fitting(shape, Level::Unpromised).filter(|node| !request.avoided.contains(node));
        for id in nodes.take_while(|_| within_limits) {
            if !is_open(id) {
                is_frozen = true;
            } else if let Some(excess) = ledger.host_excess(job.id, id) {
                excesses = vec![excess];
            } else if let Some(plan) = plan::on_spare_room(state, &request, id) {
                return Ok(plan);
            } else {
                let node = &state.nodes[id];
                coming += node.capacity(shape, node.room(Level::Unpromised));
                spare_at.extend(node.next_spare(state.now, state.policy.scheduling.grow_delay));
            }
        }
        // No replica is stopped for one that the room on its way will bring.
        let count = u32::try_from(coming + 1).unwrap_or(u32::MAX);
        let beyond_coming = Request { demand: Demand { count, ..request.demand.clone() }, ..request.clone() };
        let has_use = job.surplus_size() + coming < job.surplus_wanted() && ledger.excesses(&beyond_coming).is_empty();
        if coming == 0 || has_use {
            match plan::by_evening_out(state, &request, Share::of(state, job).more(coming), &is_open) {
                Ok(plan) => return Ok(plan),
                Err(retry_at) => spare_at.extend(retry_at),
            }
        }
        if !shape.barred_models.is_empty()
            && state.has_room(&Demand::one_replica(job, Tier::Surplus), Level::Unpromised)
        {
            excesses.extend(state.model_excesses(job.association(), &Demand::one_replica(job, Tier::Surplus)));
        }
        Err(match spare_at.into_iter().min() {
            time if time.is_some() || coming > 0 => Obstacle::GrowDelay(time),
            _ if !excesses.is_empty() => Obstacle::Limits(excesses),
            _ if is_frozen => Obstacle::Frozen,
            _ => Obstacle::NoRoom,
        })
    }
}

impl State {
    /// Whether surplus keeps off a node, given [`Scheduler::waiting_shapes`].
    pub(crate) fn is_frozen(&self, node: NodeId, waiting: &[Shape]) -> bool {
        let is_reserved = || self.reservations.values().any(|reservation| reservation.seats.contains_key(&node));
        waiting.iter().any(|shape| self.nodes[node].fits(shape, Level::WithoutTraining))
            || self.policy.scheduling.surplus_while_waiting == SurplusWhileWaiting::Freeze && is_reserved()
    }
}
