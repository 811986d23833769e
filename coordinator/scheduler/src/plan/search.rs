//! The search for a plan: free room first, then room that victims would free.

use std::collections::BTreeSet;

use neap_spec::ids::TaskId;

use super::failing_nodes::suspect_nodes;
use super::filters::{has_room_for, tasks_allowed};
use super::request::Request;
use super::spread::spread_out;
use super::trial::{Baseline, PreemptionTrial};
use super::victims::{choose_training_victims, take_surplus};
use super::{NODES_COMPARED, Plan};
use crate::limits;
use crate::state::{NodeId, ReclaimLevel, State, Task, UsageBasis, Victim};

/// Finds a plan for the request, avoiding suspect nodes if it can.
///
/// It uses free room first, then preempts surplus replicas, then preemptible training. No victim is needless.
pub fn find(state: &State, request: &Request) -> Option<Plan> {
    let packed = find_anywhere(state, request)?;
    if !request.job.spec.serving.spread {
        return Some(packed);
    }
    // Spreading a minimum may cost surplus, but no more training than packing it would.
    let training = |plan: &Plan| plan.victims.iter().filter(|victim| matches!(victim, Victim::Training(_))).count();
    let most = training(&packed);
    let search = |capped: &Request| find_anywhere(state, capped).filter(|plan| training(plan) <= most);
    Some(spread_out(state, request, None, packed, search))
}

fn find_anywhere(state: &State, request: &Request) -> Option<Plan> {
    let suspect = suspect_nodes(state, request.job);
    let elsewhere = (!suspect.is_empty())
        .then(|| Request { avoided: [&request.avoided[..], &suspect].concat(), ..request.clone() });
    elsewhere.and_then(|elsewhere| find_on_any_model(state, &elsewhere)).or_else(|| find_on_any_model(state, request))
}

fn find_on_any_model(state: &State, request: &Request) -> Option<Plan> {
    // Try first without the GPU models whose limits the association could meet only by preempting its own work.
    let without_own_victims = request.clone().within(state, UsageBasis::Promised);
    let is_narrower = without_own_victims.demand != request.demand;
    is_narrower
        .then(|| find_on_allowed_models(state, &without_own_victims))
        .flatten()
        .or_else(|| find_on_allowed_models(state, request))
}

fn find_on_allowed_models(state: &State, request: &Request) -> Option<Plan> {
    let reach = request.reach();
    if !has_room_for(state, request, reach) {
        return None;
    }
    let mut trial = on_free_room(state, request);
    if !trial.fits() {
        let roomier = candidate_nodes(state, request, ReclaimLevel::WithoutSurplus);
        if reach == ReclaimLevel::WithoutPreemptible {
            choose_training_victims(state, request, &roomier)?.into_iter().for_each(|victim| trial.take(victim));
        }
        take_surplus(state, request, &mut trial, roomier, |_| true)?;
    }
    Some(trial.into_plan())
}

/// Finds room for a replacement replica, beyond the job's maximum. With `may_take`, it may preempt other jobs' surplus.
pub fn for_replacement(state: &State, request: &Request, may_take: bool) -> Option<Plan> {
    let mut trial = on_free_room(state, request);
    if !trial.fits() && may_take {
        // Replacements are never victims here, or two would preempt each other for ever.
        let may_preempt = |task: &Task| task.job != request.job.id && !state.is_replacement(task);
        let nodes = candidate_nodes(state, request, ReclaimLevel::WithoutSurplus);
        take_surplus(state, request, &mut trial, nodes, may_preempt)?;
    }
    trial.fits().then(|| trial.into_plan())
}

/// Finds room for a sleeping model's first replica: free room, however new, or that of some of the surplus `victims`.
pub fn for_first_replica(state: &State, request: &Request, victims: &BTreeSet<TaskId>) -> Option<Plan> {
    let mut trial = on_free_room(state, request);
    if !trial.fits() {
        let nodes = victims.iter().flat_map(|victim| state.nodes_of_replica(&state.tasks()[victim])).collect();
        take_surplus(state, request, &mut trial, nodes, |task| victims.contains(&task.id))?;
    }
    Some(trial.into_plan())
}

pub fn on_free_room<'a>(state: &'a State, request: &'a Request) -> PreemptionTrial<'a> {
    let mut trial =
        PreemptionTrial::new(state, request, Baseline::Level(ReclaimLevel::Unpromised), UsageBasis::Promised);
    trial.consider(candidate_nodes(state, request, ReclaimLevel::Idle));
    trial.consider(candidate_nodes(state, request, ReclaimLevel::Unpromised));
    trial
}

pub fn candidate_nodes(state: &State, request: &Request, level: ReclaimLevel) -> Vec<NodeId> {
    let Request { job, demand, .. } = request;
    // Under `max_nodes`, replicas may fit only on the nodes with the most room, which come last.
    let must_see_all = !demand.is_training() && limits::has_node_limit(state, job);
    let most = if must_see_all { usize::MAX } else { demand.count as usize + NODES_COMPARED };
    let fitting = state.nodes().fitting(&demand.shape, level);
    let required = demand.shape.required_among_others().filter_map(|name| state.nodes().find(name));
    let own = state.reserved_nodes(job, true).filter(|&node| state.nodes()[node].fits(&demand.shape, level));
    fitting.filter(|&node| tasks_allowed(state, request, node) > 0).take(most).chain(required).chain(own).collect()
}
