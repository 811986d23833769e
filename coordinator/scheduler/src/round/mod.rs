//! A round: everything that the scheduler decides without being asked.

mod advance_reservations;
mod borrowing;
mod budgets;
mod candidates;
mod deadlines;
mod dependencies;
mod earmarks;
mod holds;
mod launches;
mod minimums;
mod placement;
mod ports;
mod queue_heads;
mod quota_watch;
mod rank_cache;
mod replacements;
mod reservations;
mod shrink;
mod spreading;
mod starvation;
mod surplus;
mod turns;

pub use borrowing::may_rebalance_at;
pub use holds::review_association;
pub use minimums::ReplacingJobs;
pub use ports::{master_port, spare_ports};
pub use queue_heads::QueueHeads;
pub use replacements::{abandon_version, can_spare, room_beside};
pub use reservations::rivals;
pub use shrink::shrink_to_maximum;
pub use starvation::{LimitReservations, ReleaseEstimates, estimate_release};
pub use surplus::{Obstacle, next_replica, waiting_shapes};
pub use turns::{Wait, why_waiting_for_turn};

use std::collections::BTreeSet;

use neap_spec::states::Tier;

use self::advance_reservations::follow_advance_reservations;
use self::borrowing::Rebalancer;
use self::budgets::BudgetReview;
use self::candidates::Candidates;
use self::deadlines::{begin_planned_drains, end_overdue_drains, enforce_time_limits, reach_begin_times};
use self::dependencies::resolve_dependencies;
use self::holds::Holds;
use self::launches::{start_ready_launches, withdraw_outdated_plans};
use self::minimums::restore_lost_minimums;
use self::placement::try_to_place;
use self::replacements::{begin_replacements, finish_replacements};
use self::reservations::{Reserver, next_reservation_review};
use self::surplus::share_surplus;
use self::turns::wake_awaited_models;
use crate::decider::Decider;

/// Far more repeats than any round needs. A test that would hang fails instead, and prints its seed.
const MAX_REPEATS: u64 = 1000;

/// What rounds keep from one to the next. None of it is stored: a new leader's first round rebuilds the caches.
#[derive(Clone, Default)]
pub struct Context {
    pub candidates: Candidates,
    pub holds: Holds,
    reserver: Reserver,
    budgets: BudgetReview,
    rebalancer: Rebalancer,
    pub replacing: ReplacingJobs,
    pub port_offset: u16,
}

/// Decides until nothing is left to decide, so a second round at the same time emits nothing.
pub fn run(decider: &mut Decider, context: &mut Context) {
    decider.clear_next_wake();
    if decider.state().is_restoring() {
        return;
    }
    enforce_time_limits(decider);
    reach_begin_times(decider);
    begin_planned_drains(decider);
    follow_advance_reservations(decider);
    context.budgets.run(decider);
    decider.touched_mut().reservations = true;
    context.reserver.begin_round();
    context.candidates.ranks.drop_expired(decider.state().now());
    until_settled(decider, |decider| {
        until_settled(decider, |decider| {
            until_settled(decider, |decider| four_passes(decider, context));
            context.holds.release(decider);
        });
        // Launches start last, so that no process is started for a plan which a later decision displaces.
        start_ready_launches(decider, context.port_offset);
        end_overdue_drains(decider);
    });
    let state = decider.state();
    let reservations_due = next_reservation_review(state, &context.candidates.heads);
    let wakes = [
        context.holds.next_review(),
        context.budgets.next_review(decider),
        reservations_due,
        state.failures().next_expiry(state.now()),
    ];
    wakes.into_iter().flatten().for_each(|time| decider.wake_by(time));
}

fn four_passes(decider: &mut Decider, context: &mut Context) {
    withdraw_outdated_plans(decider);
    resolve_dependencies(decider);
    finish_replacements(decider, &mut context.replacing);
    restore_lost_minimums(decider);
    // These two may preempt surplus replicas and preemptible training.
    pass(decider, context, Tier::Guaranteed);
    pass(decider, context, Tier::Minimum);
    // This may preempt surplus replicas.
    pass(decider, context, Tier::Preemptible);
    // This preempts other preemptible training. The passes must see what is left, before any surplus has it.
    if context.rebalancer.run(decider, &context.candidates.heads) {
        return;
    }
    // Replacing a minimum replica may preempt other jobs' surplus.
    begin_replacements(decider, &context.candidates.heads, &context.replacing);
    // A model with requests waiting, and no replica for them, comes before all other surplus.
    wake_awaited_models(decider, &context.candidates.heads);
    // This preempts other jobs' surplus only to rebalance it.
    share_surplus(decider, &context.candidates.heads);
}

/// Repeats `step` until it emits nothing.
fn until_settled(decider: &mut Decider, mut step: impl FnMut(&mut Decider)) {
    for repeats in 0u64.. {
        debug_assert!(repeats < MAX_REPEATS, "a round does not settle");
        let decided = decider.events().len();
        step(decider);
        if decider.events().len() == decided {
            return;
        }
    }
}

/// Places the tier's jobs in priority order, each whole or not at all. Only a job with a reservation blocks others.
fn pass(decider: &mut Decider, context: &mut Context, tier: Tier) {
    let mut tried = BTreeSet::new();
    loop {
        // Limits are checked again before each placement, against everything placed so far.
        review_holds_and_reservations(decider, context);
        let candidates = &mut context.candidates;
        let (searched_at, now) =
            (&mut candidates.searched_at[tier as usize], Some((decider.state().now(), decider.generation())));
        if *searched_at == now {
            return;
        }
        *searched_at = now.filter(|_| tried.is_empty());
        // Nearly always the first job fits, and the others need not be ranked.
        if tried.is_empty() {
            let Some(job) = candidates.first(decider.state(), tier) else { return };
            if try_to_place(decider, job, tier) {
                continue;
            }
            tried.insert(job);
        }
        let mut jobs = candidates.by_priority(decider.state(), tier, &tried);
        let Some(placed) = jobs.find(|&job| tried.insert(job) && try_to_place(decider, job, tier)) else { return };
        tried.remove(&placed);
    }
}

/// Holds and reservations depend on each other, so both are reviewed until neither changes.
fn review_holds_and_reservations(decider: &mut Decider, Context { candidates, holds, reserver, .. }: &mut Context) {
    holds.review(decider, candidates);
    while std::mem::take(&mut decider.touched_mut().reservations) {
        reserver.review(decider, candidates, &holds.reserved_limits);
        holds.review(decider, candidates);
    }
}
