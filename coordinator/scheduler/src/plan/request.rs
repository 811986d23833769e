//! What a job asks of the nodes now, and the fences that keep it off room which it would otherwise fit.

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::units::Time;

use crate::holds::{Charge, barring};
use crate::state::{Demand, Job, Level, NodeId, Phase, Resources, RunTime, State, Total};

#[derive(Clone)]
pub struct Request<'a> {
    pub job: &'a Job,
    /// Without the GPU models whose limits it would exceed.
    pub demand: Demand,
    pub run_time: RunTime,
    /// Where its user's jobs keep failing.
    pub avoided: Vec<NodeId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Fence {
    /// Preemptible training that has not had its `min_run_time`.
    YoungWork,
    KeptCores,
    Failures(NodeId),
    PlannedDrain(Time),
    Reservation(JobId),
}

impl<'a> Request<'a> {
    pub fn job(state: &State, job: &'a Job) -> Self {
        let mut demand = job.demand();
        demand.shape.barred_models.extend(state.models_left_to_seniors(job).into_iter().map(str::to_owned));
        Self::new(state, job, demand, state.run_time(job))
    }

    pub fn replica(state: &State, job: &'a Job, tier: Tier) -> Self {
        Self::new(state, job, Demand::one_replica(job, tier), RunTime::Endless)
    }

    fn new(state: &State, job: &'a Job, demand: Demand, run_time: RunTime) -> Self {
        let total = Total::holding(demand.tier);
        let request = Self { job, demand, run_time, avoided: Vec::new() }.within(state, total);
        Self { avoided: state.avoided_nodes(job, &request.demand), ..request }
    }

    /// A job uses a limited model only if the whole of it fits in what is left, so no plan can exceed the limit.
    pub fn within(self, state: &State, total: Total) -> Self {
        if state.limited_models(self.job.association()).next().is_none() {
            return self;
        }
        let charges = state.charges(self.job.association(), &self.demand, total);
        Self { demand: barring(&self.demand, charges.iter().filter(|charge| Charge::is_over(charge))), ..self }
    }

    pub fn reach(&self) -> Level {
        Level::within_reach_of(self.demand.tier)
    }
}

impl State {
    /// Whether the hardware would do, leaving limits and fences aside.
    pub(crate) fn has_room(&self, demand: &Demand, level: Level) -> bool {
        self.has_seats(demand, level, |_| u64::MAX)
    }

    /// Likewise, but within the fences.
    pub(crate) fn has_room_for(&self, request: &Request, level: Level) -> bool {
        self.has_seats(&request.demand, level, |node| self.open_seats(request, node))
    }

    pub(crate) fn has_seats(&self, demand: &Demand, level: Level, most: impl Fn(NodeId) -> u64) -> bool {
        let mut missing = u64::from(demand.count);
        let mut nodes = self.nodes.fitting(&demand.shape, level);
        while missing > 0 {
            let Some(node) = nodes.next() else { return false };
            missing = missing.saturating_sub(self.seats(demand, node, self.nodes[node].room(level)).min(most(node)));
        }
        true
    }

    /// How many of the demand's tasks the room on a node takes.
    pub(crate) fn seats(&self, demand: &Demand, node: NodeId, room: Resources) -> u64 {
        self.nodes[node].capacity(&demand.shape, room).min(if demand.is_training() { 1 } else { demand.count.into() })
    }

    /// The most tasks that the fences let the request have on a node, whatever victims it takes.
    pub(crate) fn open_seats(&self, request: &Request, node: NodeId) -> u64 {
        self.open_seats_in(request, node, || self.nodes[node].room(request.reach()))
    }

    pub(super) fn open_seats_in(&self, request: &Request, node: NodeId, reach: impl Fn() -> Resources) -> u64 {
        self.fences(request, node, reach).map(|(_, seats)| seats).min().unwrap_or(u64::MAX)
    }

    /// Each fence on the node, and the tasks that it leaves of the room within the request's `reach`.
    pub(crate) fn fences(
        &self,
        request: &Request,
        id: NodeId,
        reach: impl Fn() -> Resources,
    ) -> impl Iterator<Item = (Fence, u64)> {
        let (Request { job, demand, .. }, settings, node) = (request, &self.policy.scheduling, &self.nodes[id]);
        let protects_young_work = demand.is_firm() && !settings.min_run_time.is_zero();
        let kept = self
            .keeps_cores_from(demand)
            .then(|| (Fence::KeptCores, self.seats_keeping_cores(demand, reach().gpus.count().into(), reach().cores)));
        let takeable = move || if protects_young_work { reach() - self.young_work_on(id) } else { reach() };
        let young = protects_young_work.then(|| (Fence::YoungWork, node.capacity(&demand.shape, takeable())));
        // A lost minimum replica comes before every waiting job, and surplus leaves when it is asked to.
        let is_new = demand.is_training() || !job.is_placed();
        let drain = self.drain_in_the_way(job, id, self.now).filter(|_| is_new).map(|at| (Fence::PlannedDrain(at), 0));
        let others = self.reservations.iter().filter(move |&(&holder, _)| is_new && holder != job.id);
        let reserved = others.filter_map(move |(&holder, reservation)| {
            let (tasks, theirs) = (*reservation.seats.get(&id)?, &self.jobs[&holder].spec.shape);
            if self.may_backfill(request, holder) {
                return None;
            }
            // A fence counts GPUs and does not choose them. So where models are mixed, any that both could use is theirs.
            let (suiting, ours) = (node.suiting(theirs, takeable()), node.suiting(&demand.shape, takeable()));
            let contested = if suiting.gpus.common(ours.gpus).count() > 0 { suiting } else { takeable() };
            let gpus = suiting.gpus.slots().take(tasks as usize * theirs.gpus as usize);
            let (cores, memory) = (tasks * u64::from(theirs.cores), tasks * theirs.memory);
            let beside = contested - Resources { gpus: gpus.collect(), cores, memory };
            Some((Fence::Reservation(holder), node.capacity(&demand.shape, beside)))
        });
        let failures = request.avoided.contains(&id).then_some((Fence::Failures(id), 0));
        [young, kept, drain, failures].into_iter().flatten().chain(reserved)
    }

    /// Whether nothing of the job's own opens or closes a node to it, so that its demand alone decides its room.
    pub(crate) fn meets_every_fence(&self, request: &Request) -> bool {
        let binds = |&holder: &JobId| holder != request.job.id && !self.may_backfill(request, holder);
        self.planned_drains.is_empty()
            && request.avoided.is_empty()
            && request.demand.shape.barred_models.is_empty()
            && self.reservations.keys().all(binds)
    }

    /// When the node is to be drained, unless the job's time limit and grace are over by then.
    pub(crate) fn drain_in_the_way(&self, job: &Job, node: NodeId, start: Time) -> Option<Time> {
        let at = *self.planned_drains.get(&node)?;
        job.time_limit().is_none_or(|limit| self.on_the_wall(start) + limit + job.spec.grace > at).then_some(at)
    }

    pub(crate) fn keeps_cores_from(&self, demand: &Demand) -> bool {
        let kept = u64::from(self.policy.scheduling.cores_kept_per_gpu);
        kept > 0 && demand.tier != Tier::Surplus && u64::from(demand.shape.cores) > kept * u64::from(demand.shape.gpus)
    }

    /// How many tasks leave enough of these cores for those of these GPUs that stay free.
    pub(crate) fn seats_keeping_cores(&self, demand: &Demand, gpus: u64, cores: u64) -> u64 {
        let (kept, shape) = (u64::from(self.policy.scheduling.cores_kept_per_gpu), &demand.shape);
        match self.keeps_cores_from(demand) {
            true => cores.saturating_sub(kept * gpus) / (u64::from(shape.cores) - kept * u64::from(shape.gpus)),
            false => u64::MAX,
        }
    }

    /// When placed preemptible training can first be a victim, if that is after `time`.
    pub(crate) fn protected_until(&self, job: &Job, time: Time) -> Option<Time> {
        let protection = self.policy.scheduling.min_run_time;
        let is_protected = !protection.is_zero() && job.tier() == Tier::Preemptible && job.phase == Phase::Started;
        Some(job.began() + protection).filter(|&until| is_protected && until > time)
    }

    fn young_work_on(&self, node: NodeId) -> Resources {
        let young = self.tasks_on(node).filter(|task| self.protected_until(&self.jobs[&task.job], self.now).is_some());
        young.map(|task| task.resources).sum()
    }
}
