//! What must be true of replicas that span nodes, of spread minimums, and of models that take turns.
//!
//! Each check returns whether it had anything to check.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_policy::{Limit, SurplusWhileWaiting};
use neap_protocol::api::{JobView, NodeView, ReplicaState, TaskState};
use neap_protocol::wire::Role;
use neap_scheduler::{Event, ServingEvent, State, view};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::states::{JobState, Tier};
use neap_spec::units::Time;

use super::cluster_view::{ClusterView, JobTask, Scope, avoids_nodes};
use super::plans::{Plan, Reservations};
use crate::world::World;

fn span(job: &JobView) -> usize {
    job.request.nodes.unwrap_or(1) as usize
}

fn is_reserved(reservations: &Reservations, node: &NodeName) -> bool {
    reservations.values().flat_map(|each| &each.tasks_by_node).any(|(name, _)| name == node)
}

fn is_ready((_, task): &JobTask) -> bool {
    task.replica.as_ref().is_some_and(|replica| replica.state == Some(ReplicaState::Ready))
}

fn is_unlimited(cluster: &ClusterView, job: &JobView) -> bool {
    cluster.limits(job).is_empty() && !cluster.has_model_quota(job.id)
}

/// Each replica has a task on each of its nodes, all told of one master, and only the first gets requests.
pub fn replicas_are_whole(world: &World, cluster: &ClusterView) -> bool {
    let mut has_checked = false;
    for job in cluster.jobs.values().filter(|job| job.serving.is_some() && span(job) > 1) {
        let routed = view::route(world.scheduler.state(), job.id, |_| true).unwrap().ready;
        for tasks in cluster.replicas(job.id) {
            let nodes: BTreeSet<_> = tasks.iter().map(|(_, task)| &task.node).collect();
            assert_eq!((tasks.len(), nodes.len()), (span(job), span(job)), "a replica of job {} is not whole", job.id);
            let mut masters = BTreeSet::new();
            for (rank, (_, task)) in (0..).zip(&tasks) {
                assert!(rank == 0 || routed.iter().all(|each| each.task != task.id), "a later rank gets requests");
                let Some(process) = world.nodes[&task.node].processes.get(&task.id) else { continue };
                let Role::Replica { part: Some(part), .. } = &process.assignment.role else { panic!("it has no rank") };
                assert_eq!((part.rank, &part.master_address), (rank, &tasks[0].1.address));
                masters.insert(part.master_port);
                has_checked = true;
            }
            assert!(masters.len() <= 1, "the ranks of a replica of job {} have different masters", job.id);
        }
    }
    has_checked
}

/// No node has two ready replicas of a spread minimum while a ready surplus one is on a node that has none.
pub fn no_swap_would_spread(cluster: &ClusterView, reservations: &Reservations) -> bool {
    let is_steady = |job: &&JobView| {
        job.serving.as_ref().is_some_and(|serving| serving.spread && serving.rollout.is_none())
            && span(job) == 1
            && !cluster.has_model_quota(job.id)
    };
    let is_lasting = |node: &NodeView| {
        !node.drained
            && node.gpus.iter().all(|gpu| !gpu.drained)
            && node.drain_at.is_none()
            && !is_reserved(reservations, &node.name)
    };
    let mut has_checked = false;
    for job in cluster.jobs.values().filter(is_steady) {
        let tasks = cluster.replicas(job.id).concat();
        let on = |node: &NodeView, tier| {
            tasks.iter().filter(|(_, task)| task.node == node.name && task.tier == tier).copied().collect::<Vec<_>>()
        };
        let is_crowded = |node| on(node, Tier::Minimum).into_iter().filter(is_ready).count() > 1;
        let could_help = |node| {
            is_lasting(node) && on(node, Tier::Minimum).is_empty() && on(node, Tier::Surplus).iter().any(is_ready)
        };
        let has_help = cluster.nodes.iter().any(could_help);
        let is_drained = |node: &NodeView| node.drained || node.gpus.iter().any(|gpu| gpu.drained);
        let is_moving = tasks.len() as u32 > job.serving.as_ref().unwrap().wanted_replicas
            || cluster.nodes.iter().any(is_drained)
            || !tasks.iter().all(is_ready);
        assert!(is_moving || !has_help || !cluster.nodes.iter().any(is_crowded), "job {} is not spread", job.id);
        has_checked |= has_help && !is_moving;
    }
    has_checked
}

/// A minimum that is to be spread shares no node if there are enough with free room.
pub fn spreads_over_free_nodes(plan: &Plan, reservations: &Reservations) -> bool {
    let (cluster, job) = (&plan.before, &plan.before.jobs[&plan.job]);
    let narrows_nodes =
        |&(scope, limit, _): &(Scope, Limit, u64)| limit == Limit::Nodes || matches!(scope, Scope::Model(_));
    let is_plain = !cluster.limits(job).iter().any(narrows_nodes)
        && !cluster.has_model_quota(job.id)
        && cluster.policy.scheduling.cores_kept_per_gpu == 0;
    if !plan.is_first() || !is_plain || !job.serving.as_ref().is_some_and(|serving| serving.spread) {
        return false;
    }
    let staying = cluster.promised();
    let is_open = |node: &&NodeView| node.drain_at.is_none() && !is_reserved(reservations, &node.name);
    let free = cluster.nodes.iter().filter(is_open).filter(|node| cluster.room(node, &staying, job, &[]) > 0);
    let could = free.count() >= plan.allocations.len();
    assert!(!could || plan.nodes().count() == plan.allocations.len(), "job {} is not spread", job.id);
    could && plan.allocations.len() > 1
}

/// What the journal has said of the demand for each model.
#[derive(Default)]
pub struct Turns {
    awaited: BTreeSet<JobId>,
    idle: BTreeSet<JobId>,
    /// When each model was last woken for waiting requests.
    woken: BTreeMap<JobId, Time>,
}

impl Turns {
    pub fn follow(&mut self, state: &State, event: &Event) {
        let set = |jobs: &mut BTreeSet<JobId>, job, is_member| {
            _ = if is_member { jobs.insert(job) } else { jobs.remove(&job) }
        };
        match event {
            Event::Serving(ServingEvent::Awaited { job, is_awaited }) => set(&mut self.awaited, *job, *is_awaited),
            Event::Serving(ServingEvent::Idled { job, is_idle }) => set(&mut self.idle, *job, *is_idle),
            Event::Serving(ServingEvent::Probed { task, health }) if health.ready => {
                self.awaited.remove(&view::find_task(state, *task).unwrap().0);
            }
            Event::Serving(ServingEvent::Replaced { allocation, .. }) => {
                self.woken.remove(&view::find_task(state, allocation.task).unwrap().0);
            }
            _ => {}
        }
    }

    fn wakes(&self, plan: &Plan) -> bool {
        plan.tier == Tier::Surplus && self.awaited.contains(&plan.job) && plan.before.replicas(plan.job).is_empty()
    }

    pub fn only_waking_ignores_a_freeze(&self, plan: &Plan, reservations: &Reservations) -> bool {
        let is_frozen = plan.tier == Tier::Surplus
            && plan.before.policy.scheduling.surplus_while_waiting == SurplusWhileWaiting::Freeze
            && plan.nodes().any(|node| is_reserved(reservations, &node.name));
        assert!(!is_frozen || self.wakes(plan), "job {} grows on a reserved node", plan.job);
        is_frozen
    }

    /// A model that was woken loses its last replica to another only if that one is awaited, and not in the first two
    /// seconds unless it is idle.
    pub fn takes_no_turn_early(&mut self, plan: &Plan, now: Time) -> bool {
        let holders = plan.victims.iter().flat_map(|&victim| plan.tasks_of(victim)).map(|(job, _)| job);
        let mut has_checked = false;
        for holder in holders.filter(|&&job| plan.tier == Tier::Surplus && plan.after.replicas(job).is_empty()) {
            let Some(&woken) = self.woken.get(holder) else { continue };
            assert!(self.wakes(plan), "job {holder} loses its turn to a model that nobody waits for");
            let has_served = now.since(woken) >= Duration::from_secs(2) || self.idle.contains(holder);
            assert!(has_served, "job {holder} loses its turn too soon");
            has_checked = true;
        }
        if plan.before.replicas(plan.job).is_empty() {
            self.idle.remove(&plan.job);
            self.woken.remove(&plan.job);
            self.woken.extend(self.wakes(plan).then_some((plan.job, now)));
        }
        has_checked
    }

    /// Neither a freeze nor `grow_delay` keeps requests waiting.
    pub fn no_model_waits_beside_free_room(&self, world: &World, cluster: &ClusterView) -> bool {
        let is_waiting = |job: &&JobView| {
            (job.state, job.request.min_replicas) == (JobState::Running, Some(0))
                && job.serving.as_ref().is_some_and(|serving| serving.wanted_replicas > 0)
                && !world.scheduler.state().gateways().is_empty()
                && cluster.replicas(job.id).is_empty()
                && is_unlimited(cluster, job)
        };
        let staying: Vec<JobTask> =
            cluster.tasks.iter().filter(|(_, task)| task.state != TaskState::Stopping).collect();
        let mut has_checked = false;
        for job in self.awaited.iter().filter_map(|job| cluster.jobs.get(job)).filter(is_waiting) {
            let free = cluster.nodes.iter().filter(|node| cluster.room(node, &staying, job, &[]) > 0).count();
            assert!(
                free < span(job) || avoids_nodes(&world.scheduler, job.id),
                "job {} has requests waiting, though it fits",
                job.id
            );
            has_checked = true;
        }
        has_checked
    }
}
