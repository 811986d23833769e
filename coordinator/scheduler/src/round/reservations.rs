//! Decides which waiting jobs reserve nodes. `plan::reserve` chooses the nodes, and `plan::filters` keeps others out.
//!
//! Among jobs that could use the same nodes, only one has a reservation: reserved nodes stand idle, and two
//! reservations would idle twice as many without starting sooner. A job keeps its reservation until it is placed, or a
//! job of higher precedence takes over. While the start is distant, a second job may reserve too if it should have
//! ended by then. Preemptible training has reservations of its own, which bind only other preemptible training.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::job::Shape;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::candidates::Candidates;
use super::queue_heads::QueueHeads;
use super::rank_cache::is_worth_caching;
use super::starvation::{LimitReservations, ReleaseEstimates};
use crate::decider::Decider;
use crate::plan::{self, AvailabilityCache, Request};
use crate::priority::{self, Rank};
use crate::state::{Demand, Event, Job, NodeType, QueuePosition, Reservation, State, TICK};

/// How often a job may lose its reservation in one round and still take another's. Holds and reservations depend on
/// each other, and this breaks a cycle among three or more jobs.
const MAX_LOSSES: u32 = 4;
/// A reservation that starts at least this late allows a second one before it.
const DISTANT: Duration = Duration::from_secs(12 * 3600);

/// Makes, updates and ends reservations of nodes.
#[derive(Clone, Default)]
pub struct Reserver {
    availability: AvailabilityCache,
    /// How often each job has lost a reservation in this round.
    losses: BTreeMap<JobId, u32>,
}

impl Reserver {
    pub fn begin_round(&mut self) {
        self.losses.clear();
    }

    /// Updates or ends one reservation that needs it. If none does, tries to make a new one.
    pub fn review(&mut self, decider: &mut Decider, candidates: &mut Candidates, reserved_limits: &LimitReservations) {
        let changed = std::mem::take(&mut decider.touched_mut().rooms);
        self.availability.invalidate(decider.state().tick(), &changed);
        if let Some(event) = self.next_update(decider.state(), &candidates.heads) {
            if let Event::Unreserved { job } = event {
                *self.losses.entry(job).or_default() += 1;
            }
            decider.emit(event);
        } else {
            self.reserve_for_next_job(decider, candidates, reserved_limits);
            self.reserve_before_distant(decider, &candidates.heads);
        }
    }

    fn next_update(&mut self, state: &State, heads: &QueueHeads) -> Option<Event> {
        state.reservations().iter().find_map(|(&id, reservation)| {
            let job = &state.jobs()[&id];
            let is_paired = |other| {
                reservation.term.ahead_of == Some(other) || state.reservations()[&other].term.ahead_of == Some(id)
            };
            let has_older_rival = rivals(state, &job.demand()).any(|other| other.id < id && !is_paired(other.id));
            if !heads.contains(job) || priority::may_reserve_at(state, job) > state.now() || has_older_rival {
                return Some(Event::Unreserved { job: id });
            }
            let request = Request::job(state, job);
            if !plan::needs_update(state, &request, reservation) {
                return (!ends_before_distant(state, &request, reservation)).then_some(Event::Unreserved { job: id });
            }
            let soonest = self.availability.choose_nodes(state, &request);
            let new = soonest.map(|soonest| plan::update_reservation(state, &request, reservation, soonest));
            let Some(new) = new.filter(|new| ends_before_distant(state, &request, new)) else {
                return Some(Event::Unreserved { job: id });
            };
            let is_same = (&new.tasks_by_node, new.start, new.term)
                == (&reservation.tasks_by_node, reservation.start, reservation.term);
            (!is_same || reservation.planned_at < state.tick()).then(|| reserved_event(state, id, new))
        })
    }

    fn reserve_for_next_job(
        &mut self,
        decider: &mut Decider,
        candidates: &mut Candidates,
        reserved_limits: &LimitReservations,
    ) {
        let state = decider.state();
        // Nearly always the first job can reserve, and the others need not be ranked.
        let Some(&first) = contenders(state, candidates, true).first() else { return };
        let mut plan_for = |job| self.plan_for(state, reserved_limits, job);
        let found = plan_for(first).or_else(|| contenders(state, candidates, false).into_iter().find_map(plan_for));
        let Some((id, reservation)) = found else { return };
        let demand = state.jobs()[&id].demand();
        let displaced = rivals(state, &demand).map(|other| Event::Unreserved { job: other.id });
        let events: Vec<Event> = displaced.chain([reserved_event(state, id, reservation)]).collect();
        events.into_iter().for_each(|event| decider.emit(event));
    }

    /// Makes a second reservation before a distant one.
    ///
    /// This may visit every head, so it runs only when the distant reservation has just been planned, as at each tick.
    fn reserve_before_distant(&mut self, decider: &mut Decider, heads: &QueueHeads) {
        let state = decider.state();
        let is_distant = |each: &Reservation| {
            each.planned_at == state.now() && each.term.ahead_of.is_none() && each.start >= state.tick() + DISTANT
        };
        // A reservation that has just been made or lost is reviewed first.
        if state.touched().reservations || !state.reservations().values().any(is_distant) {
            return;
        }
        let mut eligible = Vec::new();
        for (demand, positions) in heads.by_demand().filter(|(demand, _)| plan::may_reserve_nodes(state, demand)) {
            let [rival] = rivals(state, demand).map(|job| job.id).collect::<Vec<_>>()[..] else { continue };
            let has_second = state.reservations().values().any(|each| each.term.ahead_of == Some(rival));
            if is_distant(&state.reservations()[&rival]) && !has_second {
                let jobs = positions.iter().map(|position| &*state.jobs()[&position.job]);
                let jobs = jobs.filter(|job| priority::may_reserve_at(state, job) <= state.now() && job.id != rival);
                eligible.extend(jobs.map(|job| (job, rival)));
            }
        }
        eligible.sort_by_cached_key(|(job, _)| {
            (Reverse(precedence(state, job)), state.aging_since(job), job.queue_position())
        });
        let event = eligible.into_iter().find_map(|(job, rival)| {
            let request =
                Some(Request::job(state, job)).filter(|each| plan::ends_in_time(state, each, rival, state.tick()))?;
            let nodes = self.availability.choose_nodes(state, &request)?;
            let new = plan::new_reservation(state, &request, nodes, Some(rival));
            ends_before_distant(state, &request, &new).then(|| reserved_event(state, job.id, new))
        });
        event.into_iter().for_each(|event| decider.emit(event));
    }

    fn plan_for(
        &mut self,
        state: &State,
        reserved_limits: &LimitReservations,
        id: JobId,
    ) -> Option<(JobId, Reservation)> {
        let job = Some(&state.jobs()[&id]).filter(|job| self.may_displace_rivals(state, reserved_limits, job))?;
        let request = Request::job(state, job);
        let nodes = self.availability.choose_nodes(state, &request)?;
        Some((id, plan::new_reservation(state, &request, nodes, None)))
    }

    /// A job may not displace a rival whose reserved limit it uses. It was let through because of the rival's expected
    /// start, which displacing the rival would change.
    fn may_displace_rivals(&self, state: &State, reserved_limits: &LimitReservations, job: &Job) -> bool {
        let (demand, conflicts) = (job.demand(), reserved_limits.conflicts(state, job, &mut ReleaseEstimates::new()));
        let is_cycling = self.losses.get(&job.id) >= Some(&MAX_LOSSES);
        // No reserved limit binds an expedited job, which is before every holder.
        let is_let_through =
            |rival: &Job| !job.is_expedited && conflicts.iter().any(|each| each.holder.job == rival.id);
        rivals(state, &demand).all(|rival| !is_cycling && !is_let_through(rival))
    }
}

/// The heads that have waited long enough to reserve and have a higher precedence than every rival, best first.
///
/// With `only_first`, the rank cache is used, and only the first of the result is sure to be right.
fn contenders(
    state: &State,
    Candidates { heads, ranks, fair_shares, .. }: &mut Candidates,
    only_first: bool,
) -> Vec<JobId> {
    if heads.by_demand().any(|(_, positions)| is_worth_caching(positions)) {
        fair_shares.refresh(state);
    }
    let mut found = Vec::new();
    for (demand, positions) in heads.by_demand().filter(|(demand, _)| plan::may_reserve_nodes(state, demand)) {
        let mut to_beat = None;
        let mut is_contender = |position: &QueuePosition| {
            let job = &state.jobs()[&position.job];
            let best_rival = || rivals(state, demand).map(|other| precedence(state, other)).max();
            priority::may_reserve_at(state, job) <= state.now()
                && Some(precedence(state, job)) > *to_beat.get_or_insert_with(best_rival)
        };
        // If any head is a contender, so is the earliest submitted or the oldest by age.
        if !positions.first().copied().into_iter().chain(heads.oldest(demand)).any(|position| is_contender(&position)) {
            continue;
        }
        match only_first && is_worth_caching(positions) {
            true => found.extend(ranks.of(state, fair_shares, demand, positions).best_matching(is_contender)),
            false => found.extend(positions.iter().copied().filter(is_contender)),
        }
    }
    if found.len() > 1 {
        fair_shares.refresh(state);
    }
    found.sort_by_cached_key(|QueuePosition { job, .. }| {
        // Jobs without GPUs go last in a pass, so they must not go last here too.
        let rank = Rank { has_gpus: false, ..priority::rank(state, &state.jobs()[job], fair_shares) };
        Reverse((precedence(state, &state.jobs()[job]), rank))
    });
    found.into_iter().map(|position| position.job).collect()
}

/// The next time at which a job may reserve or becomes overdue, a reservation is planned again, or `min_run_time` ends.
pub fn next_reservation_review(state: &State, heads: &QueueHeads) -> Option<Time> {
    let (policy, now) = (state.policy(), state.now());
    let overdue_after = Some(policy.priority.overdue_after).filter(|after| !after.is_zero());
    let waits = overdue_after.into_iter().chain([policy.scheduling.reserve_after]);
    let mut times: Vec<Time> = waits.filter_map(|wait| heads.next_to_have_waited(wait, now)).collect();
    times.extend((!state.reservations().is_empty()).then(|| state.tick() + TICK));
    let may_preempt_later = || !state.index().below_minimum.is_empty() || heads.has_non_preemptible();
    if !policy.scheduling.min_run_time.is_zero() && may_preempt_later() {
        let preemptible = state.index().preemptible.iter().map(|(_, job)| &state.jobs()[job]);
        times.extend(preemptible.filter_map(|job| plan::protected_until(state, job, now)));
    }
    times.into_iter().min()
}

/// The jobs whose reservations compete with this demand: both or neither are preemptible, and some node suits both.
pub fn rivals<'a>(state: &'a State, demand: &'a Demand) -> impl Iterator<Item = &'a Job> {
    state.reservations().keys().map(|job| &*state.jobs()[job]).filter(|other| {
        demand.is_non_preemptible() != (other.tier() == Tier::Preemptible)
            && may_share_a_node(state, [&demand.shape, &other.spec.shape])
    })
}

fn may_share_a_node(state: &State, shapes: [&Shape; 2]) -> bool {
    let suits_both = |node_type: &NodeType| shapes.iter().all(|shape| node_type.capacity(shape) > 0);
    let Some(lists) = shapes.iter().find_map(|shape| shape.node_lists.as_ref().filter(|lists| lists.is_complete))
    else {
        return state.nodes().node_types().keys().any(suits_both);
    };
    let names = lists.required.iter().filter(|name| shapes.iter().all(|shape| shape.accepts_node(name)));
    names.filter_map(|name| state.nodes().registered(name)).any(|id| suits_both(&NodeType::of(&state.nodes()[id])))
}

/// What a job must exceed to take a reservation over: an expedited job, overdue jobs by age, then the queue's priority.
///
/// Priority points would not do, as they change by the second.
fn precedence(state: &State, job: &Job) -> (bool, Option<Reverse<(Time, QueuePosition)>>, u64) {
    (
        job.is_expedited,
        priority::is_overdue(state, job).then(|| Reverse((state.aging_since(job), job.queue_position()))),
        priority::queue_points(state, job),
    )
}

/// Whether a second reservation's job should end before the distant one starts. True of any other reservation.
fn ends_before_distant(state: &State, request: &Request, reservation: &Reservation) -> bool {
    let from = reservation.start.max(state.tick() + TICK);
    let is_in_time = |distant| state.has_reservation(distant) && plan::ends_in_time(state, request, distant, from);
    reservation.term.ahead_of.is_none_or(is_in_time)
}

fn reserved_event(state: &State, job: JobId, Reservation { tasks_by_node, start, term, .. }: Reservation) -> Event {
    let tasks_by_node =
        tasks_by_node.into_iter().map(|(node, tasks)| (state.nodes()[node].name.clone(), tasks)).collect();
    Event::Reserved { job, tasks_by_node, start, term }
}
