//! Lets waiting preemptible training take GPUs from other preemptible training. `plan::borrowing` says from whom.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::placement::place;
use super::queue_heads::{QueueHead, QueueHeads};
use crate::decider::Decider;
use crate::plan::{self, Borrowers, Plan};
use crate::state::{Demand, Job, State};

/// A search visits every waiting borrower. With this many, there is a pause after each, so that searching takes the same
/// small share of the time at any size.
const MANY_HEADS: u32 = 256;
const PAUSE_PER_HEAD: Duration = Duration::from_millis(1);
const PAUSE_PER_HEAD_AFTER_A_MOVE: Duration = Duration::from_micros(10);
/// Jobs with one demand, whose users borrow alike, nearly always fail alike. So among many heads, a search tries only this
/// many. Every so often it tries all, or those few could keep out the rest.
const TRIED_ALIKE: u32 = 8;
const FULL_SEARCH_EVERY: Duration = Duration::from_secs(3600);

/// What is kept of the last search.
#[derive(Clone, Default)]
pub struct Rebalancer {
    not_before: Time,
    next_full_search: Time,
    /// The [`Decider::generation`] that it saw.
    generation: u64,
    /// When time alone may let a job take.
    wake: Option<Time>,
}

impl Rebalancer {
    /// Places at most one job, since that changes holds and what each user borrows, and returns whether it did.
    pub fn run(&mut self, decider: &mut Decider, heads: &QueueHeads) -> bool {
        let (state, now) = (decider.state(), decider.state().now());
        if now < self.not_before {
            let wake = if decider.generation() == self.generation { self.wake } else { Some(now) };
            wake.into_iter().for_each(|time| decider.wake_by(time.max(self.not_before)));
            return false;
        }
        let has_idle = state.index().idle.iter().any(|job| state.jobs()[job].is_demoted());
        let has_other_grounds = has_idle || state.advance_reservations().values().any(|each| each.has_begun);
        let is_off = state.policy().scheduling.rebalance_after.is_zero() && !has_other_grounds;
        if is_off || state.index().preemptible.is_empty() || !heads.by_demand().any(|(demand, _)| borrows(demand)) {
            return false;
        }
        let waiting: Vec<&QueueHead> = heads.all().filter(|head| borrows(&head.demand)).collect();
        let has_min_run_time = !state.policy().scheduling.min_run_time.is_zero();
        let protected =
            state.index().preemptible.iter().take_while(|_| has_min_run_time).map(|(_, job)| &state.jobs()[job]);
        let protected = protected.filter_map(|job| plan::protected_until(state, job, now));
        let ripening = waiting.iter().filter_map(|head| ripe_at(state, head.unplaced_since)).filter(|&time| time > now);
        let (wake, count) = (protected.chain(ripening).min(), waiting.len() as u32);
        let is_full = count < MANY_HEADS || has_other_grounds || now >= self.next_full_search;
        let found = first_to_take(state, heads, has_other_grounds, if is_full { u32::MAX } else { TRIED_ALIKE });
        if count >= MANY_HEADS {
            let pause = if found.is_some() { PAUSE_PER_HEAD_AFTER_A_MOVE } else { PAUSE_PER_HEAD };
            let next_full_search = if is_full { now + FULL_SEARCH_EVERY } else { self.next_full_search };
            *self = Self { not_before: now + pause * count, next_full_search, generation: decider.generation(), wake };
        }
        wake.into_iter().for_each(|time| decider.wake_by(time));
        let Some((job, plan)) = found else { return false };
        place(decider, job, Tier::Preemptible, plan);
        true
    }
}

fn borrows(demand: &Demand) -> bool {
    demand.tier == Tier::Preemptible && (demand.gpus() > 0 || demand.shape.exclusive)
}

/// When a waiting borrower may take from users who borrow more. A victim waits afresh, so that one stop starts no chain.
pub fn may_rebalance_at(state: &State, job: &Job) -> Option<Time> {
    ripe_at(state, job.unplaced_since())
}

fn ripe_at(state: &State, unplaced_since: Time) -> Option<Time> {
    Some(state.policy().scheduling.rebalance_after).filter(|after| !after.is_zero()).map(|after| unplaced_since + after)
}

/// The user who borrows least goes first.
fn first_to_take(state: &State, heads: &QueueHeads, has_other_grounds: bool, most_alike: u32) -> Option<(JobId, Plan)> {
    let has_waited = |head: &QueueHead| ripe_at(state, head.unplaced_since).is_some_and(|time| time <= state.now());
    let (borrowers, mut waiting) = (Borrowers::of(state), Vec::new());
    for (association, own) in heads.by_association() {
        let borrowed = borrowers.gpus_of_user(&association.user);
        // Nobody gives way to a user who would then borrow more.
        let may_take = |head: &&QueueHead| has_other_grounds || has_waited(head) && borrowed < borrowers.most_left();
        let own = own.iter().filter(|head| borrows(&head.demand)).filter(may_take);
        waiting.extend(own.map(|head| (!head.position.is_expedited(), borrowed, head.position, association, head)));
    }
    waiting.sort_unstable_by_key(|&(is_ordinary, borrowed, position, ..)| (is_ordinary, borrowed, position));
    let (mut tried, mut tried_alike) = (BTreeSet::new(), BTreeMap::new());
    waiting.into_iter().find_map(|(_, borrowed, position, association, head)| {
        let alike: &mut u32 = tried_alike.entry((borrowed, &head.demand)).or_default();
        // An association's jobs that differ only in their time limits would nearly always fail alike too.
        (*alike < most_alike && tried.insert((association, &head.demand, has_waited(head)))).then_some(())?;
        *alike += 1;
        Some((position.job, borrowers.plan_for(&state.jobs()[&position.job], has_waited(head))?))
    })
}
