//! A round: everything that the scheduler does by itself.

mod claims;
mod crowds;
mod gates;
mod heads;
mod holding;
mod launches;
mod minimums;
mod replacements;
mod reservations;
mod seniors;
mod shrink;
mod surplus;
mod turns;

use std::collections::BTreeSet;

pub use crowds::Crowds;
pub use heads::Heads;
pub use holding::Reviews;
use neap_spec::exit::StopReason;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;
use neap_spec::units::Time;
pub use seniors::{Forecasts, Seniors};
pub use surplus::Obstacle;

use crate::Scheduler;
use crate::event::{Event, Fate, Outcome, Seat};
use crate::plan::{self, Plan, Request};
use crate::state::{GpuSet, LaunchId, Moment, NodeId};

/// Far more than any round takes. A test then fails with its seed, where it would hang.
const MOST_TURNS: u64 = 1000;

impl Scheduler {
    /// Decides until nothing is left to decide, so a second round at the same time emits nothing.
    pub fn round(&mut self) {
        self.next_wake = None;
        if self.state.restoration.is_some() {
            return;
        }
        self.enforce_time_limits();
        self.begin_planned_drains();
        self.state.touched.reservations = true;
        self.reviews.unreserved.clear();
        self.crowds.drop_outdated(self.state.now);
        self.until_settled(|scheduler| {
            scheduler.until_settled(|scheduler| {
                scheduler.until_settled(Self::four_passes);
                scheduler.release_held_jobs();
            });
            // Last, so that a plan which a later decision displaces costs no process.
            scheduler.start_ready_launches();
            scheduler.end_overdue_drains();
        });
        self.wake_for_reviews();
        self.wake_for_reservations();
        self.state.failures.next_lapse(self.state.now).into_iter().for_each(|time| self.wake_by(time));
    }

    fn four_passes(&mut self) {
        self.withdraw_outdated_plans();
        self.open_gates();
        self.finish_replacements();
        self.restore_lost_minimums();
        self.pass(Tier::Guaranteed); // May take room from surplus and preemptible training.
        self.pass(Tier::Minimum); // Likewise.
        self.pass(Tier::Preemptible); // May take room from surplus.
        self.begin_replacements(); // For a minimum, may take room from other jobs' surplus.
        self.share_surplus(); // May take room from other jobs' surplus, only to even out shares.
    }

    fn until_settled(&mut self, step: impl Fn(&mut Self)) {
        for turn in 0u64.. {
            debug_assert!(turn < MOST_TURNS, "a round does not settle");
            let decided = self.events.len();
            step(self);
            if self.events.len() == decided {
                return;
            }
        }
    }

    /// Places the tier's jobs, by priority and all or nothing. Only a job with a reservation blocks others.
    fn pass(&mut self, tier: Tier) {
        let mut tried = BTreeSet::new();
        loop {
            // Limits are checked again before each placement, against everything placed so far.
            self.review();
            let (dead_end, now) = (&mut self.dead_ends[tier as usize], Some(self.state.now));
            if *dead_end == now {
                return;
            }
            *dead_end = now.filter(|_| tried.is_empty());
            // Nearly always the first fits, and the others need no rank.
            if tried.is_empty() {
                let Some(job) = self.foremost(tier) else { return };
                if self.try_to_place(job, tier) {
                    continue;
                }
                tried.insert(job);
            }
            let mut jobs = self.by_priority(tier, &tried);
            let Some(placed) = jobs.find(|&job| tried.insert(job) && self.try_to_place(job, tier)) else { return };
            tried.remove(&placed);
        }
    }

    fn try_to_place(&mut self, job: JobId, tier: Tier) -> bool {
        for (minimum, surplus) in plan::find_swaps(&self.state, &Request::job(&self.state, &self.state.jobs[&job])) {
            self.emit(Event::Swapped { minimum, surplus });
        }
        let Some(plan) = plan::find(&self.state, &Request::job(&self.state, &self.state.jobs[&job])) else {
            return false;
        };
        self.place(job, tier, plan);
        true
    }

    fn place(&mut self, job: JobId, tier: Tier, mut plan: Plan) {
        self.spare_busy_victims(&mut plan);
        let launch = LaunchId(self.state.last.launch + 1);
        self.emit(Event::Placed { launch, job, tier, seats: self.seats(plan.seats), victims: plan.victims });
    }

    fn seats(&self, planned: Vec<(NodeId, GpuSet)>) -> Vec<Seat> {
        let seat = |(task, (node, gpus))| Seat { task: TaskId(task), node: self.state.nodes[node].name.clone(), gpus };
        (self.state.last.task + 1..).zip(planned).map(seat).collect()
    }

    fn enforce_time_limits(&mut self) {
        while let Some(&(deadline, job)) = self.state.index.time_limits.first() {
            if deadline > self.state.now {
                return self.wake_by(deadline);
            }
            let fate = Fate::Finish(Outcome::TimedOut { exit_code: None });
            self.emit(Event::Stopped { job, reason: StopReason::TimeLimit, fate });
        }
    }

    fn begin_planned_drains(&mut self) {
        let Moment { steady, wall } = self.state.moment();
        for (node, at) in self.state.planned_drains.clone() {
            if at > wall {
                self.wake_by(steady + at.since(wall));
            } else {
                self.emit(Event::Drained {
                    node: self.state.nodes[node].name.clone(),
                    gpu: None,
                    drained: true,
                    reason: None,
                });
            }
        }
    }

    pub(crate) fn wake_by(&mut self, time: Time) {
        self.next_wake = Some(self.next_wake.map_or(time, |earlier| earlier.min(time)));
    }
}
