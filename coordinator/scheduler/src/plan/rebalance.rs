//! Plans one more surplus replica: in spare room, or by preempting a replica of a job with a larger share.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use super::request::Request;
use super::share::{Share, order_by_cost};
use super::trial::{Baseline, PreemptionTrial};
use super::{NODES_COMPARED, Plan};
use crate::state::{NodeId, ReclaimLevel, State, Task, UsageBasis, Victim};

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
    let mut donors: Vec<_> = (state.index().with_surplus.iter().map(|job| &state.jobs()[job]))
        .filter(|job| Share::of(state, job).can_give(1, receiver))
        .collect();
    if donors.is_empty() {
        return Err(None);
    }
    donors.sort_by_key(|job| std::cmp::Reverse((Share::of(state, job), job.queue_position())));
    let donor_nodes = donors.iter().flat_map(|job| job.surplus.iter().rev()).map(|task| state.tasks()[task].node);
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
        match move_to(state, request, receiver, node) {
            Some(plan) => return Ok(plan),
            None => retry_at.extend(state.nodes()[node].next_spare(state.now(), state.policy().scheduling.grow_delay)),
        }
    }
    Err(retry_at.into_iter().min())
}

/// A report of load causes no round. So the load may choose between plans, but must not decide whether there is one.
fn move_to(state: &State, request: &Request, receiver: Share, node: NodeId) -> Option<Plan> {
    let plan = |cost: &dyn Fn(&Task) -> u64| move_by_cost(state, request, receiver, node, cost);
    let without_load = plan(&|task| state.is_ready(task).into())?;
    plan(&|task| state.preemption_cost(task)).or(Some(without_load))
}

fn move_by_cost(
    state: &State,
    request: &Request,
    receiver: Share,
    node: NodeId,
    cost: &dyn Fn(&Task) -> u64,
) -> Option<Plan> {
    let job_of = |task: TaskId| &state.jobs()[&state.tasks()[&task].job];
    let is_own = |task: TaskId| job_of(task).association() == request.job.association();
    let mut trial = trial_on(state, request, node);
    let limits_bind = !trial.fits_limits() || trial.ledger.host_excess(request.job.id, node).is_some();
    let mut pool = order_by_cost(state, state.surplus_on(node), cost);
    // A donor gives only so many replicas, so those on GPUs that the receiver cannot use come last.
    let suits = |task: &Task| state.nodes()[node].usable_by(&request.demand.shape, task.resources) == task.resources;
    pool.sort_by_key(|task| !suits(&state.tasks()[task]));
    if limits_bind {
        pool.sort_by_key(|&task| !is_own(task));
        let elsewhere = state.surplus_of(request.job.association()).filter(|task| state.tasks()[task].node != node);
        pool.extend(order_by_cost(state, elsewhere, cost));
    }
    pool.retain(|task| !state.is_replacement(&state.tasks()[task]));
    let mut given: BTreeMap<JobId, u64> = BTreeMap::new();
    let mut taken = Vec::new();
    for task in pool {
        let (donor, count) = (Share::of(state, job_of(task)), given.entry(job_of(task).id).or_default());
        if !trial.fits() && donor.can_give(*count + 1, receiver) {
            *count += 1;
            trial.take(Victim::Surplus(task));
            taken.push(task);
        }
    }
    if !trial.fits() {
        return None;
    }
    trial.reprieve(taken.iter().rev().map(|&task| Victim::Surplus(task)));
    let victims: BTreeSet<Victim> = trial.victims().collect();
    for &task in taken.iter().filter(|&&task| !victims.contains(&Victim::Surplus(task))) {
        given.entry(job_of(task).id).and_modify(|count| *count -= 1);
    }
    let is_more_even = |(job, &count)| count == 0 || Share::of(state, &state.jobs()[job]).evens_out(count, receiver);
    given.iter().all(is_more_even).then(|| trial.into_plan())
}
