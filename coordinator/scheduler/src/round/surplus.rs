//! The fourth pass: inference grows into spare room, one replica at a time, smallest share first.

use std::collections::BTreeSet;

use neap_policy::SurplusWhileWaiting;
use neap_protocol::api::Excess;
use neap_spec::ids::JobId;
use neap_spec::job::Shape;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use super::placement::place;
use super::queue_heads::QueueHeads;
use crate::decider::Decider;
use crate::limits;
use crate::plan::{self, Ledger, Plan, Request, Share};
use crate::state::{Demand, Job, NodeId, QueuePosition, ReclaimLevel, State, UsageBasis};

/// Why an inference job gets no further replica now.
pub enum Obstacle {
    Limits(Vec<Excess>),
    /// There is room, but it has not been idle for `grow_delay`. Without a time, it is still being freed.
    GrowDelay(Option<Time>),
    /// There is room only on nodes that a waiting training job could use.
    Frozen,
    NoRoom,
}

pub fn share_surplus(decider: &mut Decider, heads: &QueueHeads) {
    if decider.state().index().below_maximum.is_empty() {
        return;
    }
    let waiting = waiting_shapes(decider.state(), heads);
    let sort_key = |state: &State, id: JobId| {
        let job = &state.jobs()[&id];
        job.is_below_maximum().then(|| (Share::of(state, job), job.queue_position()))
    };
    let mut growing: BTreeSet<_> =
        decider.state().index().below_maximum.iter().filter_map(|&id| sort_key(decider.state(), id)).collect();
    while let Some((_, next)) = growing.pop_first() {
        match next_replica(decider.state(), &decider.state().jobs()[&next.job], &waiting) {
            Ok(plan) => {
                let changes_other_shares = !plan.victims.is_empty();
                place(decider, next.job, Tier::Surplus, plan);
                if changes_other_shares {
                    // Other shares have changed. The round comes back here and sorts them again.
                    return;
                }
                growing.extend(sort_key(decider.state(), next.job));
            }
            Err(Obstacle::GrowDelay(Some(time))) => decider.wake_by(time),
            Err(_) => {}
        }
    }
}

/// The shapes of the queued training jobs that could be placed once other training ends.
pub fn waiting_shapes(state: &State, heads: &QueueHeads) -> Vec<Shape> {
    if state.policy().scheduling.surplus_while_waiting == SurplusWhileWaiting::Lend {
        return Vec::new();
    }
    // A victim counts as waiting from the moment it is stopped, or surplus would take the room that it leaves. Its
    // tasks still count as usage, so it will be held if the usage is over a limit already.
    let will_be_held = |job: &Job| {
        limits::excesses(state, job.association(), &job.demand()).iter().any(|over| over.in_use > over.allowed)
    };
    let victims = state.index().requeueing.iter().map(|job| &*state.jobs()[job]);
    let requeueing = victims.filter(|job| !will_be_held(job)).map(Job::demand);
    let is_open = |job: &Job, node| u64::from(plan::closure_in_the_way(state, job, node, state.tick()).is_none());
    let avoids_closures = |demand: &Demand, position: &QueuePosition| {
        !state.has_closures()
            || plan::has_room_within(state, demand, ReclaimLevel::WithoutTraining, |node| {
                is_open(&state.jobs()[&position.job], node)
            })
    };
    let queued = heads.by_demand();
    let queued =
        queued.filter(|(demand, positions)| positions.iter().any(|position| avoids_closures(demand, position)));
    let demands: BTreeSet<Demand> = queued.map(|(demand, _)| demand.clone()).chain(requeueing).collect();
    let is_waiting =
        |demand: &Demand| demand.is_training() && plan::has_room(state, demand, ReclaimLevel::WithoutTraining);
    demands.into_iter().filter(is_waiting).map(|demand| demand.shape).collect()
}

pub fn next_replica(state: &State, job: &Job, waiting: &[Shape]) -> Result<Plan, Obstacle> {
    let request = Request::replica(state, job, Tier::Surplus);
    if job.span() > 1 {
        return next_spanning_replica(state, &request, waiting);
    }
    let (shape, is_open) = (&request.demand.shape, |node: NodeId| !is_frozen(state, node, waiting));
    let ledger = Ledger::of_request(state, &request, UsageBasis::Promised);
    let mut excesses = ledger.excesses(&request);
    let (mut is_frozen, mut coming, mut spare_at) = (false, 0, Vec::new());
    let within_limits = excesses.is_empty();
    let nodes = state.nodes().fitting(shape, ReclaimLevel::Unpromised).filter(|node| !request.avoided.contains(node));
    for id in nodes.take_while(|_| within_limits) {
        if !is_open(id) {
            is_frozen = true;
        } else if let Some(excess) = ledger.host_excess(job.id, id) {
            excesses = vec![excess];
        } else if let Some(plan) = plan::on_spare_room(state, &request, id) {
            return Ok(plan);
        } else {
            let node = &state.nodes()[id];
            coming += node.capacity(shape, node.room(ReclaimLevel::Unpromised));
            spare_at.extend(node.next_spare(state.now(), state.policy().scheduling.grow_delay));
        }
    }
    // Preempt nothing for a replica that will fit in the room which is being freed.
    let count = u32::try_from(coming + 1).unwrap_or(u32::MAX);
    let beyond_coming = Request { demand: Demand { count, ..request.demand.clone() }, ..request.clone() };
    let has_use = job.surplus_size() + coming < job.surplus_wanted() && ledger.excesses(&beyond_coming).is_empty();
    if coming == 0 || has_use {
        match plan::by_rebalancing(state, &request, Share::of(state, job).more(coming), &is_open) {
            Ok(plan) => return Ok(plan),
            Err(retry_at) => spare_at.extend(retry_at),
        }
    }
    if !shape.barred_models.is_empty()
        && plan::has_room(state, &Demand::one_replica(job, Tier::Surplus), ReclaimLevel::Unpromised)
    {
        excesses.extend(limits::model_excesses(state, job.association(), &Demand::one_replica(job, Tier::Surplus)));
    }
    Err(obstacle(spare_at.into_iter().min(), coming > 0, excesses, || is_frozen))
}

/// Of the reasons for which a replica cannot start, the one that will pass soonest.
fn obstacle(spare_at: Option<Time>, is_coming: bool, excesses: Vec<Excess>, is_frozen: impl Fn() -> bool) -> Obstacle {
    match spare_at {
        time if time.is_some() || is_coming => Obstacle::GrowDelay(time),
        _ if !excesses.is_empty() => Obstacle::Limits(excesses),
        _ if is_frozen() => Obstacle::Frozen,
        _ => Obstacle::NoRoom,
    }
}

fn next_spanning_replica(state: &State, anywhere: &Request, waiting: &[Shape]) -> Result<Plan, Obstacle> {
    let (job, shape) = (anywhere.job, &anywhere.demand.shape);
    let request = anywhere.without_nodes(frozen_nodes(state, waiting).into_iter());
    let has_free_room = |request| plan::for_replacement(state, request, false).is_some();
    // Preempt nothing for a replica that will fit in the room which is being freed.
    let is_coming = has_free_room(&request);
    if let Some(plan) = plan::across_nodes(state, &request, (!is_coming).then(|| Share::of(state, job))) {
        return Ok(plan);
    }
    let ledger = Ledger::of_request(state, &request, UsageBasis::Promised);
    let mut excesses = ledger.excesses(&request);
    let has_room = |request: &Request| plan::has_room_for(state, request, ReclaimLevel::Unpromised);
    if excesses.is_empty() && !is_coming && has_room(&request) {
        excesses.extend(ledger.hosts_excess(job.span().into()));
    }
    if !shape.barred_models.is_empty() && !is_coming {
        excesses.extend(limits::model_excesses(state, job.association(), &Demand::one_replica(job, Tier::Surplus)));
    }
    let could_fit = plan::has_room_for(state, &request, ReclaimLevel::WithoutSurplus);
    let open =
        state.nodes().fitting(shape, ReclaimLevel::WithoutSurplus).filter(|&node| could_fit && request.cap(node) > 0);
    let delay = state.policy().scheduling.grow_delay;
    let spare_at = open.filter_map(|node| state.nodes()[node].next_spare(state.now(), delay)).min();
    Err(obstacle(spare_at, is_coming, excesses, || has_room(anywhere)))
}

pub fn frozen_nodes(state: &State, waiting: &[Shape]) -> Vec<NodeId> {
    if waiting.is_empty() && state.reservations().is_empty() {
        return Vec::new();
    }
    state.nodes().ids().filter(|&node| is_frozen(state, node, waiting)).collect()
}

/// Whether surplus must leave a node free for waiting training. `waiting` comes from [`waiting_shapes`].
fn is_frozen(state: &State, node: NodeId, waiting: &[Shape]) -> bool {
    let is_reserved = || state.reserved_for(node).is_some();
    waiting.iter().any(|shape| state.nodes()[node].fits(shape, ReclaimLevel::WithoutTraining))
        || state.policy().scheduling.surplus_while_waiting == SurplusWhileWaiting::Freeze && is_reserved()
}
