//! Wakes the models that have requests waiting and no replica, and lets models without a minimum take turns.
//!
//! Such a first replica is surplus, so training takes its room back at once. It may therefore use any free room, even
//! where other growth must wait. If there is none, it takes other models' surplus, in the order of [`Offer`].

use std::collections::BTreeSet;
use std::time::Duration;

use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::placement::place;
use super::queue_heads::QueueHeads;
use super::surplus::{frozen_nodes, waiting_shapes};
use crate::decider::Decider;
use crate::plan::{self, Plan, Request};
use crate::state::{Job, NodeId, ReclaimLevel, State, Task, Victim};

/// A busy model serves for this many of its own loading times, so that at most a sixth of the time goes to loading.
const LOADS_PER_TURN: u32 = 5;
const SHORTEST_FULL_TURN: Duration = Duration::from_secs(10);
/// A turn that is cut short still lasts for one loading time, and at least this long.
const SHORTEST_CUT_TURN: Duration = Duration::from_secs(2);
/// A waiting model is given this long beyond its last loading time, and a quarter of that time.
const LOADING_MARGIN: Duration = Duration::from_secs(2);

/// Why a replica may be taken. The earlier kinds go first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Offer {
    /// Nobody is using its model, or waiting for it.
    Unused,
    /// Its model keeps another replica.
    Extra,
    /// It is its model's last, and may be taken from this time.
    AfterTurn(Time),
}

/// Why a model that could have other models' room does not have it yet.
pub enum Wait {
    /// `holder` has the room until this time, unless it falls idle or is still loading.
    Turn { holder: JobId, until: Time, is_loading: bool },
    /// This model has waited longer for the same room.
    Behind(JobId),
}

pub fn wake_awaited_models(decider: &mut Decider, heads: &QueueHeads) {
    loop {
        let state = decider.state();
        let Some(mut search) = Search::new(state, heads) else { return };
        let woken = search.waiting.clone().into_iter().find_map(|job| Some((job.id, search.next(job).ok()?)));
        let Some((job, plan)) = woken else {
            let ends = search.offers.iter().filter_map(|&(offer, _)| search.runs_until(offer));
            return ends.min().into_iter().for_each(|end| decider.wake_by(end));
        };
        place(decider, job, Tier::Surplus, plan);
    }
}

/// `None` if the model is not waiting for a turn, or no turn would give it room.
pub fn why_waiting_for_turn(state: &State, heads: &QueueHeads, id: JobId) -> Option<Wait> {
    let mut search = Search::new(state, heads)?;
    search.waiting.clone().into_iter().map(|job| (job.id, search.next(job))).find(|each| each.0 == id)?.1.err()?
}

struct Search<'a> {
    state: &'a State,
    /// The models that wait for a turn, the longest waiting first.
    waiting: Vec<&'a Job>,
    offers: Vec<(Offer, &'a Task)>,
    frozen: Vec<NodeId>,
    /// The models tried so far that only wait for turns to end. A later one may not begin a turn in their way.
    ahead: Vec<&'a Job>,
}

impl<'a> Search<'a> {
    fn new(state: &'a State, heads: &QueueHeads) -> Option<Self> {
        let growing = state.index().below_maximum.iter().map(|job| &*state.jobs()[job]);
        let mut waiting: Vec<&Job> = growing.filter(|job| state.waits_for_turn_since(job).is_some()).collect();
        if waiting.is_empty() {
            return None;
        }
        waiting.sort_by_key(|job| (state.waits_for_turn_since(job), job.queue_position()));
        let holders = state.index().with_surplus.iter().map(|job| &*state.jobs()[job]);
        let offers = holders.flat_map(|holder| offers_of(state, holder, &waiting)).collect();
        let frozen = frozen_nodes(state, &waiting_shapes(state, heads));
        Some(Self { state, waiting, offers, frozen, ahead: Vec::new() })
    }

    fn runs_until(&self, offer: Offer) -> Option<Time> {
        if let Offer::AfterTurn(end) = offer { Some(end).filter(|&end| end > self.state.now()) } else { None }
    }

    /// Plans a first replica for the next of the waiting models.
    fn next(&mut self, job: &'a Job) -> Result<Plan, Option<Wait>> {
        let state = self.state;
        let claimant = |offer: Offer, task: &Task| {
            let suits = |other: &Job, node| state.nodes()[node].fits(&other.spec.shape, ReclaimLevel::WithoutSurplus);
            let mut ahead = self.ahead.iter().filter(|_| offer != Offer::Extra);
            ahead.find(|other| state.nodes_of_replica(task).any(|node| suits(other, node))).map(|other| other.id)
        };
        let up_to = |last: Offer| self.plan(job, |offer, task| offer <= last && claimant(offer, task).is_none());
        let ever = self.plan(job, |_, _| true).ok_or(None)?;
        let steps = [Offer::Unused, Offer::Extra, Offer::AfterTurn(state.now())];
        if let Some(plan) = steps.into_iter().find_map(up_to) {
            return Ok(plan);
        }
        let ends: BTreeSet<Offer> =
            self.offers.iter().map(|each| each.0).filter(|&each| self.runs_until(each).is_some()).collect();
        let soonest = ends.into_iter().find_map(|last| {
            let victims = up_to(last)?.victims;
            self.offers.iter().find(|(offer, task)| *offer == last && victims.contains(&Victim::Surplus(task.id)))
        });
        let wait = match soonest {
            Some(&(offer, task)) => self.runs_until(offer).map(|until| Wait::Turn {
                holder: task.job,
                until,
                is_loading: is_loading(&state.jobs()[&task.job], task),
            }),
            None => {
                let mut needed =
                    self.offers.iter().filter(|(_, task)| ever.victims.contains(&Victim::Surplus(task.id)));
                needed.find_map(|&(offer, task)| claimant(offer, task)).map(Wait::Behind)
            }
        };
        self.ahead.push(job);
        Err(wait)
    }

    /// Finds room with the replicas that `may_take` accepts. It prefers nodes that no waiting training could use.
    fn plan(&self, job: &Job, may_take: impl Fn(Offer, &Task) -> bool) -> Option<Plan> {
        let offered = self.offers.iter().filter(|(offer, task)| may_take(*offer, task));
        let (state, victims): (_, BTreeSet<TaskId>) = (self.state, offered.map(|(_, task)| task.id).collect());
        let usual = Request::replica(state, job, Tier::Surplus);
        let unfrozen = (!self.frozen.is_empty()).then(|| usual.without_nodes(self.frozen.iter().copied()));
        let wider =
            Some(Request::replica_before_other_surplus(state, job)).filter(|wider| wider.demand != usual.demand);
        let requests: Vec<Request> = [unfrozen, Some(usual), wider].into_iter().flatten().collect();
        let with = |victims| requests.iter().find_map(|request| plan::for_first_replica(state, request, victims));
        let none = BTreeSet::new();
        with(&none).or_else(|| with(&victims))
    }
}

/// The holder's surplus replicas, each with when it may be taken.
fn offers_of<'a>(state: &'a State, holder: &'a Job, waiting: &[&Job]) -> Vec<(Offer, &'a Task)> {
    // A replacement may preempt a first replica, so the two would preempt each other for ever.
    let replicas = || holder.surplus.iter().map(|task| &state.tasks()[task]).filter(|task| !state.is_replacement(task));
    let last = replicas().rev().max_by_key(|task| state.health_rank(task)).filter(|_| holder.minimum.is_empty());
    let offer = |task: &Task| match last {
        _ if holder.takes_turns() && holder.model.turn.is_idle => Some(Offer::Unused),
        Some(last) if last.id == task.id => holder.takes_turns().then(|| offer_of_last(state, holder, task, waiting)),
        _ => Some(Offer::Extra),
    };
    replicas().filter_map(|task| Some((offer(task)?, task))).collect()
}

fn is_loading(holder: &Job, last: &Task) -> bool {
    holder.model.turn.ready_at.is_none() && !last.replica.was_ready
}

fn offer_of_last(state: &State, holder: &Job, last: &Task, waiting: &[&Job]) -> Offer {
    let turn = &holder.model.turn;
    let began = turn.began.unwrap_or(holder.placed_at);
    if is_loading(holder, last) {
        // Its clients may give up sooner than it loads, and if that ended its turn it would never get ready.
        let limit =
            if last.crashes > 0 { Duration::ZERO } else { holder.version(last.replica.version).1.startup_limit };
        return if turn.is_asked_for { Offer::AfterTurn(began + limit.max(SHORTEST_FULL_TURN)) } else { Offer::Unused };
    }
    let (ready_at, loading_time) = (turn.ready_at.unwrap_or(began), turn.loading_time.unwrap_or_default());
    let full = ready_at + loading_time.saturating_mul(LOADS_PER_TURN).max(SHORTEST_FULL_TURN);
    let earliest = ready_at + loading_time.max(SHORTEST_CUT_TURN);
    // A turn is cut short only if that lets a waiting model answer its first requests in time.
    let cut_for = |job: &&Job| {
        let needs = job.model.turn.loading_time.unwrap_or(loading_time);
        let spare =
            (state.waits_for_turn_since(job)? + job.spec.serving.max_wait).since(earliest).checked_sub(needs)?;
        Some(earliest + spare.saturating_sub(needs / 4 + LOADING_MARGIN))
    };
    Offer::AfterTurn(waiting.iter().filter_map(cut_for).fold(full, Ord::min))
}
