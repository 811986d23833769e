//! Placement filters: the rules that deny a job room that it would otherwise fit.

use neap_spec::ids::JobId;
use neap_spec::units::Time;

use super::backfill::may_backfill;
use super::request::Request;
use super::room::has_room_within;
use crate::limits;
use crate::state::{AdvanceReservation, Demand, GpuParts, Job, NodeId, Phase, ReclaimLevel, Resources, State, Task};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Filter {
    /// The room belongs to preemptible training that has not had its `min_run_time`.
    MinRunTime,
    /// The room belongs to demoted training, and the job needs no GPU.
    Demoted,
    /// The cores are kept for free GPUs by `cores_kept_per_gpu`.
    KeptCores,
    /// The user's jobs keep failing on the node.
    Failures(NodeId),
    PlannedDrain(Time),
    /// The index of one of [`State::advance_reservations`].
    AdvanceReservation(usize),
    Reservation(JobId),
}

/// Whether the nodes have room for the request after filters, ignoring limits.
pub fn has_room_for(state: &State, request: &Request, level: ReclaimLevel) -> bool {
    has_room_within(state, &request.demand, level, |node| tasks_allowed(state, request, node))
}

/// The most tasks that the filters allow the request on a node, whichever victims it takes.
pub fn tasks_allowed(state: &State, request: &Request, node: NodeId) -> u64 {
    tasks_allowed_in(state, request, node, || state.nodes()[node].room(request.reach()))
}

pub fn tasks_allowed_in(state: &State, request: &Request, node: NodeId, reach: impl Fn() -> Resources) -> u64 {
    filters(state, request, node, reach).map(|(_, capacity)| capacity).fold(request.cap(node), u64::min)
}

/// Each filter that applies on the node, with the most tasks that it allows. `reach` gives the room after preemption.
pub fn filters(
    state: &State,
    request: &Request,
    id: NodeId,
    reach: impl Fn() -> Resources,
) -> impl Iterator<Item = (Filter, u64)> {
    let (Request { job, demand, .. }, settings, node) = (request, &state.policy().scheduling, &state.nodes()[id]);
    let has_min_run_time = demand.is_non_preemptible() && !settings.min_run_time.is_zero();
    let kept = limits::keeps_cores_from(state, demand).then(|| {
        (Filter::KeptCores, limits::tasks_keeping_cores(state, demand, reach().gpus.count().into(), reach().cores))
    });
    let spares =
        spares_demoted(demand) && !state.index().idle.is_empty() && state.tasks_on(id).any(|task| task.is_demoted);
    let takeable = move || match has_min_run_time || spares {
        true => reach() - protected_resources(state, id, spares),
        false => reach(),
    };
    let protection = if spares { Some(Filter::Demoted) } else { has_min_run_time.then_some(Filter::MinRunTime) };
    let protected = protection.map(|filter| (filter, node.capacity(&demand.shape, takeable())));
    // Drains and reservations do not bind a placed job's replicas. A lost minimum comes before every waiting job, and
    // surplus can be preempted at any time.
    let is_new = demand.is_training() || !job.is_placed();
    let closure = closure_in_the_way(state, job, id, state.now()).filter(|_| is_new).map(|filter| (filter, 0));
    // A job that gathers the node for later does not keep out those for whom it is reserved now.
    let is_at_home = is_new && state.is_reserved_for(id, job);
    let binds = move |holder: &JobId| {
        is_new
            && *holder != job.id
            && !request.ignored_reservations.contains(holder)
            && (!is_at_home || state.is_reserved_for(id, &state.jobs()[holder]))
    };
    let others = state.reservations().iter().filter(move |(holder, _)| binds(holder));
    let reserved = others.filter_map(move |(&holder, reservation)| {
        let (tasks, theirs) = (*reservation.tasks_by_node.get(&id)?, &state.jobs()[&holder].spec.shape);
        if may_backfill(state, request, holder) {
            return None;
        }
        if theirs.exclusive {
            return Some((Filter::Reservation(holder), 0));
        }
        // A reservation counts GPUs without naming them. So on a node with mixed models, it gets any GPU that suits
        // both jobs.
        let (suiting, ours) = (node.usable_by(theirs, takeable()), node.usable_by(&demand.shape, takeable()));
        let contested =
            if suiting.gpus.overlaps(ours.gpus) { Resources { parts: ours.parts, ..suiting } } else { takeable() };
        let wanted = tasks as usize * theirs.gpus as usize;
        let (cores, memory) = (tasks * u64::from(theirs.cores), tasks * theirs.memory);
        let mut beside = contested - Resources::new(suiting.gpus.slots().take(wanted).collect(), cores, memory);
        // While it lacks free GPUs, new shares would keep the shared ones from ever coming free.
        if (suiting.gpus.count() as usize) < wanted {
            beside.parts = GpuParts::default();
        }
        Some((Filter::Reservation(holder), node.capacity(&demand.shape, beside)))
    });
    let failures = request.avoided.contains(&id).then_some((Filter::Failures(id), 0));
    [protected, kept, closure, failures].into_iter().flatten().chain(reserved)
}

/// Whether no filter depends on this particular job, so that all such jobs with the same demand have the same room.
pub fn has_only_common_filters(state: &State, request: &Request) -> bool {
    let binds = |&holder: &JobId| holder != request.job.id && !may_backfill(state, request, holder);
    !state.has_closures()
        && request.avoided.is_empty()
        && request.demand.shape.barred_models.is_empty()
        && request.demand.shape.largest_node.is_none()
        && state.reservations().keys().all(binds)
}

/// The node's planned drain or advance reservation for others, unless the job's time limit and grace would be over by
/// then. A reservation does not keep out preemptible training, which gives way when the node is wanted.
pub fn closure_in_the_way(state: &State, job: &Job, node: NodeId, start: Time) -> Option<Filter> {
    let start = state.to_wall_clock(start);
    let drain = state.planned_drains().get(&node).copied().filter(|&at| job.may_run_past(start, at));
    let keeps_out = |each: &AdvanceReservation| {
        job.tier().is_guaranteed()
            && each.nodes.contains(&state.nodes()[node].name)
            && each.overlaps(job, start)
            && !each.is_for(state, job.association())
    };
    drain
        .map(Filter::PlannedDrain)
        .or_else(|| state.advance_reservations().values().position(keeps_out).map(Filter::AdvanceReservation))
}

/// When a preemptible job's `min_run_time` ends, if that is after `time`.
pub fn protected_until(state: &State, job: &Job, time: Time) -> Option<Time> {
    let protection = state.policy().scheduling.min_run_time;
    let is_protected = !protection.is_zero() && job.is_preemptible() && job.phase == Phase::Started;
    Some(job.began() + protection).filter(|&until| is_protected && until > time)
}

/// Whether guaranteed work must leave demoted training alone, which gives way only for its GPUs.
pub fn spares_demoted(demand: &Demand) -> bool {
    demand.is_non_preemptible() && demand.gpus() == 0 && !demand.shape.exclusive
}

fn protected_resources(state: &State, node: NodeId, with_demoted: bool) -> Resources {
    let is_protected = |task: &&Task| {
        with_demoted && task.is_demoted && task.is_promised()
            || protected_until(state, &state.jobs()[&task.job], state.now()).is_some()
    };
    state.tasks_on(node).filter(is_protected).map(|task| task.resources).sum()
}
