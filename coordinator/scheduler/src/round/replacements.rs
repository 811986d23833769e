//! Replaces outdated replicas one at a time, and replicas on drained hardware all at once.
//!
//! The new replica starts beside the old one, as surplus, and the old one stops when the new one is up. If there is no
//! room for both, the outdated replica stops first and the new one takes its room. A crowded minimum under `--spread`
//! moves in the same way, but only where there is room for both.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_spec::amount::Amount;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;
use neap_spec::units::format_duration;

use super::minimums::ReplacingJobs;
use super::placement::assign_task_ids;
use super::queue_heads::QueueHeads;
use super::shrink::shrink_to_maximum;
use super::spreading::{crowded_replicas, room_apart, spreads_in_place_of};
use super::surplus::{frozen_nodes, waiting_shapes};
use crate::decider::Decider;
use crate::limits;
use crate::plan::{self, Plan, Request};
use crate::state::{Event, Job, Phase, ServingEvent, State, Task, Victim, WORKER_TRIAL};

/// How long after the startup limit the gateways may still be trying a new version.
const MAX_TRIAL: Duration = Duration::from_secs(15 * 60);

/// Completes the replacements under way. It runs before the passes, so that each job's minimum is ready replicas by the
/// time anything is preempted.
pub fn finish_replacements(decider: &mut Decider, replacing: &mut ReplacingJobs) {
    let mut jobs = std::mem::take(&mut decider.touched_mut().models);
    jobs.append(replacing);
    for id in jobs {
        if decider.state().jobs().get(&id).is_none_or(|job| job.phase != Phase::Started) {
            continue;
        }
        review_new_version(decider, id);
        for (new, old) in decider.state().jobs()[&id].model.replacing.clone() {
            hand_over(decider, new, old);
        }
        shrink_to_maximum(decider, replacing, id);
        let state = decider.state();
        let job = &state.jobs()[&id];
        let is_moving = !job.model.replacing.is_empty() || !crowded_replicas(state, job).is_empty();
        if is_moving
            || job.model.candidate().is_some()
            || state.replicas_of(job).any(|task| state.needs_replacing(task))
        {
            replacing.insert(id);
            let workers = state.replicas_of(job).filter(|task| state.is_worker(task));
            let trials = workers.filter_map(|task| Some(task.running_since? + WORKER_TRIAL));
            trials.filter(|&end| end > state.now()).min().into_iter().for_each(|end| decider.wake_by(end));
        }
    }
}

/// Abandons the version on trial at the startup limit. Once its replica is up, the gateways judge it, if they can.
fn review_new_version(decider: &mut Decider, id: JobId) {
    let state = decider.state();
    let job = &state.jobs()[&id];
    let is_on_trial = |task: &&Task| Some(task.replica.version) == job.model.candidate();
    let Some(task) = state.replicas_of(job).find(is_on_trial) else { return };
    let limit = job.version(task.replica.version).1.startup_limit;
    match task.running_since.map(|since| since + limit) {
        Some(deadline) if state.is_ready(task) && !state.gateways().is_empty() => match deadline + MAX_TRIAL {
            end if state.now() < end => decider.wake_by(end),
            _ => {
                let problem = format!("no gateway had an answer from {} in time", state.describe_task(task));
                abandon_version(decider, id, &problem);
            }
        },
        _ if state.is_up(task) => decider.emit(ServingEvent::Adopted { job: id }),
        Some(deadline) if deadline <= state.now() => {
            let problem = task.replica.problem.as_deref().unwrap_or("it does not listen on $PORT");
            let (replica, limit) = (state.describe_task(task), format_duration(limit));
            let problem = format!("{replica} was not ready within {limit} (--startup-limit): {problem}");
            abandon_version(decider, id, &problem);
        }
        Some(deadline) => decider.wake_by(deadline),
        None => {}
    }
}

pub fn abandon_version(decider: &mut Decider, job: JobId, problem: &str) {
    let model = &decider.state().jobs()[&job].model;
    let (new, old) = (model.latest + 1, model.version + 1);
    let was_ready = decider
        .state()
        .tasks_of(&decider.state().jobs()[&job])
        .any(|task| task.replica.version == model.latest && task.replica.was_ready);
    let outcome = if was_ready { "failed its trial" } else { "never got ready" };
    let reason = format!("version {new} {outcome}, so version {old} stays; {problem}");
    decider.emit(ServingEvent::Abandoned { job, reason });
}

/// Stops the old replica once the new one is up, or stops the new one if the replacement is off.
fn hand_over(decider: &mut Decider, new: TaskId, old: TaskId) {
    let state = decider.state();
    let (successor, predecessor) = (&state.tasks()[&new], &state.tasks()[&old]);
    let is_over_quota =
        predecessor.tier == Tier::Minimum && !limits::may_join_minimum(state, successor, Some(predecessor));
    let has_cause = state.needs_replacing(predecessor) || spreads_in_place_of(state, predecessor)(successor);
    if state.needs_replacing(successor) || !has_cause || is_over_quota {
        decider.emit(Event::Shrunk { task: new });
    } else if state.is_up(successor) && state.jobs()[&successor.job].model.candidate().is_none() {
        if (predecessor.tier, successor.tier) == (Tier::Minimum, Tier::Surplus) {
            decider.emit(Event::Swapped { minimum: old, surplus: new });
        }
        decider.emit(Event::Shrunk { task: old });
    }
}

pub fn begin_replacements(decider: &mut Decider, heads: &QueueHeads, replacing: &ReplacingJobs) {
    // A job that the passes have changed waits for `finish_replacements` to see it. The round then comes back here.
    for id in replacing - &decider.state().touched().models {
        while let Some((old, Plan { allocations, victims })) =
            next_replacement(decider.state(), heads, &decider.state().jobs()[&id])
        {
            let launch = decider.state().next_launch_id();
            let mut others = assign_task_ids(decider.state(), allocations);
            let allocation = others.remove(0);
            decider.emit(ServingEvent::Replaced { old, launch, allocation, others, victims });
        }
    }
}

fn next_replacement(state: &State, heads: &QueueHeads, job: &Job) -> Option<(TaskId, Plan)> {
    if job.phase != Phase::Started {
        return None;
    }
    let is_on_trial = job.model.candidate().is_some();
    let is_unproven =
        |task: &Task| !state.is_outdated(task) && (is_on_trial || !state.is_up(task) && !task.replica.is_sick);
    let is_rolling = is_on_trial || state.replicas_of(job).any(|task| state.is_outdated(task) && state.is_up(task));
    if is_rolling && state.replicas_of(job).any(is_unproven) {
        return None;
    }
    let leaving = state.replicas_of(job).filter(|task| state.needs_replacing(task) && !job.model.is_paired(task.id));
    let mut leaving: Vec<&Task> = leaving.collect();
    // Drained hardware goes first, since an administrator is waiting for it. Then the replicas that cost least to stop.
    leaving.sort_by_key(|task| {
        let (is_drained, is_minimum) = (state.is_on_drained(task), task.tier == Tier::Minimum);
        (!is_drained, is_minimum != is_drained, state.preemption_cost(task))
    });
    let mut beside = BTreeMap::new();
    let without_loss = leaving.iter().find_map(|old| {
        let mut beside = || {
            let plan = beside.entry((old.tier, models_over_quota(state, old)));
            plan.or_insert_with_key(|(_, barred)| room_beside(state, heads, old, barred)).take()
        };
        let plan = match in_place_of(state, old) {
            Some(in_place) if !state.is_up(old) => Some(in_place),
            in_place => beside().or(in_place.filter(|_| can_spare(state, old))),
        };
        Some((old.id, plan?))
    });
    let with_loss = || leaving.iter().find_map(|old| Some((old.id, in_place_of(state, old)?)));
    without_loss.or_else(|| job.model.may_go_below_minimum.then(with_loss)?).or_else(|| next_move(state, heads, job))
}

/// The next replica to replace only so that the minimum is spread. That waits until every replica is up.
fn next_move(state: &State, heads: &QueueHeads, job: &Job) -> Option<(TaskId, Plan)> {
    let crowded = crowded_replicas(state, job);
    let is_well = |task: &Task| !state.needs_replacing(task) && state.is_up(task);
    if crowded.is_empty()
        || job.is_below_minimum()
        || !job.model.replacing.is_empty()
        || !state.replicas_of(job).all(is_well)
    {
        return None;
    }
    let frozen = frozen_nodes(state, &waiting_shapes(state, heads));
    // Replicas on the same nodes have the same room to move to.
    let mut tried = BTreeSet::new();
    crowded.into_iter().find_map(|old| {
        let barred = models_over_quota(state, old);
        let request = replacement_request(state, job, &barred);
        tried.insert((Vec::from_iter(state.nodes_of_replica(old)), barred)).then_some(())?;
        Some((old.id, room_apart(state, &request, old, &frozen)?))
    })
}

/// Finds room for a replacement beside the old replica. For a minimum it may preempt other jobs' surplus. For surplus
/// it avoids the nodes that waiting training could use.
pub fn room_beside(state: &State, heads: &QueueHeads, old: &Task, barred: &[String]) -> Option<Plan> {
    let request = replacement_request(state, &state.jobs()[&old.job], barred);
    if old.tier != Tier::Minimum {
        let frozen = frozen_nodes(state, &waiting_shapes(state, heads));
        return plan::for_replacement(state, &request.without_nodes(frozen.into_iter()), false);
    }
    let mut reserved = state.reserved_nodes(request.job, false).peekable();
    let request = if reserved.peek().is_some() { request.without_nodes(reserved) } else { request };
    let search = |request: &Request| plan::for_replacement(state, request, true);
    let packed = search(&request)?;
    Some(if request.job.spec.serving.spread {
        plan::spread_out(state, &request, Some(old.id), packed, search)
    } else {
        packed
    })
}

fn replacement_request<'a>(state: &State, job: &'a Job, barred: &[String]) -> Request<'a> {
    let mut request = Request::replica(state, job, Tier::Surplus);
    request.demand.shape.barred_models.extend(barred.iter().cloned());
    request
}

/// The GPU models whose quotas would not let a new replica take this one's place in the minimum.
fn models_over_quota(state: &State, old: &Task) -> Vec<String> {
    let job = &state.jobs()[&old.job];
    let quotas = state.policy().model_quotas(&job.association().bank).filter(|&(bank, model, quota)| {
        let added = job.replica_gpus() - limits::replica_gpus_of_model(state, old, model);
        old.tier == Tier::Minimum
            && added > 0
            && limits::model_quota_used(state, bank, model) + added > Amount::whole(quota).0
    });
    quotas.map(|(_, model, _)| model.to_owned()).collect()
}

/// Whether a job still has its minimum, and something to serve with, while this replica is replaced.
pub fn can_spare(state: &State, task: &Task) -> bool {
    let has_another =
        || state.replicas_of(&state.jobs()[&task.job]).any(|each| each.id != task.id && state.is_up(each));
    task.tier == Tier::Surplus && (!state.is_up(task) || has_another())
}

fn in_place_of(state: &State, old: &Task) -> Option<Plan> {
    let allocations = state.parts(old).map(|part| (part.node, part.resources.slots())).collect();
    let may_stay = state.is_all_in_service(old) && !(old.tier == Tier::Minimum && state.is_on_reserved(old));
    may_stay.then(|| Plan { allocations, victims: vec![Victim::Surplus(old.id)] })
}
