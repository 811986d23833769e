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
        let requeueing = state.index.requeueing.iter().map(|job| state.jobs[job].demand());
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
        let mut obstacle = Obstacle::NoRoom;
        if excesses.is_empty() {
            let delay = state.policy.scheduling.grow_delay;
            let mut spare_at = Vec::new();
            for node in state.nodes.fitting(shape, Level::Unpromised) {
                if !is_open(node) {
                    obstacle = Obstacle::Frozen;
                } else if let Some(excess) = ledger.host_excess(job.id, node) {
                    excesses = vec![excess];
                } else if let Some(plan) = plan::on_spare_room(state, &request, node) {
                    return Ok(plan);
                } else {
                    spare_at.push(state.nodes[node].next_spare(state.now, delay));
                }
            }
            // Room is on its way, so no replica is stopped for this one.
            if !spare_at.is_empty() {
                return Err(Obstacle::GrowDelay(spare_at.into_iter().flatten().min()));
            }
        }
        plan::by_evening_out(state, &request, &is_open).map_err(|retry_at| match retry_at {
            Some(time) => Obstacle::GrowDelay(Some(time)),
            None if excesses.is_empty() => obstacle,
            None => Obstacle::Limits(excesses),
        })
    }
}
