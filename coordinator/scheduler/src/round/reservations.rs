//! Which waiting jobs gather nodes. `plan/gathering` chooses the nodes, and `plan/request` keeps others off them.
//!
//! Of the jobs that could use the same nodes, one at a time has a reservation: each idles what it has gathered, and
//! two would idle twice as much without starting sooner. It keeps it until it is placed, or a firmer claim comes.
//! Only while its start is distant may one more have one, which should have come and gone by then. Preemptible
//! training gathers nodes from its equals in the same way, apart from the rest.

use std::cmp::Reverse;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::crowds::is_crowded;
use super::seniors::Forecasts;
use crate::Scheduler;
use crate::event::Event;
use crate::plan::{self, Request};
use crate::priority::Rank;
use crate::state::{Demand, Job, Place, Reservation, State, TICK};

/// In one round. Holds and reservations depend on each other, and this ends a circle among three or more jobs.
const MOST_LOSSES: u32 = 4;
/// Other large jobs are not left without a reservation for longer than about this.
const DISTANT: Duration = Duration::from_secs(12 * 3600);

impl Scheduler {
    /// Holds and reservations depend on each other, so both are reviewed until neither changes.
    pub(super) fn review(&mut self) {
        self.review_holds();
        while std::mem::take(&mut self.state.touched.reservations) {
            self.prospects.catch_up(&mut self.state);
            if let Some(event) = self.next_upkeep() {
                if let Event::Unreserved { job } = event {
                    *self.reviews.unreserved.entry(job).or_default() += 1;
                }
                self.emit(event);
            } else {
                self.reserve_for_the_next();
                self.reserve_ahead_of_the_distant();
            }
            self.review_holds();
        }
    }

    fn next_upkeep(&mut self) -> Option<Event> {
        let state = &self.state;
        state.reservations.iter().find_map(|(&id, reservation)| {
            let job = &state.jobs[&id];
            let is_paired = |other| {
                reservation.term.ahead_of == Some(other) || state.reservations[&other].term.ahead_of == Some(id)
            };
            let has_older_rival = state.rivals(&job.demand()).any(|other| other.id < id && !is_paired(other.id));
            if !self.heads.contains(job) || state.may_reserve_at(job) > state.now || has_older_rival {
                return Some(Event::Unreserved { job: id });
            }
            let request = Request::job(state, job);
            if !plan::is_outdated(state, &request, reservation) {
                return (!state.is_gone_before_the_distant(&request, reservation))
                    .then_some(Event::Unreserved { job: id });
            }
            let new = self.prospects.gather(state, &request).map(|new| plan::keep(state, &request, reservation, new));
            let Some(new) = new.filter(|new| state.is_gone_before_the_distant(&request, new)) else {
                return Some(Event::Unreserved { job: id });
            };
            let is_same =
                (&new.seats, new.start, new.term) == (&reservation.seats, reservation.start, reservation.term);
            (!is_same || reservation.planned_at < state.tick()).then(|| state.reserved(id, new))
        })
    }

    fn reserve_for_the_next(&mut self) {
        // Nearly always the foremost can gather, and the others need no rank.
        let Some(&foremost) = self.claimants(true).first() else { return };
        let mut found = self.gathering_for(foremost);
        if found.is_none() {
            found = self.claimants(false).into_iter().find_map(|job| self.gathering_for(job));
        }
        let Some((id, reservation)) = found else { return };
        let (state, demand) = (&self.state, self.state.jobs[&id].demand());
        let displaced = state.rivals(&demand).map(|other| Event::Unreserved { job: other.id });
        let events: Vec<Event> = displaced.chain([state.reserved(id, reservation)]).collect();
        events.into_iter().for_each(|event| self.emit(event));
    }

    /// It may visit every senior, so it is tried only when the distant reservation is planned, as it is at each tick.
    fn reserve_ahead_of_the_distant(&mut self) {
        let state = &self.state;
        let is_distant = |each: &Reservation| {
            each.planned_at == state.now && each.term.ahead_of.is_none() && each.start >= state.tick() + DISTANT
        };
        // A reservation that has just been made or lost is reviewed first.
        if state.touched.reservations || !state.reservations.values().any(is_distant) {
            return;
        }
        let mut seniors = Vec::new();
        for (demand, places) in self.heads.by_demand().filter(|(demand, _)| plan::may_gather(state, demand)) {
            let [rival] = state.rivals(demand).map(|job| job.id).collect::<Vec<_>>()[..] else { continue };
            let is_followed = state.reservations.values().any(|each| each.term.ahead_of == Some(rival));
            if is_distant(&state.reservations[&rival]) && !is_followed {
                let jobs = places.iter().map(|place| &*state.jobs[&place.job]);
                let jobs = jobs.filter(|job| state.may_reserve_at(job) <= state.now && job.id != rival);
                seniors.extend(jobs.map(|job| (job, rival)));
            }
        }
        seniors.sort_by_cached_key(|(job, _)| (Reverse(state.claim(job)), state.aging_since(job), job.place()));
        let event = seniors.into_iter().find_map(|(job, rival)| {
            let request =
                Some(Request::job(state, job)).filter(|each| state.is_gone_in_time(each, rival, state.tick()))?;
            let new = plan::reserve(state, &request, self.prospects.gather(state, &request)?, Some(rival));
            state.is_gone_before_the_distant(&request, &new).then(|| state.reserved(job.id, new))
        });
        event.into_iter().for_each(|event| self.emit(event));
    }

    /// The seniors with a greater claim than any rival, the greatest first. `is_brief` leaves out most of each crowd.
    fn claimants(&mut self, is_brief: bool) -> Vec<JobId> {
        if self.heads.by_demand().any(|(_, places)| is_crowded(places)) {
            self.renew_fair_shares();
        }
        let (state, mut seniors) = (&self.state, Vec::new());
        for (demand, places) in self.heads.by_demand().filter(|(demand, _)| plan::may_gather(state, demand)) {
            let mut firmest_rival = None;
            let mut has_claim = |place: &Place| {
                let (job, rival) =
                    (&state.jobs[&place.job], || state.rivals(demand).map(|other| state.claim(other)).max());
                state.may_reserve_at(job) <= state.now
                    && Some(state.claim(job)) > *firmest_rival.get_or_insert_with(rival)
            };
            // If any has a claim, so has the first to come or the oldest.
            if !places.first().copied().into_iter().chain(self.heads.oldest(demand)).any(|place| has_claim(&place)) {
                continue;
            }
            match is_brief && is_crowded(places) {
                true => seniors.extend(self.crowds.of(state, &self.fair_shares, demand, places).foremost(has_claim)),
                false => seniors.extend(places.iter().copied().filter(has_claim)),
            }
        }
        if seniors.len() > 1 {
            self.renew_fair_shares();
        }
        let state = &self.state;
        seniors.sort_by_cached_key(|Place { job, .. }| {
            // Jobs without GPUs go last in a pass, so they must have their turn here.
            let rank = Rank { has_gpus: false, ..state.rank(&state.jobs[job], &self.fair_shares) };
            Reverse((state.claim(&state.jobs[job]), rank))
        });
        seniors.into_iter().map(|place| place.job).collect()
    }

    fn gathering_for(&mut self, id: JobId) -> Option<(JobId, Reservation)> {
        let job = Some(&self.state.jobs[&id]).filter(|job| self.may_displace_rivals(job))?;
        let request = Request::job(&self.state, job);
        Some((id, plan::reserve(&self.state, &request, self.prospects.gather(&self.state, &request)?, None)))
    }

    /// A job that passes a rival's stake does so by the rival's forecast, which taking over would change.
    fn may_displace_rivals(&self, job: &Job) -> bool {
        let (demand, stakes) =
            (job.demand(), self.reviews.seniors.stakes_against(&self.state, job, &mut Forecasts::new()));
        let is_circling = self.reviews.unreserved.get(&job.id) >= Some(&MOST_LOSSES);
        self.state.rivals(&demand).all(|rival| !is_circling && stakes.iter().all(|stake| stake.senior.job != rival.id))
    }

    pub(super) fn wake_for_reservations(&mut self) {
        let state = &self.state;
        let overdue_after = Some(state.policy.priority.overdue_after).filter(|after| !after.is_zero());
        let waits = overdue_after.into_iter().chain([state.policy.scheduling.reserve_after]);
        let mut times: Vec<Time> = waits.filter_map(|wait| self.heads.next_to_have_waited(wait, state.now)).collect();
        times.extend((!state.reservations.is_empty()).then(|| state.tick() + TICK));
        let is_firm_work_waiting = || !state.index.below_minimum.is_empty() || self.heads.has_firm_work();
        if !state.policy.scheduling.min_run_time.is_zero() && is_firm_work_waiting() {
            let preemptible = state.index.preemptible.iter().map(|(_, job)| &state.jobs[job]);
            times.extend(preemptible.filter_map(|job| state.protected_until(job, state.now)));
        }
        times.into_iter().min().into_iter().for_each(|time| self.wake_by(time));
    }
}

impl State {
    /// The jobs with a reservation, firm if this demand is, that could use some node which it could.
    pub(crate) fn rivals<'a>(&'a self, demand: &'a Demand) -> impl Iterator<Item = &'a Job> {
        self.reservations.keys().map(|job| &*self.jobs[job]).filter(|other| {
            let mut builds = self.nodes.builds().keys();
            demand.is_firm() != (other.tier() == Tier::Preemptible)
                && builds.any(|build| build.capacity(&demand.shape) > 0 && build.capacity(&other.spec.shape) > 0)
        })
    }

    /// A job takes a reservation over only with a greater claim. Points would not do, as they change by the second.
    fn claim(&self, job: &Job) -> (Option<Reverse<(Time, Place)>>, u64) {
        (self.is_overdue(job).then(|| Reverse((self.aging_since(job), job.place()))), self.queue_points(job))
    }

    fn is_gone_before_the_distant(&self, request: &Request, reservation: &Reservation) -> bool {
        let from = reservation.start.max(self.tick() + TICK);
        let is_in_time = |distant| self.has_reservation(distant) && self.is_gone_in_time(request, distant, from);
        reservation.term.ahead_of.is_none_or(is_in_time)
    }

    fn reserved(&self, job: JobId, Reservation { seats, start, term, .. }: Reservation) -> Event {
        let seats = seats.into_iter().map(|(node, tasks)| (self.nodes[node].name.clone(), tasks)).collect();
        Event::Reserved { job, seats, start, term }
    }
}
