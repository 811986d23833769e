//! Lets waiting preemptible training take GPUs from other preemptible training. `plan::borrowing` says from whom.

use std::collections::BTreeSet;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::placement::place;
use super::queue_heads::QueueHeads;
use crate::decider::Decider;
use crate::plan::{self, Borrowers, Plan};
use crate::state::{Job, State};

/// Places at most one job, since that changes holds and what each user borrows, and returns whether it did.
pub fn rebalance_borrowing(decider: &mut Decider, heads: &QueueHeads) -> bool {
    let state = decider.state();
    let has_idle = state.index().idle.iter().any(|job| state.jobs()[job].is_demoted());
    let has_other_grounds = has_idle || state.advance_reservations().values().any(|each| each.has_begun);
    if state.index().preemptible.is_empty() || state.policy().scheduling.rebalance_after.is_zero() && !has_other_grounds
    {
        return false;
    }
    let waiting = heads.by_demand().filter(|(demand, _)| demand.tier == Tier::Preemptible);
    let waiting = waiting.filter(|(demand, _)| demand.gpus() > 0 || demand.shape.exclusive);
    let waiting: Vec<&Job> =
        waiting.flat_map(|(_, positions)| positions).map(|each| &*state.jobs()[&each.job]).collect();
    if waiting.is_empty() {
        return false;
    }
    let has_min_run_time = !state.policy().scheduling.min_run_time.is_zero();
    let protected =
        state.index().preemptible.iter().take_while(|_| has_min_run_time).map(|(_, job)| &state.jobs()[job]);
    let protected = protected.filter_map(|job| plan::protected_until(state, job, state.now()));
    let ripening = waiting.iter().filter_map(|job| may_rebalance_at(state, job)).filter(|&time| time > state.now());
    let (wake, found) = (protected.chain(ripening).min(), first_to_take(state, waiting, has_other_grounds));
    wake.into_iter().for_each(|time| decider.wake_by(time));
    let Some((job, plan)) = found else { return false };
    place(decider, job, Tier::Preemptible, plan);
    true
}

/// When a waiting borrower may take from users who borrow more. A victim waits afresh, so that one stop starts no chain.
pub fn may_rebalance_at(state: &State, job: &Job) -> Option<Time> {
    let after = Some(state.policy().scheduling.rebalance_after).filter(|after| !after.is_zero())?;
    Some(job.waiting_since().max(job.stopped_at) + after)
}

/// The user who borrows least goes first.
fn first_to_take(state: &State, mut waiting: Vec<&Job>, has_other_grounds: bool) -> Option<(JobId, Plan)> {
    let has_waited = |job: &Job| may_rebalance_at(state, job).is_some_and(|time| time <= state.now());
    waiting.retain(|job| has_other_grounds || has_waited(job));
    if waiting.is_empty() {
        return None;
    }
    let (borrowers, mut tried) = (Borrowers::of(state), BTreeSet::new());
    waiting.sort_by_key(|job| (!job.is_expedited, borrowers.gpus_of(job), job.queue_position()));
    // Jobs that differ only in their time limits would nearly always fail alike.
    waiting.retain(|job| tried.insert((job.association(), job.demand(), has_waited(job))));
    waiting.into_iter().find_map(|job| Some((job.id, borrowers.plan_for(job, has_waited(job))?)))
}
