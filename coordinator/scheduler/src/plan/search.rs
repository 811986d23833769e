//! The search for a plan: free room first, then room that victims would free.

use neap_spec::states::Tier;

use super::failing_nodes::suspect_nodes;
use super::filters::{has_room_for, tasks_allowed};
use super::request::Request;
use super::trial::{Baseline, PreemptionTrial};
use super::victims::{choose_training_victims, take_surplus};
use super::{NODES_COMPARED, Plan};
use crate::limits;
use crate::state::{Job, NodeId, ReclaimLevel, State, Task, UsageBasis};

/// Finds a plan for the request, avoiding suspect nodes if it can.
///
/// It uses free room first, then preempts surplus replicas, then preemptible training. No victim is needless.
pub fn find(state: &State, request: &Request) -> Option<Plan> {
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
    let mut trial =
        PreemptionTrial::new(state, request, Baseline::Level(ReclaimLevel::Unpromised), UsageBasis::Promised);
    trial.consider(candidate_nodes(state, request, ReclaimLevel::Idle));
    trial.consider(candidate_nodes(state, request, ReclaimLevel::Unpromised));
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
pub fn for_replacement(
    state: &State,
    job: &Job,
    may_take: bool,
    barred: &[String],
    is_open: &dyn Fn(NodeId) -> bool,
) -> Option<Plan> {
    let mut request = Request::replica(state, job, Tier::Surplus);
    request.demand.shape.barred_models.extend(barred.iter().cloned());
    let mut trial =
        PreemptionTrial::new(state, &request, Baseline::Level(ReclaimLevel::Unpromised), UsageBasis::Promised);
    for level in [ReclaimLevel::Idle, ReclaimLevel::Unpromised] {
        trial.consider(candidate_nodes(state, &request, level).into_iter().filter(|&node| is_open(node)));
    }
    if !trial.fits() && may_take {
        // Replacements are never victims here, or two would preempt each other for ever.
        let may_preempt = |task: &Task| task.job != job.id && !state.is_replacement(task);
        let nodes = candidate_nodes(state, &request, ReclaimLevel::WithoutSurplus);
        take_surplus(state, &request, &mut trial, nodes, may_preempt)?;
    }
    trial.fits().then(|| trial.into_plan())
}

fn candidate_nodes(state: &State, request: &Request, level: ReclaimLevel) -> Vec<NodeId> {
    let Request { job, demand, .. } = request;
    // Under `max_nodes`, replicas may fit only on the nodes with the most room, which come last.
    let must_see_all = !demand.is_training() && limits::has_node_limit(state, job);
    let most = if must_see_all { usize::MAX } else { demand.count as usize + NODES_COMPARED };
    let fitting = state.nodes().fitting(&demand.shape, level);
    let required = demand.shape.required_among_others().filter_map(|name| state.nodes().find(name));
    fitting.filter(|&node| tasks_allowed(state, request, node) > 0).take(most).chain(required).collect()
}
