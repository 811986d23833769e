//! What must be true after every step.

use std::collections::{BTreeMap, BTreeSet};

use neap_policy::Limit;
use neap_protocol::api::{Hold, JobView};
use neap_protocol::codec;
use neap_scheduler::{Event, Scheduler, ServingEvent, State, view};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::{Association, JobKind};
use neap_spec::states::{JobState, Tier};

use super::cluster_view::{ClusterView, JobTask, Scope, association, avoids_nodes, is_non_preemptible};
use super::models::{self, Turns};
use super::plans::{Plan, Reservation, Reservations};
use crate::world::World;

#[derive(Default)]
pub struct Checker {
    /// A second scheduler, which knows only the journal.
    follower: Scheduler,
    /// The most that each association may run. A lowered limit applies only once running work has come down to it.
    allowances: BTreeMap<(Association, Limit), u64>,
    may_go_below_minimum: BTreeMap<JobId, bool>,
    /// The replicas that have been a replacement, or have had one.
    paired: BTreeSet<TaskId>,
    doubted: BTreeSet<JobId>,
    sickened: BTreeSet<TaskId>,
    reservations: Reservations,
    turns: Turns,
    steps: u64,
    pub seen: super::Seen,
}

impl Checker {
    pub fn after_step(&mut self, world: &World, events: &[Event]) {
        for event in codec::decode::<Vec<Event>>(&codec::encode(&events)).unwrap() {
            self.follow(world, &event);
        }
        world.scheduler.check().expect("the totals differ from a recount");
        let cluster = ClusterView::of(world.scheduler.state());
        self.running_work_is_within_limits(world, &cluster);
        no_hardware_is_given_twice(world);
        nothing_waits_needlessly(&cluster, &self.reservations, &world.scheduler);
        no_model_is_too_large(&cluster, &self.sickened);
        self.count("replicas that span nodes", models::replicas_are_whole(world, &cluster));
        self.count("spread minimums beside surplus", models::no_swap_would_spread(&cluster, &self.reservations));
        self.count("models that wait for a turn", self.turns.no_model_waits_beside_free_room(world, &cluster));
        super::gates::check(world.scheduler.state(), &self.doubted, &mut self.seen);
        no_work_stays_on_a_failed_gpu(&cluster);
        let mut copies = vec![(world.scheduler.clone(), "settled"), (self.follower.clone(), "replayed")];
        self.steps += 1;
        if self.steps.is_multiple_of(10) {
            let snapshot = codec::decode(&codec::encode(&world.scheduler.state().snapshot())).unwrap();
            copies.push((Scheduler::from_snapshot(snapshot), "loaded"));
        }
        for (mut scheduler, what) in copies {
            scheduler.advance(world.now);
            // Loads are not stored, and they decide which replicas a rebalancing tries to take.
            scheduler.note_load(&BTreeMap::new(), world.loads.clone(), false);
            scheduler.round();
            assert_eq!(scheduler.take_changes().events, [], "a round on the {what} state changed something");
            assert!(scheduler.state() == world.scheduler.state(), "the {what} state differs");
        }
    }

    fn follow(&mut self, world: &World, event: &Event) {
        let may_cost_a_ready_minimum = self.may_cost_a_ready_minimum(event);
        let takes_replicas = matches!(
            event,
            Event::Placed { .. } | Event::Shrunk { .. } | Event::Serving(ServingEvent::Replaced { .. })
        );
        let before = takes_replicas.then(|| ClusterView::of(self.follower.state()));
        self.follower.replay(world.now, std::slice::from_ref(event));
        before
            .iter()
            .filter(|_| !may_cost_a_ready_minimum)
            .for_each(|before| ready_minimums_stay(before, self.follower.state()));
        if let Event::PolicySet { policy } = event {
            for (owner, limit) in
                policy.associations().flat_map(|owner| Limit::HOLDING.map(|limit| (owner.clone(), limit)))
            {
                let allowed = policy.limit(&owner, limit).unwrap_or(u64::MAX);
                self.allowances.entry((owner, limit)).and_modify(|most| *most = allowed.max(*most)).or_insert(allowed);
            }
        }
        if let (Some(before), Event::Placed { job, tier, allocations, victims, .. }) = (before, event) {
            let plan = Plan {
                before,
                after: ClusterView::of(self.follower.state()),
                job: *job,
                tier: *tier,
                allocations,
                victims,
            };
            plan.stays_within_limits();
            plan.takes_only_what_it_may();
            plan.has_no_needless_victim();
            plan.keeps_to_open_nodes(world.now);
            plan.spares_young_work(world.now);
            self.count("plans that spread a minimum", models::spreads_over_free_nodes(&plan, &self.reservations));
            self.count(
                "plans that wake on reserved nodes",
                self.turns.only_waking_ignores_a_freeze(&plan, &self.reservations),
            );
            let ends_a_turn = self.turns.takes_no_turn_early(&plan, world.now);
            self.count("plans that end a turn", ends_a_turn);
            let runs_once = plan.before.jobs[job].request.run_once;
            assert!(!runs_once || !world.starts.contains(job), "job {job} runs again, though it may run only once");
            self.count("plans for jobs that run once", runs_once);
            self.count("plans on reserved nodes", plan.delays_no_reservation(&self.reservations, world.now));
            self.count("plans for whole nodes", plan.before.jobs[job].request.exclusive);
            self.count("plans that end a reservation", self.reservations.contains_key(job));
            self.count("plans that move surplus", *tier == Tier::Surplus && !victims.is_empty());
            self.count("plans that preempt", *tier != Tier::Surplus && !victims.is_empty());
        }
        self.turns.follow(self.follower.state(), event);
        if let Event::PausedForDoubt { job } = event {
            self.doubted.insert(*job);
        }
        if let Event::Serving(ServingEvent::Sickened { task, .. }) = event {
            self.sickened.insert(*task);
        }
        if let Event::Reserved { job, tasks_by_node, start, term } = event {
            self.reservations
                .insert(*job, Reservation { tasks_by_node: tasks_by_node.clone(), start: *start, yields: term.yields });
        }
        self.reservations.retain(|&job, _| self.follower.state().has_reservation(job));
        self.count("holds behind a starving job", matches!(event, Event::HeldBehind { .. }));
        self.count("updates of training", matches!(event, Event::Edited { .. }));
        self.count("requeues", matches!(event, Event::Requeued { .. }));
        self.count("replacements", matches!(event, Event::Serving(ServingEvent::Replaced { .. })));
    }

    fn count(&mut self, what: &'static str, has_happened: bool) {
        super::count(&mut self.seen, what, has_happened);
    }

    /// Whether an event may stop a ready minimum replica: in an update that was allowed to, or to end a replacement.
    fn may_cost_a_ready_minimum(&mut self, event: &Event) -> bool {
        match event {
            Event::Serving(ServingEvent::Updated { job, candidate: Some(_), below_minimum, .. }) => {
                self.may_go_below_minimum.insert(*job, *below_minimum);
            }
            Event::Serving(ServingEvent::Replaced { old, allocation, .. }) => {
                self.paired.extend([*old, allocation.task]);
                return self.may_go_below_minimum.get(&view::find_task(self.follower.state(), *old).unwrap().0)
                    == Some(&true);
            }
            Event::Crashed { task, successor, .. } if self.paired.contains(task) => _ = self.paired.insert(*successor),
            Event::Shrunk { task } => return self.paired.contains(task),
            _ => {}
        }
        false
    }

    /// Counts the processes on the nodes, and not the scheduler's record of them.
    fn running_work_is_within_limits(&mut self, world: &World, cluster: &ClusterView) {
        let is_alive = |(_, task): &JobTask| world.nodes[&task.node].processes.contains_key(&task.id);
        let (alive, all): (Vec<JobTask>, Vec<JobTask>) =
            (cluster.tasks.iter().filter(is_alive).collect(), cluster.tasks.iter().collect());
        let processes: usize = world.nodes.values().map(|node| node.processes.len()).sum();
        assert_eq!(alive.len(), processes, "a process runs that the scheduler takes for gone");
        for ((owner, limit), allowance) in &mut self.allowances {
            let used = cluster.usage(&alive, owner, Scope::Whole, *limit);
            assert!(used <= *allowance, "a limit is exceeded: {owner:?} runs {used} against {limit:?} of {allowance}");
            let allowed = cluster.policy.limit(owner, *limit).unwrap_or(u64::MAX);
            if cluster.placed_usage(&all, owner, Scope::Whole, *limit) <= allowed {
                *allowance = allowed;
            }
        }
    }
}

fn ready_minimums_stay(before: &ClusterView, after: &State) {
    let jobs = before.jobs.values().filter(|job| !before.has_model_quota(job.id));
    for (job, serving) in jobs.filter_map(|job| Some((job, job.serving.as_ref()?))) {
        let kept = serving.ready_replicas.min(job.request.min_replicas.unwrap());
        assert!(
            view::job_view(after, job.id).serving.unwrap().ready_replicas >= kept,
            "job {} lost a ready minimum",
            job.id
        );
    }
}

/// Only a replica that is outdated, sick, on drained hardware or moving to spread a minimum may have another beside it.
fn no_model_is_too_large(cluster: &ClusterView, sickened: &BTreeSet<TaskId>) {
    for (job, serving) in cluster.jobs.values().filter_map(|job| Some((job, job.serving.as_ref()?))) {
        let replicas = cluster.replicas(job.id);
        let is_on_drained = |(_, task): &JobTask| {
            let node = cluster.nodes.iter().find(|node| node.name == task.node);
            node.is_none_or(|node| {
                node.drained || node.gpus.iter().any(|gpu| gpu.drained && task.gpus.contains(&gpu.index))
            })
        };
        let is_sick = |(_, task): &JobTask| match task.replica.as_ref().and_then(|each| each.last_error.as_deref()) {
            // This error is shown in place of the replica's own.
            Some("its node is out of service") => sickened.contains(&task.id),
            error => error == Some("it errs"),
        };
        let leaving =
            replicas.iter().filter(|tasks| tasks.iter().any(|task| is_on_drained(task) || is_sick(task))).count()
                as u32
                + u32::from(serving.spread)
                + serving.rollout.as_ref().map_or(0, |each| each.outdated);
        assert!(replicas.len() as u32 <= serving.wanted_replicas + leaving, "job {} has too many replicas", job.id);
    }
}

fn no_work_stays_on_a_failed_gpu(cluster: &ClusterView) {
    for (job, task) in cluster.promised() {
        let mut gpus = cluster.nodes.iter().filter(|node| node.name == task.node).flat_map(|node| &node.gpus);
        assert!(
            !gpus.any(|gpu| gpu.reason.is_some() && task.gpus.contains(&gpu.index)),
            "job {job} is on a failed GPU"
        );
    }
}

fn no_hardware_is_given_twice(world: &World) {
    for (name, node) in &world.nodes {
        let tasks = || node.processes.values().map(|process| &process.assignment);
        let is_exclusive = |job| world.scheduler.state().spec(job).shape.exclusive;
        assert!(tasks().count() < 2 || !tasks().any(|task| is_exclusive(task.job)), "a whole node is shared: {name}");
        let mut gpus = BTreeSet::new();
        assert!(tasks().flat_map(|task| &task.gpus).all(|gpu| gpus.insert(gpu)), "a GPU is given twice on {name}");
        assert!(tasks().map(|task| task.cores).sum::<u32>() <= node.hardware.cores, "cores are given twice on {name}");
        assert!(
            tasks().map(|task| task.memory).sum::<u64>() <= node.hardware.memory,
            "memory is given twice on {name}"
        );
    }
}

/// Checks that queued training has no room even by preemption, and that a job held behind another has one before it.
fn nothing_waits_needlessly(cluster: &ClusterView, reservations: &Reservations, scheduler: &Scheduler) {
    let settings = &cluster.policy.scheduling;
    let protects_young_work = !settings.min_run_time.is_zero();
    for job in cluster.jobs.values().filter(|job| job.kind == JobKind::Training && job.state == JobState::Queued) {
        let request = &job.request;
        let is_own_preemptible = |(other, task): &JobTask| {
            task.tier == Tier::Preemptible && association(&cluster.jobs[other]) == association(job)
        };
        // The scripts have the exact rules for these.
        if settings.cores_kept_per_gpu > 0 && request.cores > settings.cores_kept_per_gpu * request.gpus
            || protects_young_work && cluster.promised().iter().any(is_own_preemptible)
        {
            continue;
        }
        let stays = |task: &JobTask| {
            is_non_preemptible(task) || (request.preemptible || protects_young_work) && task.1.tier == Tier::Preemptible
        };
        let staying: Vec<JobTask> = cluster.promised().into_iter().filter(stays).collect();
        let binds = |holder: &JobId| match cluster.jobs[holder].request.preemptible {
            _ if *holder == job.id => false,
            true => request.preemptible,
            false => !request.preemptible || protects_young_work,
        };
        let reserved =
            || reservations.iter().filter(|(holder, _)| binds(holder)).flat_map(|(_, each)| &each.tasks_by_node);
        let open = cluster
            .nodes
            .iter()
            .filter(|node| node.drain_at.is_none() && reserved().all(|(name, _)| *name != node.name));
        let barred = cluster.barred_models(job, (request.gpus * request.nodes.unwrap()).into());
        let nodes: Vec<_> = open.filter(|node| cluster.room(node, &staying, job, &barred) > 0).collect();
        // Whole nodes may be too large for the job's limits.
        let has_limits = !cluster.limits(job).is_empty() || !cluster.quotas(job).is_empty();
        let has_named_nodes = request.on_nodes.iter().all(|name| nodes.iter().any(|node| node.name == *name));
        let nodes = if has_named_nodes && !(request.exclusive && has_limits) { nodes.len() } else { 0 };
        // The scripts have the exact rules for these too.
        assert!(
            Some(nodes as u32) < request.nodes || avoids_nodes(scheduler, job.id),
            "job {} is queued, though it fits",
            job.id
        );
    }
    let is_behind = |job: &&JobView| job.holds == [Hold::BehindHeldJob];
    for job in cluster.jobs.values().filter(is_behind) {
        let shares_a_limit = |other: &&JobView| {
            let banks: Vec<&str> = cluster.quotas(other).into_iter().map(|(bank, ..)| bank).collect();
            association(other) == association(job)
                || cluster.policy.lineage(&job.bank).any(|bank| banks.contains(&bank))
        };
        let is_before = |other: &JobView| {
            other.state == JobState::Held && !is_behind(&other) || reservations.contains_key(&other.id)
        };
        assert!(cluster.jobs.values().filter(shares_a_limit).any(is_before), "job {} is held behind nobody", job.id);
    }
}
