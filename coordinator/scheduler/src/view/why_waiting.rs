//! Why a job is held or queued, and what would clear each reason.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_common::api::{Excess, Hold, Reason};
use neap_common::text::counted;
use neap_common::units::{Time, format_duration};

use super::why::{clearing, reason};
use crate::Scheduler;
use crate::holds::{describe_limit, hold_for, is_too_big_alone, name_limit};
use crate::plan::{Fence, Request};
use crate::state::{Demand, Job, Level, NodeId, RunTime, State};

impl Scheduler {
    pub(crate) fn why_held(&self, job: &Job) -> Vec<Reason> {
        let state = &self.state;
        let excesses = state.excesses(job.association(), &job.demand());
        if !excesses.is_empty() {
            let release = state.known_release(job).map(|time| format!("; it should fit in {}", state.wait_until(time)));
            let mut reasons: Vec<Reason> = excesses.into_iter().map(|excess| over(excess, "this job")).collect();
            reasons
                .last_mut()
                .and_then(|last| last.remedy.as_mut())
                .into_iter()
                .for_each(|text| text.extend(release.clone()));
            return reasons;
        }
        let (code, mut reasons) = (Hold::BehindHeldJob.to_string(), Vec::new());
        let blocker = state.blockers(job.association()).of(job.tier());
        if let Some(first) = blocker.filter(|&first| first <= job.place()).map(|first| first.job) {
            let before = if first == job.id { "an older minimum".to_owned() } else { format!("job {first}") };
            let message =
                format!("it fits its limits, but held jobs are released in order, and {before} does not fit yet");
            reasons.push(clearing(&code, message, format!("it is released once {before} is, or is cancelled")));
        }
        let stakes = self.reviews.seniors.stakes_against(state, job, &mut BTreeMap::new());
        for stake in stakes.into_iter().filter(|stake| stake.binds(state.now) && stake.senior < job.place()) {
            let (senior, excess) = (&state.jobs[&stake.senior.job], &stake.excess);
            let message = format!(
                "job {} has waited for {}, and needs {} of {}, which is {} with {} in use",
                senior.id,
                whole_seconds(state.now.since(senior.waiting_since())),
                excess.needed,
                name_limit(excess),
                excess.allowed,
                excess.in_use
            );
            let gap = state.expected_release(senior).map(|time| time.since(state.now)).unwrap_or_default();
            let remedy = format!("it is released once job {} starts{}", senior.id, sooner(job, gap));
            reasons.push(clearing(&code, message, remedy));
        }
        reasons
    }
}

impl State {
    pub(super) fn why_queued(&self, request: &Request) -> Vec<Reason> {
        let (Request { job, demand, .. }, reach) = (request, request.reach());
        let mut fenced: BTreeMap<Fence, u64> = BTreeMap::new();
        let (mut have, mut open) = (0, 0);
        for node in self.nodes.fitting(&demand.shape, reach) {
            let room = self.nodes[node].room(reach);
            let seats = self.seats(demand, node, room);
            (have, open) = (have + seats, open + seats.min(self.open_seats(request, node)));
            for (fence, _) in self.fences(request, node, || room).filter(|&(_, left)| left < seats) {
                *fenced.entry(fence).or_default() += 1;
            }
        }
        for at in self.drains_of_busy_nodes(request) {
            *fenced.entry(Fence::PlannedDrain(at)).or_default() += 1;
        }
        let young = self.excesses_of_young_work(request).into_iter().map(|excess| {
            let message =
                format!("{}, and its user's own preemptible training has part of that", describe_limit(&excess));
            clearing("min-run-time", message, "that gives way once it has had its min_run_time")
        });
        let mut reasons: Vec<Reason> = young.collect();
        if have < demand.count.into() || open >= demand.count.into() && reasons.is_empty() {
            reasons.push(self.why_no_room(demand, have));
        }
        if open < demand.count.into() {
            reasons.extend(fenced.into_iter().map(|(fence, nodes)| self.why_fenced(request, fence, nodes)));
        }
        let unbarred = Demand { shape: job.spec.shape.clone(), ..demand.clone() };
        let barred = self.model_excesses(job.association(), &unbarred).into_iter();
        reasons.extend(barred.map(|excess| over(excess, "to use that model, it")));
        if let Some(reservation) = self.reservations.get(&job.id) {
            let nodes = counted(reservation.seats.len() as u64, "node");
            let message = format!("it is gathering {nodes}, where only work that will not delay it may start");
            reasons.push(reason("reservation", message));
        }
        reasons
    }

    /// Those that will keep the job waiting even when other training has ended.
    fn drains_of_busy_nodes(&self, request: &Request) -> Vec<Time> {
        let (demand, drain) = (&request.demand, |node| self.drain_in_the_way(request.job, node, self.now));
        if self.has_seats(demand, Level::WithoutTraining, |node| drain(node).map_or(u64::MAX, |_| 0)) {
            return Vec::new();
        }
        let is_busy = |&node: &NodeId| self.seats(demand, node, self.nodes[node].room(request.reach())) == 0;
        self.nodes.fitting(&demand.shape, Level::WithoutTraining).filter(is_busy).filter_map(drain).collect()
    }

    fn why_no_room(&self, demand: &Demand, have: u64) -> Reason {
        let (reach, shape) = (Level::within_reach_of(demand.tier), &demand.shape);
        let needs = match demand.is_training() {
            true => format!("{} with {shape}", counted(demand.count, "node")),
            false => format!("{} of {shape}", counted(demand.count, "replica")),
        };
        let mut message = format!("it needs {needs}; what is free or can be preempted is enough for {have}");
        let mut remedy = "it can start when other training ends";
        if have >= demand.count.into() {
            message += ", but only on more nodes than max_nodes allows";
        } else if !self.has_room(demand, Level::WithoutTraining) {
            let has_minimums = self.nodes.ids().any(|node| self.nodes[node].load(Level::WithoutTraining).cores > 0);
            let minimums = if has_minimums { "held by inference minimums or " } else { "" };
            message += &format!(
                "; even with all other training gone, too much would be {minimums}out of service (see `neap nodes`)"
            );
            remedy = if has_minimums { "bring nodes back, or lower a minimum" } else { "bring nodes back" };
        } else if shape.gpus > 1 {
            let gpus = |node| self.nodes[node].suiting(shape, self.nodes[node].room(reach)).gpus.count();
            let most = self.nodes.ids().map(gpus).max().unwrap_or(0);
            message += &format!("; the roomiest node has {}", counted(most, "GPU"));
        }
        clearing("hardware", message, remedy)
    }

    fn why_fenced(&self, request: &Request, fence: Fence, nodes: u64) -> Reason {
        let (job, settings) = (request.job, &self.policy.scheduling);
        let room = format!("the room on {}", counted(nodes, "node"));
        match fence {
            Fence::YoungWork => {
                let jobs = self.index.preemptible.iter().map(|(_, job)| &self.jobs[job]);
                let first = jobs.filter_map(|job| self.protected_until(job, self.now)).min().unwrap_or(self.now);
                let least = format_duration(settings.min_run_time);
                let message =
                    format!("{room} is preemptible training's, which has not had its min_run_time of {least}");
                clearing("min-run-time", message, format!("the first can give way in {}", self.wait_until(first)))
            }
            Fence::KeptCores => {
                let kept = counted(settings.cores_kept_per_gpu, "core");
                let message = format!("{room} includes {kept} for each free GPU, which cores_kept_per_gpu keeps back");
                clearing("kept-cores", message, "it can start when other work ends, or with fewer --cores")
            }
            Fence::PlannedDrain(at) => {
                let runs = match job.time_limit() {
                    Some(limit) => {
                        format!("this job's time limit and grace are {}", format_duration(limit + job.spec.grace))
                    }
                    None => "it has no time limit".to_owned(),
                };
                let gap = at.since(self.moment().wall).saturating_sub(job.spec.grace);
                let message = format!("{room} is to be drained at {}, and {runs}", at.rfc3339());
                clearing(
                    "planned-drain",
                    message,
                    format!("it can start there after `neap undrain`{}", sooner(job, gap)),
                )
            }
            Fence::Reservation(holder) => {
                let runs = match (request.run_time, self.stay(request, holder).map(whole_seconds)) {
                    (_, Some(stay)) if !request.demand.is_firm() => {
                        format!("this job could not be preempted for {stay}")
                    }
                    (RunTime::Limit(_), Some(stay)) => format!("this job's time limit is {stay}"),
                    (_, Some(stay)) => format!("its user's jobs have run for up to {stay}"),
                    (RunTime::Endless, None) => "inference never ends".to_owned(),
                    (_, None) => "this job has no time limit".to_owned(),
                };
                let gap = self.reservations[&holder].start.since(self.now);
                let message = format!("{room} is reserved for job {holder}, due in {}, and {runs}", whole_seconds(gap));
                clearing(
                    "reserved",
                    message,
                    format!("the reservation ends when job {holder} starts{}", sooner(job, gap)),
                )
            }
        }
    }
}

/// The end of a remedy, for training that could use a gap.
fn sooner(job: &Job, gap: Duration) -> String {
    match job.range().is_none() && gap.as_secs() > 0 {
        true => format!("; with a --time under {}, it would not have to wait for that", whole_seconds(gap)),
        false => String::new(),
    }
}

fn whole_seconds(time: Duration) -> String {
    format_duration(Duration::from_secs(time.as_secs()))
}

pub fn over(excess: Excess, subject: &str) -> Reason {
    let verb = if excess.in_use == 1 { "is" } else { "are" };
    let mut message =
        format!("{}, {} {verb} in use, {subject} needs {}", describe_limit(&excess), excess.in_use, excess.needed);
    let total = excess.in_use.saturating_add(excess.needed);
    let remedy = if is_too_big_alone(&excess) {
        message += "; only raising the limit will help";
        format!("an administrator can raise it to {} or more", excess.needed)
    } else {
        format!("{} must be freed, or the limit raised to {total}", total - excess.allowed)
    };
    Reason { code: hold_for(&excess).to_string(), message, remedy: Some(remedy), excess: Some(excess) }
}
