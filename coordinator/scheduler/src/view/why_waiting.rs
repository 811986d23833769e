//! Why a job is held or queued, and what would clear each reason.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_policy::BudgetId;
use neap_protocol::api::{Excess, Hold, Reason};
use neap_spec::amount::Amount;
use neap_spec::capability::Capabilities;
use neap_spec::states::Tier;
use neap_spec::text::counted;
use neap_spec::units::{format_duration, format_seconds};

use super::in_the_way::{name_limit_users, name_node_users};
use super::reasons::{reason, wait_until, with_remedy};
use super::standing::known_release;
use crate::limits;
use crate::plan::{self, Filter, Request};
use crate::round::{self, LimitReservations};
use crate::state::{Demand, FAILURES_TO_AVOID, HOUR_MS, Job, NodeId, ReclaimLevel, RunTime, SIZES_SEEN, State};

pub fn why_held(state: &State, reserved_limits: &LimitReservations, job: &Job) -> Vec<Reason> {
    let (excesses, spent) = (
        limits::excesses(state, job.association(), &job.demand()),
        state.budgets_holding(job.association(), &job.demand()),
    );
    if !spent.is_empty() {
        let limits = excesses.into_iter().map(|excess| over_limit(excess, "this job"));
        return spent.iter().map(|budget| over_budget(state, job, budget)).chain(limits).collect();
    }
    if !excesses.is_empty() {
        let users = name_limit_users(state, job).map(|jobs| format!("; {jobs} in the way"));
        let release = known_release(state, job).map(|time| match time > state.now() {
            true => format!("; it should fit in {}", wait_until(state, time)),
            false => "; it should fit once what is ending has gone".to_owned(),
        });
        let mut reasons: Vec<Reason> = excesses.into_iter().map(|excess| over_limit(excess, "this job")).collect();
        if let Some(remedy) = reasons.last_mut().and_then(|last| last.remedy.as_mut()) {
            remedy.extend(users.into_iter().chain(release));
        }
        return reasons;
    }
    let (code, mut reasons) = (Hold::BehindHeldJob.to_string(), Vec::new());
    let blocker = limits::blockers(state, job.association()).of(state, &job.demand());
    if let Some(first) = blocker.filter(|&first| first <= job.queue_position()).map(|first| first.job) {
        let before = if first == job.id { "an older minimum".to_owned() } else { format!("job {first}") };
        let message = format!("it fits its limits, but held jobs are released in order, and {before} does not fit yet");
        reasons.push(with_remedy(&code, message, format!("it is released once {before} is, or is cancelled")));
    }
    let reservations = reserved_limits.conflicts(state, job, &mut BTreeMap::new());
    for reserved in reservations
        .into_iter()
        .filter(|reserved| reserved.binds(state.now()) && reserved.holder < job.queue_position())
    {
        let (starving, excess) = (&state.jobs()[&reserved.holder.job], &reserved.excess);
        let message = format!(
            "job {} has waited for {}, and needs {} of {}, which is {} with {} in use",
            starving.id,
            format_seconds(state.now().since(starving.waiting_since())),
            excess.needed,
            limits::name_limit(excess),
            excess.allowed,
            excess.in_use
        );
        let gap =
            round::estimate_release(state, starving).map(|each| each.release.since(state.now())).unwrap_or_default();
        let remedy = format!("it is released once job {} starts{}", starving.id, backfill_hint(job, gap));
        reasons.push(with_remedy(&code, message, remedy));
    }
    reasons
}

pub fn why_deferred(state: &State, job: &Job) -> Option<Reason> {
    let message = format!(
        "its user's earlier jobs like it ask for over {SIZES_SEEN} different memories or time limits, and those are tried first"
    );
    state.is_deferred(job).then(|| with_remedy("deferred", message, "its turn comes as they start"))
}

fn over_budget(state: &State, job: &Job, budget: &BudgetId) -> Reason {
    let used = state.budget_use().get(budget).copied().unwrap_or_default();
    let [allowed, used] = [used.allowed_ms, used.used_ms].map(|time| time as f64 / HOUR_MS);
    let message =
        format!("the budget of {} is spent: {} is {allowed}, and {used:.2} are used", budget.owner(), budget.key());
    let renewal =
        (budget.is_monthly && allowed > 0.0).then(|| format!("it starts afresh at {}; ", state.next_month().rfc3339()));
    let borrow = job
        .is_training()
        .then(|| format!("; `neap update {} --preemptible` needs no budget", state.array_or_self(job).id));
    let remedy = format!(
        "{}an administrator can raise it in the policy{}",
        renewal.unwrap_or_default(),
        borrow.unwrap_or_default()
    );
    with_remedy(Hold::Budget.word(), message, remedy)
}

/// Says when preemptible training may take from other borrowers, if any borrows more than its user would.
fn why_not_rebalanced(state: &State, job: &Job) -> Option<Reason> {
    let at = round::may_rebalance_at(state, job).filter(|&at| at > state.now() && job.tier() == Tier::Preemptible)?;
    plan::Borrowers::of(state).plan_for(job, true)?;
    let after = format_duration(state.policy().scheduling.rebalance_after);
    let message = format!(
        "other users borrow more GPUs, and it takes from them once it has waited for {after} (rebalance_after)"
    );
    Some(with_remedy("rebalance", message, format!("that is in {}", wait_until(state, at))))
}

pub fn why_queued(state: &State, request: &Request) -> Vec<Reason> {
    let (Request { job, demand, .. }, reach) = (request, request.reach());
    let mut filtered: BTreeMap<Filter, u64> = BTreeMap::new();
    let (mut have, mut open) = (0, 0);
    for node in state.nodes().fitting(&demand.shape, reach) {
        let room = state.nodes()[node].room(reach);
        let fitting = plan::tasks_fitting(state, demand, node, room);
        (have, open) = (have + fitting, open + fitting.min(plan::tasks_allowed(state, request, node)));
        for (filter, _) in plan::filters(state, request, node, || room).filter(|&(_, left)| left < fitting) {
            *filtered.entry(filter).or_default() += 1;
        }
    }
    for closure in closures_of_busy_nodes(state, request) {
        *filtered.entry(closure).or_default() += 1;
    }
    let protected = plan::excesses_from_protected_jobs(state, request).into_iter().map(|excess| {
        let message =
            format!("{}, and its user's own preemptible training has part of that", limits::describe_limit(&excess));
        with_remedy("min-run-time", message, "that gives way once it has had its min_run_time")
    });
    let mut reasons: Vec<Reason> = protected.collect();
    let busy = busy_named_nodes(state, request);
    let is_named_node_filtered =
        !state.nodes().all_required(&demand.shape, |id| plan::tasks_allowed(state, request, id) > 0);
    let is_filtered = open < demand.count.into() || is_named_node_filtered;
    if !busy.is_empty() {
        reasons.push(why_named_nodes_are_busy(state, request, &busy));
    } else if have < demand.count.into() || !is_filtered && reasons.is_empty() {
        let incapable = why_incapable(state, demand);
        // Room is beside the point while too few agents are capable.
        if incapable.is_none() || limits::never_fits(state, demand).is_none() {
            reasons.push(why_no_room(state, request, have));
        }
        reasons.extend(incapable);
    }
    if is_filtered {
        reasons.extend(filtered.into_iter().map(|(filter, nodes)| why_filtered(state, request, filter, nodes)));
    }
    let unbarred = Demand { shape: job.spec.shape.clone(), ..demand.clone() };
    reasons.extend(why_not_larger_nodes(state, demand));
    let barred = limits::model_excesses(state, job.association(), &unbarred).into_iter();
    reasons.extend(barred.map(|excess| over_limit(excess, "to use that model, it")));
    for model in plan::models_kept_for_starving(state, job) {
        let message = format!("it keeps off {model} GPUs, whose limit a job that has waited long needs");
        reasons.push(with_remedy("reserved", message, "it can start on other GPUs, or once that job has started"));
    }
    reasons.extend(why_not_rebalanced(state, job));
    if let Some(reservation) = state.reservations().get(&job.id) {
        let nodes = counted(reservation.tasks_by_node.len() as u64, "node");
        let message = format!("it is gathering {nodes}, where only work that will not delay it may start");
        reasons.push(reason("reservation", message));
    }
    reasons
}

/// The required nodes that have no room for the job, even by preemption.
fn busy_named_nodes<'a>(state: &State, request: &'a Request) -> Vec<&'a str> {
    let shape = &request.demand.shape;
    let has_room = |name| state.nodes().find(name).is_some_and(|id| state.nodes()[id].fits(shape, request.reach()));
    shape.required_nodes().filter(|name| !has_room(name)).map(|name| name.as_str()).collect()
}

fn why_named_nodes_are_busy(state: &State, request: &Request, busy: &[&str]) -> Reason {
    let more = if busy.len() > 1 { format!(" and {} more", busy.len() - 1) } else { String::new() };
    let message = format!("it names {}{more}, where there is no room for a task of {}", busy[0], request.demand.shape);
    let remedy = match name_node_users(state, request) {
        Some(jobs) => format!("it can start when other training ends; {jobs} in the way"),
        None => "see `neap nodes`, or let it use others with `neap update --unset on-nodes`".to_owned(),
    };
    with_remedy("hardware", message, remedy)
}

/// Says so if the job could have whole nodes now, were they not too large for its limits.
fn why_not_larger_nodes(state: &State, demand: &Demand) -> Option<Reason> {
    let mut unlimited = demand.clone();
    unlimited.shape.largest_node.take()?;
    let reach = ReclaimLevel::within_reach_of(demand.tier);
    (plan::has_room(state, &unlimited, reach) && !plan::has_room(state, demand, reach)).then(|| {
        let message = "the whole nodes that are free are too large for what is left of its limits".to_owned();
        with_remedy(Hold::MaxResources.word(), message, "it can start on smaller ones; `neap limits` shows the limits")
    })
}

/// Counts the nodes that would suit the demand if their agents were upgraded.
fn why_incapable(state: &State, demand: &Demand) -> Option<Reason> {
    let upgraded = demand.clone().without_capabilities();
    let node_types = state.nodes().node_types().iter();
    let outdated =
        node_types.filter(|(node_type, _)| node_type.capacity(&demand.shape) < node_type.capacity(&upgraded.shape));
    let nodes = Some(outdated.map(|(_, &nodes)| nodes).sum::<u64>()).filter(|&nodes| nodes > 0)?;
    let message = format!("it cannot use {} whose agent lacks {}", counted(nodes, "node"), demand.shape.capabilities);
    let tools =
        if demand.shape.capabilities.contains(Capabilities::IMAGE) { "install skopeo and umoci, or " } else { "" };
    Some(with_remedy("hardware", message, format!("{tools}upgrade neap there, or submit the job without that option")))
}

/// The planned drains and advance reservations that will keep the job waiting even after other training has ended.
fn closures_of_busy_nodes(state: &State, request: &Request) -> Vec<Filter> {
    let (demand, closure) = (&request.demand, |node| plan::closure_in_the_way(state, request.job, node, state.now()));
    if plan::has_room_within(state, demand, ReclaimLevel::WithoutTraining, |node| closure(node).map_or(u64::MAX, |_| 0))
    {
        return Vec::new();
    }
    let is_busy =
        |&node: &NodeId| plan::tasks_fitting(state, demand, node, state.nodes()[node].room(request.reach())) == 0;
    state.nodes().fitting(&demand.shape, ReclaimLevel::WithoutTraining).filter(is_busy).filter_map(closure).collect()
}

fn why_no_room(state: &State, request: &Request, have: u64) -> Reason {
    let demand = &request.demand;
    let (reach, shape) = (request.reach(), &demand.shape);
    let enough = if demand.span > 1 { format!("{have} of those {} tasks", demand.count) } else { have.to_string() };
    let needs = match demand.is_training() {
        true => format!("{} with {shape}", counted(demand.count, "node")),
        false => format!("{} of {}", counted(demand.replicas(), "replica"), demand.describe_replica()),
    };
    let mut message = format!("it needs {needs}; what is free or can be preempted is enough for {enough}");
    let mut remedy = "it can start when other training ends";
    if have >= demand.count.into() {
        message += ", but only on more nodes than max_nodes allows";
    } else if !plan::has_room(state, demand, ReclaimLevel::WithoutTraining) {
        let has_minimums =
            state.nodes().ids().any(|node| state.nodes()[node].load(ReclaimLevel::WithoutTraining).cores > 0);
        let minimums = if has_minimums { "held by inference minimums or " } else { "" };
        message += &format!(
            "; even with all other training gone, too much would be {minimums}out of service (see `neap nodes`)"
        );
        remedy = if has_minimums { "bring nodes back, or lower a minimum" } else { "bring nodes back" };
    } else if let Some((_, owner)) = shape.share()
        && state.nodes().ids().any(|node| !state.nodes()[node].sharers.strangers(owner, |_| true).is_empty())
    {
        message += "; the policy's gpu_sharing keeps it off GPUs that strangers share";
    } else if shape.gpus > 1 && !shape.exclusive {
        let gpus = |node| state.nodes()[node].usable_by(shape, state.nodes()[node].room(reach)).gpus.count();
        let most = state.nodes().ids().map(gpus).max().unwrap_or(0);
        message += &format!("; the roomiest node has {}", counted(most, "GPU"));
    }
    let jobs = name_node_users(state, request).map(|jobs| format!("; where it should fit soonest, {jobs} in the way"));
    with_remedy("hardware", message, format!("{remedy}{}", jobs.unwrap_or_default()))
}

pub fn why_avoided(state: &State, job: &Job, node: NodeId) -> Reason {
    let (user, name) = (&job.association().user, &state.nodes()[node].name);
    let streak = state.failures().streak(user, node).cloned().unwrap_or_default();
    let failed = match streak.faults >= FAILURES_TO_AVOID {
        true => format!("{} of {user}'s in a row could not be launched", counted(streak.faults, "task")),
        false => format!("{} of {user}'s in a row failed, unlike those elsewhere", counted(streak.failures, "job")),
    };
    let wait = wait_until(state, streak.expiry());
    let remedy =
        format!("it can start on another node; {name} is tried again in {wait}, or after `neap undrain {name}`");
    with_remedy("failing-node", format!("it keeps off {name}, where {failed}; the last: {}", streak.problem), remedy)
}

fn why_filtered(state: &State, request: &Request, filter: Filter, nodes: u64) -> Reason {
    let (job, settings) = (request.job, &state.policy().scheduling);
    let room = format!("the room on {}", counted(nodes, "node"));
    let runs = match job.time_limit() {
        Some(limit) => format!("this job's time limit and grace are {}", format_duration(limit + job.spec.grace)),
        None if job.is_inference() => "a model's minimum would not leave".to_owned(),
        None => "it has no time limit".to_owned(),
    };
    match filter {
        Filter::MinRunTime => {
            let jobs = state.index().preemptible.iter().map(|(_, job)| &state.jobs()[job]);
            let first =
                jobs.filter_map(|job| plan::protected_until(state, job, state.now())).min().unwrap_or(state.now());
            let least = format_duration(settings.min_run_time);
            let message = format!("{room} is preemptible training's, which has not had its min_run_time of {least}");
            with_remedy("min-run-time", message, format!("the first can give way in {}", wait_until(state, first)))
        }
        Filter::Failures(node) => why_avoided(state, job, node),
        Filter::Demoted => {
            let message = format!("{room} is held by idle jobs, which give way only to a job that needs GPUs");
            with_remedy("demoted", message, "it can start when other work ends")
        }
        Filter::KeptCores => {
            let kept = counted(settings.cores_kept_per_gpu, "core");
            let message = format!("{room} includes {kept} for each free GPU, which cores_kept_per_gpu keeps back");
            with_remedy("kept-cores", message, "it can start when other work ends, or with fewer --cores")
        }
        Filter::PlannedDrain(at) => {
            let gap = at.since(state.wall_time()).saturating_sub(job.spec.grace);
            let message = format!("{room} is to be drained at {}, and {runs}", at.rfc3339());
            with_remedy(
                "planned-drain",
                message,
                format!("it can start there after `neap undrain`{}", backfill_hint(job, gap)),
            )
        }
        Filter::AdvanceReservation(index) => {
            let (name, reservation) = state.advance_reservations().iter().nth(index).expect("the filter has its index");
            let (from, until) = (reservation.from.rfc3339(), reservation.until.rfc3339());
            let message = match reservation.has_begun {
                true => format!("{room} is in the reservation {name} until {until}"),
                false => format!("{room} is in the reservation {name} from {from} until {until}, and {runs}"),
            };
            let hint = backfill_hint(job, reservation.from.since(state.wall_time()).saturating_sub(job.spec.grace));
            let borrow = if job.is_training() { ", or sooner with --preemptible" } else { "" };
            with_remedy("advance-reservation", message, format!("it can start there afterwards{borrow}{hint}"))
        }
        Filter::Reservation(holder) => {
            let stay = plan::occupancy(state, request, &state.jobs()[&holder]).certain.map(format_seconds);
            let runs = match (request.run_time, stay) {
                (_, Some(stay))
                    if !request.demand.is_non_preemptible() && state.jobs()[&holder].demand().is_non_preemptible() =>
                {
                    format!("this job could not be preempted for {stay}")
                }
                (_, Some(stay)) => format!("this job's time limit is {stay}"),
                (RunTime::History { ninetieth, .. }, None) => {
                    format!("this job has no time limit, and its user's have run for {}", format_seconds(ninetieth))
                }
                (RunTime::Endless, None) => "inference never ends".to_owned(),
                (_, None) => "this job has no time limit".to_owned(),
            };
            let gap = state.reservations()[&holder].start.since(state.now());
            let due = if gap.as_secs() > 0 { format!("in {}", format_seconds(gap)) } else { "shortly".to_owned() };
            let message = format!("{room} is reserved for job {holder}, due {due}, and {runs}");
            with_remedy(
                "reserved",
                message,
                format!("the reservation ends when job {holder} starts{}", backfill_hint(job, gap)),
            )
        }
    }
}

/// The end of a remedy, for training that could run in the gap with a shorter time limit.
fn backfill_hint(job: &Job, gap: Duration) -> String {
    match job.is_training() && gap.as_secs() > 0 {
        true => format!("; with a --time under {}, it would not have to wait for that", format_seconds(gap)),
        false => String::new(),
    }
}

pub fn over_limit(excess: Excess, subject: &str) -> Reason {
    let verb = if excess.in_use == Amount::ONE { "is" } else { "are" };
    let mut message = format!(
        "{}, {} {verb} in use, {subject} needs {}",
        limits::describe_limit(&excess),
        excess.in_use,
        excess.needed
    );
    let total = Amount(excess.in_use.0.saturating_add(excess.needed.0));
    let remedy = if limits::is_too_big_alone(&excess) {
        message += "; only raising the limit will help";
        format!("an administrator can raise it to {} or more", excess.needed.rounded_up())
    } else {
        format!("{} must be freed, or the limit raised to {}", Amount(total.0 - excess.allowed.0), total.rounded_up())
    };
    Reason { code: limits::hold_for(&excess).to_string(), message, remedy: Some(remedy), excess: Some(excess) }
}
