//! Finds room for a request, and the victims that make it. All of this only reads the state.

mod evening;
mod ledger;
mod seats;
mod share;
mod swaps;
mod topology;
mod trial;

use std::collections::BTreeSet;

pub use evening::{by_evening_out, on_spare_room};
pub use ledger::Ledger;
use neap_common::api::Tier;
use neap_common::ids::TaskId;
use neap_common::job::Association;
use neap_common::policy::Limit;
pub use share::{Share, sparing_order};
pub use swaps::find_swaps;
use trial::{Ground, Trial};

use crate::event::Victim;
use crate::state::{Demand, GpuSet, Job, Level, NodeId, Resources, State, Task, Total};

/// How many more nodes than it needs a request compares. In a cluster up to this size, that is all of them.
const NODES_COMPARED: usize = 32;

pub struct Request<'a> {
    pub job: &'a Job,
    pub demand: Demand,
}

impl<'a> Request<'a> {
    pub fn job(job: &'a Job) -> Self {
        Self { job, demand: job.demand() }
    }

    pub fn replica(job: &'a Job, tier: Tier) -> Self {
        Self { job, demand: Demand::one_replica(job, tier) }
    }
}

pub struct Plan {
    pub seats: Vec<(NodeId, GpuSet)>,
    pub victims: Vec<Victim>,
}

/// Uses free room first, then surplus, then preemptible training, and spares each victim that it can do without.
pub fn find(state: &State, request: &Request) -> Option<Plan> {
    let reach = Level::within_reach_of(request.demand.tier);
    if !state.has_room(&request.demand, reach) {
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
pub fn for_replacement(state: &State, job: &Job, may_take: bool, is_open: &dyn Fn(NodeId) -> bool) -> Option<Plan> {
    let request = Request::replica(job, Tier::Surplus);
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
    let Request { job, demand } = request;
    // Under `max_nodes`, replicas may fit only on the very roomiest nodes.
    let must_see_all = !demand.is_training() && state.policy.limit(job.association(), Limit::Nodes).is_some();
    let most = if must_see_all { usize::MAX } else { demand.count as usize + NODES_COMPARED };
    state.nodes.fitting(&demand.shape, level).take(most).collect()
}

/// The preemptible jobs that must go even if all surplus does.
fn choose_training_victims(state: &State, request: &Request, nodes: &[NodeId]) -> Option<Vec<Victim>> {
    let mut trial = Trial::new(state, request, Ground::Level(Level::WithoutSurplus), Total::PromisedWithoutSurplus);
    trial.consider(nodes.iter().copied());
    // A job on a silent node may take any time to go, so it is the last resort.
    let by_silence = |is_silent| {
        let newest_first = state.index.preemptible.iter().rev().map(|&(_, job)| job);
        newest_first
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
    /// Whether the hardware would do, leaving limits aside.
    pub(crate) fn has_room(&self, demand: &Demand, level: Level) -> bool {
        let mut missing = u64::from(demand.count);
        let mut nodes = self.nodes.fitting(&demand.shape, level);
        while missing > 0 {
            let Some(node) = nodes.next() else { return false };
            missing = missing.saturating_sub(self.seats(demand, node, self.nodes[node].room(level)));
        }
        true
    }

    /// How many of the demand's tasks the room on a node takes.
    pub(crate) fn seats(&self, demand: &Demand, node: NodeId, room: Resources) -> u64 {
        self.nodes[node].capacity(&demand.shape, room).min(if demand.is_training() { 1 } else { demand.count.into() })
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
