//! The fourth pass: inference grows into spare room, one replica at a time, poorest job first.

use std::collections::BTreeSet;

use neap_common::api::{Excess, Tier};
use neap_common::ids::JobId;
use neap_common::job::Shape;
use neap_common::policy::SurplusWhileWaiting;
use neap_common::units::Time;

use crate::Scheduler;
use crate::plan::{self, Ledger, Plan, Request, Share};
use crate::state::{Demand, Job, Level, NodeId, Total};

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
        let victims = state.index.requeueing.iter().map(|job| &state.jobs[job]);
        let requeueing = victims.filter(|job| !will_be_held(job)).map(Job::demand);
        let demands: BTreeSet<Demand> = self.heads.demands().cloned().chain(requeueing).collect();
        let is_waiting = |demand: &Demand| demand.is_training() && state.has_room(demand, Level::WithoutTraining);
        demands.into_iter().filter(is_waiting).map(|demand| demand.shape).collect()
    }

    pub(crate) fn next_replica(&self, job: &Job, waiting: &[Shape]) -> Result<Plan, Obstacle> {
        let (state, shape) = (&self.state, &job.spec.shape);
        let request = Request::replica(job, Tier::Surplus);
        let is_open = |node: NodeId| !waiting.iter().any(|shape| state.nodes[node].fits(shape, Level::WithoutTraining));
        let ledger = Ledger::new(state, job.association(), Total::Promised);
        let mut excesses = ledger.excesses(&request);
        let (mut is_frozen, mut coming, mut spare_at) = (false, 0, Vec::new());
        let within_limits = excesses.is_empty();
        for id in state.nodes.fitting(shape, Level::Unpromised).take_while(|_| within_limits) {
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
        let beyond_coming = Request { job, demand: Demand { count, ..request.demand.clone() } };
        let has_use = job.surplus_size() + coming < job.surplus_wanted() && ledger.excesses(&beyond_coming).is_empty();
        if coming == 0 || has_use {
            match plan::by_evening_out(state, &request, Share::of(state, job).more(coming), &is_open) {
                Ok(plan) => return Ok(plan),
                Err(retry_at) => spare_at.extend(retry_at),
            }
        }
        Err(match spare_at.into_iter().min() {
            time if time.is_some() || coming > 0 => Obstacle::GrowDelay(time),
            _ if !excesses.is_empty() => Obstacle::Limits(excesses),
            _ if is_frozen => Obstacle::Frozen,
            _ => Obstacle::NoRoom,
        })
    }
}
