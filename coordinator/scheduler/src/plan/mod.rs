//! Finds room for a request, and the victims that make it. All of this only reads the state.

mod backfill;
mod evening;
mod gathering;
mod keeping;
mod ledger;
mod prospects;
mod request;
mod seats;
mod share;
mod swaps;
mod topology;
mod trial;

use std::collections::BTreeSet;

pub use evening::{by_evening_out, on_spare_room};
pub use gathering::{gather, in_the_way, may_gather};
pub use keeping::{is_outdated, keep, reserve};
pub use ledger::Ledger;
use neap_policy::Limit;
use neap_protocol::api::Excess;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::states::Tier;
pub use prospects::Prospects;
pub use request::{Fence, Request};
pub use share::{Share, sparing_order};
pub use swaps::{find_swaps, may_swap};
use trial::{Ground, Trial};

use crate::event::Victim;
use crate::state::{GpuSet, Job, Level, NodeId, Sign, State, Task, Total};

/// How many more nodes than it needs a request compares. In a cluster up to this size, that is all of them.
const NODES_COMPARED: usize = 32;

pub struct Plan {
    pub seats: Vec<(NodeId, GpuSet)>,
    pub victims: Vec<Victim>,
}

/// Uses free room first, then surplus, then preemptible training, and spares each victim that it can do without.
pub fn find(state: &State, request: &Request) -> Option<Plan> {
    let doubted = state.doubted_nodes(request.job);
    let elsewhere = (!doubted.is_empty())
        .then(|| Request { avoided: [&request.avoided[..], &doubted].concat(), ..request.clone() });
    elsewhere.and_then(|elsewhere| find_on_any_model(state, &elsewhere)).or_else(|| find_on_any_model(state, request))
}

fn find_on_any_model(state: &State, request: &Request) -> Option<Plan> {
    // A GPU model whose limit the association's own borrowers have used up is the last resort.
    let without_own_victims = request.clone().within(state, Total::Promised);
    let is_narrower = without_own_victims.demand != request.demand;
    is_narrower.then(|| find_as_is(state, &without_own_victims)).flatten().or_else(|| find_as_is(state, request))
}

fn find_as_is(state: &State, request: &Request) -> Option<Plan> {
    let reach = request.reach();
    if !state.has_room_for(request, reach) {
        return None;
    }
    let mut trial = Trial::new(state, request, Ground::Level(Level::Unpromised), Total::Promised);
    trial.consider(candidates(state, request, Level::Idle));
    trial.consider(candidates(state, request, Level::Unpromised));
    if !trial.fits() {
        let roomier = candidates(state, request, Level::WithoutSurplus);
        if reach == Level::WithoutBorrowers {
            choose_training_victims(state, request, &roomier)?.into_iter().for_each(|victim| trial.take(victim));
        }
        take_surplus(state, request, &mut trial, roomier, |_| true)?;
    }
    Some(trial.into_plan())
}

/// Room for one replica more than the job may keep. With `may_take`, other jobs' surplus gives way to it.
pub fn for_replacement(
    state: &State,
    job: &Job,
    may_take: bool,
    barred: &[String],
    is_open: &dyn Fn(NodeId) -> bool,
) -> Option<Plan> {
    let mut request = Request::replica(state, job, Tier::Surplus);
    request.demand.shape.barred_models.extend(barred.iter().cloned());
    let mut trial = Trial::new(state, &request, Ground::Level(Level::Unpromised), Total::Promised);
    for level in [Level::Idle, Level::Unpromised] {
        trial.consider(candidates(state, &request, level).into_iter().filter(|&node| is_open(node)));
    }
    if !trial.fits() && may_take {
        // Two replacements would otherwise take each other's room for ever.
        let is_fair_game = |task: &Task| task.job != job.id && !state.is_replacement(task);
        take_surplus(state, &request, &mut trial, candidates(state, &request, Level::WithoutSurplus), is_fair_game)?;
    }
    trial.fits().then(|| trial.into_plan())
}

fn candidates(state: &State, request: &Request, level: Level) -> Vec<NodeId> {
    let Request { job, demand, .. } = request;
    // Under `max_nodes`, replicas may fit only on the very roomiest nodes.
    let must_see_all = !demand.is_training() && state.has_node_limit(job);
    let most = if must_see_all { usize::MAX } else { demand.count as usize + NODES_COMPARED };
    state.nodes.fitting(&demand.shape, level).filter(|&node| state.open_seats(request, node) > 0).take(most).collect()
}

/// The preemptible jobs that must go even if all surplus does.
fn choose_training_victims(state: &State, request: &Request, nodes: &[NodeId]) -> Option<Vec<Victim>> {
    let mut trial = Trial::new(state, request, Ground::Level(Level::WithoutSurplus), Total::PromisedWithoutSurplus);
    trial.consider(nodes.iter().copied());
    // A job on a silent node may take any time to go, so it is the last resort.
    let by_silence = |is_silent| {
        state
            .possible_victims()
            .filter(move |job| state.tasks_of(&state.jobs[job]).any(|task| !state.nodes[task.node].online) == is_silent)
    };
    let mut in_order = by_silence(false).chain(by_silence(true));
    let mut taken = Vec::new();
    while !trial.fits() {
        let victim = Victim::Training(in_order.next()?);
        trial.take(victim);
        taken.push(victim);
    }
    trial.spare(taken.into_iter().rev());
    Some(trial.victims().collect())
}

fn take_surplus(
    state: &State,
    request: &Request,
    trial: &mut Trial,
    nodes: Vec<NodeId>,
    may_take: impl Fn(&Task) -> bool,
) -> Option<()> {
    let (association, shape) = (request.job.association(), &request.demand.shape);
    let nodes: BTreeSet<NodeId> = nodes.into_iter().chain(trial.nodes_freed()).collect();
    let mut nodes: Vec<NodeId> = nodes.into_iter().collect();
    // Where the least is missing; then where taking it leaves the other nodes easiest to free; then where it is
    // missed least.
    nodes.sort_by_cached_key(|&node| {
        let room = trial.room(node);
        let missing = (shape.gpus.saturating_sub(room.gpus.count()), u64::from(shape.cores).saturating_sub(room.cores));
        let mut worths: Vec<u64> = state.surplus_on(node).map(|task| state.worth(&state.tasks[&task])).collect();
        worths.sort();
        let worth: u64 = worths.iter().take(missing.0.max(1) as usize).sum();
        (missing, state.fullness(node, request.demand.tier), worth)
    });
    let mut taken = BTreeSet::new();
    let mut take = |trial: &mut Trial, tasks: &mut dyn Iterator<Item = TaskId>| {
        tasks
            .filter(|&task| may_take(&state.tasks[&task]) && taken.insert(task))
            .for_each(|task| trial.take(Victim::Surplus(task)));
    };
    // The association's own surplus frees room and limits at once, so where limits bind it goes before others'.
    let limits_bind = !trial.fits_limits();
    let lacks_hosts = trial.ledger.hosts_left() < state.needed(&request.demand, Limit::Nodes);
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
        // A minimum may be short only of nodes under `max_nodes`.
        take(trial, &mut state.surplus_of(association));
    }
    if !trial.fits() {
        return None;
    }
    let mut order = sparing_order(state, taken.into_iter(), lacks_hosts);
    order.sort_by_key(|task| {
        let task = &state.tasks[task];
        (state.nodes[task.node].online, limits_bind && state.jobs[&task.job].association() == association)
    });
    trial.spare(order.into_iter().map(Victim::Surplus));
    Some(())
}

impl State {
    /// The limits that the request stays over when all of its association's work that may give way has done so.
    pub(crate) fn excesses_of_young_work(&self, request: &Request) -> Vec<Excess> {
        if self.policy.scheduling.min_run_time.is_zero() || !request.demand.is_firm() {
            return Vec::new();
        }
        let mut ledger = Ledger::of_request(self, request, Total::PromisedWithoutSurplus);
        self.possible_victims().for_each(|job| ledger.count(Victim::Training(job), Sign::Add));
        ledger.excesses(request)
    }

    /// The most recently placed first.
    fn possible_victims(&self) -> impl Iterator<Item = JobId> {
        let newest_first = self.index.preemptible.iter().rev().map(|&(_, job)| job);
        newest_first.filter(|job| self.protected_until(&self.jobs[job], self.now).is_none())
    }

    /// Sorts first the node with the least room that work of this tier could ever take back.
    fn fullness(&self, node: NodeId, tier: Tier) -> (u32, u64) {
        let room = self.nodes[node].room(Level::within_reach_of(tier));
        (room.gpus.count(), room.cores)
    }

    pub(crate) fn surplus_of(&self, association: &Association) -> impl Iterator<Item = TaskId> {
        self.accounts[association].with_surplus.iter().flat_map(|job| self.jobs[job].surplus.iter().copied())
    }

    fn surplus_on(&self, node: NodeId) -> impl Iterator<Item = TaskId> {
        self.tasks_on(node).filter(|task| task.tier == Tier::Surplus && task.is_promised()).map(|task| task.id)
    }
}
