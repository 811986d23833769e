//! Plans one more surplus replica: in spare room, or by preempting a replica of a job with a larger share.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use super::request::Request;
use super::share::{Share, order_by_cost};
use super::trial::{Baseline, PreemptionTrial};
use super::{NODES_COMPARED, Plan};
use crate::state::{Job, NodeId, ReclaimLevel, Resources, State, Task, UsageBasis, Victim};

pub fn on_spare_room(state: &State, request: &Request, node: NodeId) -> Option<Plan> {
    let trial = trial_on(state, request, node);
    trial.fits().then(|| trial.into_plan())
}

fn trial_on<'a>(state: &'a State, request: &'a Request, node: NodeId) -> PreemptionTrial<'a> {
    let mut trial = PreemptionTrial::new(state, request, Baseline::SpareOn(node), UsageBasis::Promised);
    trial.consider([node]);
    trial
}

/// Plans to take room from jobs with larger shares. On failure, gives the time when more room becomes spare, if any.
pub fn by_rebalancing(
    state: &State,
    request: &Request,
    receiver: Share,
    is_open: &dyn Fn(NodeId) -> bool,
) -> Result<Plan, Option<Time>> {
    let mut donors = donors(state, receiver);
    if donors.is_empty() {
        return Err(None);
    }
    donors.sort_by_key(|job| std::cmp::Reverse((Share::of(state, job), job.queue_position())));
    let offered = donors.iter().flat_map(|job| job.surplus.iter().rev());
    let donor_nodes = offered.flat_map(|task| state.nodes_of_replica(&state.tasks()[task]));
    // A donor in the same association frees limits wherever its replica is, so idle nodes are worth trying too.
    let association = request.job.association();
    let has_own_donor = donors.iter().any(|job| job.association() == association);
    let idle_count = if has_own_donor { NODES_COMPARED } else { 0 };
    let idle_nodes = state.nodes().fitting(&request.demand.shape, ReclaimLevel::Idle).take(idle_count);
    let mut tried = BTreeSet::new();
    let mut retry_at = Vec::new();
    for node in donor_nodes.chain(idle_nodes).filter(|&node| tried.insert(node) && is_open(node)) {
        if !state.nodes()[node].fits(&request.demand.shape, ReclaimLevel::WithoutSurplus) {
            continue;
        }
        match whatever_the_load(state, |cost| move_to(state, request, receiver, node, cost)) {
            Some(plan) => return Ok(plan),
            None => retry_at.extend(state.nodes()[node].next_spare(state.now(), state.policy().scheduling.grow_delay)),
        }
    }
    Err(retry_at.into_iter().min())
}

/// Plans a replica that spans nodes: in spare room, and failing that with room from jobs that have larger shares.
pub fn across_nodes(state: &State, request: &Request, receiver: Option<Share>) -> Option<Plan> {
    let spare = || {
        let mut trial = PreemptionTrial::new(state, request, Baseline::Spare, UsageBasis::Promised);
        trial.consider(state.nodes().fitting(&request.demand.shape, ReclaimLevel::Idle));
        trial
    };
    let trial = spare();
    if trial.fits() {
        return Some(trial.into_plan());
    }
    let receiver = receiver?;
    whatever_the_load(state, |cost| {
        let donors = donors(state, receiver);
        let mut pool = order_by_cost(state, donors.iter().flat_map(|job| job.surplus.iter().copied()), cost);
        let (trial, association) = (spare(), request.job.association());
        let limits_bind = !trial.fits_limits();
        let frees_limits = |task: &Task| limits_bind && state.jobs()[&task.job].association() == association;
        pool.sort_by_key(|task| !frees_limits(&state.tasks()[task]));
        // The replica has one task on a node, so more room on a node that has enough is of no use.
        let is_of_use = |trial: &PreemptionTrial, task: &Task| {
            let lacks_room = |node| {
                !trial.capacities.contains_key(&node)
                    && request.cap(node) > 0
                    && state.nodes()[node].fits(&request.demand.shape, ReclaimLevel::WithoutSurplus)
            };
            frees_limits(task) && !trial.fits_limits() || state.nodes_of_replica(task).any(lacks_room)
        };
        take_from_larger_shares(trial, receiver, pool, is_of_use)
    })
}

fn donors(state: &State, receiver: Share) -> Vec<&Job> {
    let jobs = state.index().with_surplus.iter().map(|job| &*state.jobs()[job]);
    jobs.filter(|job| may_give(state, job, 1, receiver)).collect()
}

/// The last replica of a model that was asked for goes only when its turn ends, or the two rules would undo each other.
fn may_give(state: &State, job: &Job, replicas: u64, receiver: Share) -> bool {
    let has_turn = job.takes_turns() && job.model.turn.is_asked_for;
    Share::of(state, job).can_give(replicas, receiver) && (!has_turn || replicas < job.surplus_size())
}

/// A report of load causes no round. So the load may choose between plans, but must not decide whether there is one.
fn whatever_the_load(state: &State, plan: impl Fn(&dyn Fn(&Task) -> u64) -> Option<Plan>) -> Option<Plan> {
    let without_load = plan(&|task| state.is_ready(task).into())?;
    plan(&|task| state.preemption_cost(task)).or(Some(without_load))
}

fn move_to(
    state: &State,
    request: &Request,
    receiver: Share,
    node: NodeId,
    cost: &dyn Fn(&Task) -> u64,
) -> Option<Plan> {
    let association = request.job.association();
    let trial = trial_on(state, request, node);
    let limits_bind = !trial.fits_limits() || trial.ledger.host_excess(request.job.id, node).is_some();
    let mut pool = order_by_cost(state, state.surplus_on(node), cost);
    // A donor gives only so many replicas, so those on GPUs that the receiver cannot use come last.
    let suits = |task: &Task| {
        let whole = Resources::new(task.resources.slots(), task.resources.cores, task.resources.memory);
        state.nodes()[node].usable_by(&request.demand.shape, whole) == whole
    };
    pool.sort_by_key(|task| !state.parts(&state.tasks()[task]).any(|part| part.node == node && suits(part)));
    if limits_bind {
        pool.sort_by_key(|task| state.jobs()[&state.tasks()[task].job].association() != association);
        let elsewhere = order_by_cost(state, state.surplus_of(association).filter(|task| !pool.contains(task)), cost);
        pool.extend(elsewhere);
    }
    take_from_larger_shares(trial, receiver, pool, |_, _| true)
}

/// Takes replicas from `pool`, in order, until the trial fits. Each donor must end up nearer to the receiver's share.
fn take_from_larger_shares(
    mut trial: PreemptionTrial,
    receiver: Share,
    pool: Vec<TaskId>,
    is_of_use: impl Fn(&PreemptionTrial, &Task) -> bool,
) -> Option<Plan> {
    let state = trial.state;
    let mut given: BTreeMap<JobId, u64> = BTreeMap::new();
    let mut taken = Vec::new();
    for task in pool.iter().map(|task| &state.tasks()[task]).filter(|task| !state.is_replacement(task)) {
        let count = given.entry(task.job).or_default();
        if !trial.fits() && may_give(state, &state.jobs()[&task.job], *count + 1, receiver) && is_of_use(&trial, task) {
            *count += 1;
            trial.take(Victim::Surplus(task.id));
            taken.push(task);
        }
    }
    if !trial.fits() {
        return None;
    }
    trial.reprieve(taken.iter().rev().map(|task| Victim::Surplus(task.id)));
    let victims: BTreeSet<Victim> = trial.victims().collect();
    for task in taken.iter().filter(|task| !victims.contains(&Victim::Surplus(task.id))) {
        given.entry(task.job).and_modify(|count| *count -= 1);
    }
    let is_more_even = |(job, &count)| count == 0 || Share::of(state, &state.jobs()[job]).evens_out(count, receiver);
    given.iter().all(is_more_even).then(|| trial.into_plan())
}
