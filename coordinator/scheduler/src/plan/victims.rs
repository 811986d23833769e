//! Chooses the preemptible jobs and surplus replicas that are stopped to make room.

use std::collections::BTreeSet;

use neap_policy::Limit;
use neap_protocol::api::Excess;
use neap_spec::ids::{JobId, TaskId};

use super::filters::{protected_until, spares_demoted};
use super::ledger::Ledger;
use super::request::Request;
use super::room::fullness;
use super::share::reprieve_order;
use super::trial::{Baseline, PreemptionTrial};
use crate::limits;
use crate::state::{NodeId, ReclaimLevel, Sign, State, Task, UsageBasis, Victim};

/// Chooses the preemptible jobs that must stop even if all surplus does, in the order of [`possible_victims`].
pub fn choose_training_victims(state: &State, request: &Request, nodes: &[NodeId]) -> Option<Vec<Victim>> {
    let mut trial = PreemptionTrial::new(
        state,
        request,
        Baseline::Level(ReclaimLevel::WithoutSurplus),
        UsageBasis::PromisedWithoutSurplus,
    );
    trial.consider(nodes.iter().copied());
    // A job on a silent node may take any time to go, so it is the last resort.
    let by_silence = |is_silent| {
        possible_victims(state, request).filter(move |job| {
            state.tasks_of(&state.jobs()[job]).any(|task| !state.nodes()[task.node].online) == is_silent
        })
    };
    let mut in_order = by_silence(false).chain(by_silence(true));
    let mut taken = Vec::new();
    while !trial.fits() {
        let victim = Victim::Training(in_order.next()?);
        trial.take(victim);
        taken.push(victim);
    }
    trial.reprieve(taken.into_iter().rev());
    Some(trial.victims().collect())
}

/// Adds surplus replicas to the trial's victims until it fits, then reprieves those that it does not need.
pub fn take_surplus(
    state: &State,
    request: &Request,
    trial: &mut PreemptionTrial,
    nodes: Vec<NodeId>,
    may_take: impl Fn(&Task) -> bool,
) -> Option<()> {
    let (association, shape) = (request.job.association(), &request.demand.shape);
    let nodes: BTreeSet<NodeId> = nodes.into_iter().chain(trial.nodes_freed()).collect();
    let mut nodes: Vec<NodeId> = nodes.into_iter().collect();
    // Prefer the nodes that lack the least room, then the fullest, then those whose replicas cost least to preempt.
    nodes.sort_by_cached_key(|&node| {
        let room = trial.room(node);
        let missing = (shape.gpus.saturating_sub(room.gpus.count()), u64::from(shape.cores).saturating_sub(room.cores));
        let mut costs: Vec<u64> =
            state.surplus_on(node).map(|task| state.preemption_cost(&state.tasks()[&task])).collect();
        costs.sort();
        let cost: u64 = costs.iter().take(missing.0.max(1) as usize).sum();
        (missing, fullness(state, node, request.demand.tier), cost)
    });
    let mut taken = BTreeSet::new();
    let mut take = |trial: &mut PreemptionTrial, tasks: &mut dyn Iterator<Item = TaskId>| {
        tasks
            .filter(|&task| may_take(&state.tasks()[&task]) && taken.insert(task))
            .for_each(|task| trial.take(Victim::Surplus(task)));
    };
    // If limits are in the way, the association's own surplus goes first, since it frees both room and limits.
    let limits_bind = !trial.fits_limits();
    let lacks_hosts = trial.ledger.hosts_left() < limits::amount_needed(state, &request.demand, Limit::Nodes);
    if limits_bind {
        take(trial, &mut state.surplus_of(association));
    }
    for node in nodes {
        if trial.fits() {
            break;
        }
        take(trial, &mut state.surplus_on(node));
    }
    if !trial.fits() {
        // A minimum may have room and still exceed `max_nodes`.
        take(trial, &mut state.surplus_of(association));
    }
    if !trial.fits() {
        return None;
    }
    let mut order = reprieve_order(state, taken.into_iter(), lacks_hosts);
    order.sort_by_key(|task| {
        let task = &state.tasks()[task];
        (state.is_all_online(task), limits_bind && state.jobs()[&task.job].association() == association)
    });
    trial.reprieve(order.into_iter().map(Victim::Surplus));
    Some(())
}

/// The limits that the request exceeds only because `min_run_time` protects the association's own preemptible jobs.
pub fn excesses_from_protected_jobs(state: &State, request: &Request) -> Vec<Excess> {
    if state.policy().scheduling.min_run_time.is_zero() || !request.demand.is_non_preemptible() {
        return Vec::new();
    }
    let mut ledger = Ledger::of_request(state, request, UsageBasis::PromisedWithoutSurplus);
    possible_victims(state, request).for_each(|job| ledger.count(Victim::Training(job), Sign::Add));
    ledger.excesses(request)
}

/// The preemptible jobs that have had their `min_run_time`: demoted ones, then the most recently placed.
fn possible_victims(state: &State, request: &Request) -> impl Iterator<Item = JobId> {
    let spares_demoted = spares_demoted(&request.demand);
    let is_demoted = |job: &JobId| state.jobs()[job].is_demoted();
    let newest_first = state.index().preemptible.iter().rev().map(|&(_, job)| job).filter(move |job| !is_demoted(job));
    state
        .index()
        .idle
        .iter()
        .copied()
        .filter(move |job| !spares_demoted && is_demoted(job))
        .chain(newest_first)
        .filter(|job| protected_until(state, &state.jobs()[job], state.now()).is_none())
}
