//! What must be true after every step, and of every plan.

use std::collections::{BTreeMap, BTreeSet};

use neap_common::api::{Hold, JobKind, JobState, JobView, Tier};
use neap_common::codec;
use neap_common::ids::{JobId, TaskId};
use neap_common::job::Association;
use neap_common::policy::Limit;
use neap_scheduler::{Event, Scheduler, Seat, ServingEvent, State, Victim};

use super::picture::{Held, Picture, association, is_firm, is_promised};
use crate::world::World;

#[derive(Default)]
pub struct Judge {
    /// Knows only the journal.
    follower: Scheduler,
    /// A lowered limit binds running work only once that has come down to it.
    ceilings: BTreeMap<(Association, Limit), u64>,
    may_go_below_minimum: BTreeMap<JobId, bool>,
    paired: BTreeSet<TaskId>,
    steps: u64,
    pub preemptions: u64,
    pub moves: u64,
    pub replacements: u64,
}

impl Judge {
    pub fn after_step(&mut self, world: &World, events: &[Event]) {
        for event in codec::decode::<Vec<Event>>(&codec::encode(&events)).unwrap() {
            self.follow(world, &event);
        }
        world.scheduler.check().expect("the totals differ from a recount");
        let picture = Picture::of(world.scheduler.state());
        self.running_work_is_within_limits(world, &picture);
        no_hardware_is_given_twice(world);
        nothing_waits_needlessly(&picture);
        no_model_is_too_large(&picture);
        no_work_stays_on_a_failed_gpu(&picture);
        let mut copies = vec![(world.scheduler.clone(), "settled"), (self.follower.clone(), "replayed")];
        self.steps += 1;
        if self.steps.is_multiple_of(10) {
            let snapshot = codec::decode(&codec::encode(&world.scheduler.state().snapshot())).unwrap();
            copies.push((Scheduler::from_snapshot(snapshot), "loaded"));
        }
        for (mut scheduler, what) in copies {
            scheduler.advance(world.now);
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
        let before = takes_replicas.then(|| Picture::of(self.follower.state()));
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
                self.ceilings.entry((owner, limit)).and_modify(|most| *most = allowed.max(*most)).or_insert(allowed);
            }
        }
        if let (Some(before), Event::Placed { job, tier, seats, victims, .. }) = (before, event) {
            let plan =
                Plan { before, after: Picture::of(self.follower.state()), job: *job, tier: *tier, seats, victims };
            plan.stays_within_limits();
            plan.takes_only_what_it_may();
            plan.has_no_needless_victim();
            *if *tier == Tier::Surplus { &mut self.moves } else { &mut self.preemptions } +=
                u64::from(!victims.is_empty());
        }
    }

    /// Only an update that was told that it may, and one of two replicas that count as one.
    fn may_cost_a_ready_minimum(&mut self, event: &Event) -> bool {
        match event {
            Event::Serving(ServingEvent::Updated { job, candidate: Some(_), below_minimum, .. }) => {
                self.may_go_below_minimum.insert(*job, *below_minimum);
            }
            Event::Serving(ServingEvent::Replaced { old, seat, .. }) => {
                self.paired.extend([*old, seat.task]);
                self.replacements += 1;
                return self.may_go_below_minimum.get(&self.follower.state().find_task(*old).unwrap().0) == Some(&true);
            }
            Event::Crashed { task, successor, .. } if self.paired.contains(task) => _ = self.paired.insert(*successor),
            Event::Shrunk { task } => return self.paired.contains(task),
            _ => {}
        }
        false
    }

    /// Judged by the processes on the nodes, not by the scheduler's account of them.
    fn running_work_is_within_limits(&mut self, world: &World, picture: &Picture) {
        let is_alive = |(_, task): &Held| world.nodes[&task.node].processes.contains_key(&task.id);
        let (alive, all): (Vec<Held>, Vec<Held>) =
            (picture.tasks.iter().filter(is_alive).collect(), picture.tasks.iter().collect());
        let processes: usize = world.nodes.values().map(|node| node.processes.len()).sum();
        assert_eq!(alive.len(), processes, "a process runs that the scheduler takes for gone");
        for ((owner, limit), ceiling) in &mut self.ceilings {
            let used = picture.usage(&alive, owner, *limit);
            assert!(used <= *ceiling, "a limit is exceeded: {owner:?} runs {used} against {limit:?} of {ceiling}");
            let allowed = picture.policy.limit(owner, *limit).unwrap_or(u64::MAX);
            if picture.placed_usage(&all, owner, *limit) <= allowed {
                *ceiling = allowed;
            }
        }
    }
}

fn ready_minimums_stay(before: &Picture, after: &State) {
    for (job, serving) in before.jobs.values().filter_map(|job| Some((job, job.serving.as_ref()?))) {
        let kept = serving.ready_replicas.min(job.request.min_replicas.unwrap());
        assert!(after.job_view(job.id).serving.unwrap().ready_replicas >= kept, "job {} lost a ready minimum", job.id);
    }
}

/// Only a replica that is outdated, or on drained hardware, may have another beside it.
fn no_model_is_too_large(picture: &Picture) {
    for (job, serving) in picture.jobs.values().filter_map(|job| Some((job, job.serving.as_ref()?))) {
        let replicas: Vec<Held> = picture.promised().into_iter().filter(|(id, _)| *id == job.id).collect();
        let is_on_drained = |(_, task): &&Held| {
            let node = picture.nodes.iter().find(|node| node.name == task.node);
            node.is_none_or(|node| {
                node.drained || node.gpus.iter().any(|gpu| gpu.drained && task.gpus.contains(&gpu.index))
            })
        };
        let leaving = replicas.iter().filter(is_on_drained).count() as u32
            + serving.rollout.as_ref().map_or(0, |each| each.outdated);
        assert!(replicas.len() as u32 <= serving.wanted_replicas + leaving, "job {} has too many replicas", job.id);
    }
}

fn no_work_stays_on_a_failed_gpu(picture: &Picture) {
    for (job, task) in picture.promised() {
        let mut gpus = picture.nodes.iter().filter(|node| node.name == task.node).flat_map(|node| &node.gpus);
        assert!(
            !gpus.any(|gpu| gpu.reason.is_some() && task.gpus.contains(&gpu.index)),
            "job {job} is on a failed GPU"
        );
    }
}

fn no_hardware_is_given_twice(world: &World) {
    for (name, node) in &world.nodes {
        let tasks = || node.processes.values().map(|process| &process.assignment);
        let mut gpus = BTreeSet::new();
        assert!(tasks().flat_map(|task| &task.gpus).all(|gpu| gpus.insert(gpu)), "a GPU is given twice on {name}");
        assert!(tasks().map(|task| task.cores).sum::<u32>() <= node.hardware.cores, "cores are given twice on {name}");
        assert!(
            tasks().map(|task| task.memory).sum::<u64>() <= node.hardware.memory,
            "memory is given twice on {name}"
        );
    }
}

/// Training that is queued has no room, even by preemption; and a job that is only behind another has one before it.
fn nothing_waits_needlessly(picture: &Picture) {
    for job in picture.jobs.values().filter(|job| job.kind == JobKind::Training && job.state == JobState::Queued) {
        let stays = |task: &Held| is_firm(task) || job.request.preemptible && task.1.tier == Tier::Preemptible;
        let staying: Vec<Held> = picture.promised().into_iter().filter(stays).collect();
        let nodes = picture.nodes.iter().filter(|node| picture.room(node, &staying, job) > 0).count();
        assert!(Some(nodes as u32) < job.request.nodes, "job {} is queued, though it fits", job.id);
    }
    let is_behind = |job: &&JobView| job.holds == [Hold::BehindHeldJob];
    for job in picture.jobs.values().filter(is_behind) {
        let mut held = picture.jobs.values().filter(|other| other.state == JobState::Held && !is_behind(other));
        assert!(held.any(|other| association(other) == association(job)), "job {} is held behind nobody", job.id);
    }
}

struct Plan<'a> {
    before: Picture,
    after: Picture,
    job: JobId,
    tier: Tier,
    seats: &'a [Seat],
    victims: &'a [Victim],
}

impl Plan<'_> {
    fn is_first(&self) -> bool {
        matches!(self.before.jobs[&self.job].state, JobState::Held | JobState::Queued)
    }

    fn is_seat(&self, (_, task): &Held) -> bool {
        self.seats.iter().any(|seat| seat.task == task.id)
    }

    fn tasks_of(&self, victim: Victim) -> Vec<Held<'_>> {
        let is_its = |(job, task): &Held| victim == Victim::Training(*job) || victim == Victim::Surplus(task.id);
        self.before.promised().into_iter().filter(is_its).collect()
    }

    /// The first limit that the plan adds to, and that would then be exceeded with `kept` beside it.
    fn exceeded_limit(&self, kept: &[Held]) -> Option<Limit> {
        let owner = association(&self.after.jobs[&self.job]);
        let with: Vec<Held> = self.after.promised().into_iter().chain(kept.iter().copied()).collect();
        let without: Vec<Held> = with.iter().copied().filter(|task| !self.is_seat(task)).collect();
        Limit::HOLDING.into_iter().find(|&limit| {
            let used = self.after.placed_usage(&with, &owner, limit);
            let adds = match limit {
                Limit::RunningJobs => self.is_first(),
                _ => used > self.after.usage(&without, &owner, limit),
            };
            adds && self.after.policy.limit(&owner, limit).is_some_and(|allowed| used > allowed)
        })
    }

    fn stays_within_limits(&self) {
        assert_eq!(self.exceeded_limit(&[]), None, "a limit is exceeded by placing job {}", self.job);
        // A lost minimum replica comes back even under a quota that has been lowered since.
        if !self.is_first() {
            return;
        }
        for (bank, quota) in self.after.policy.quotas(&self.after.jobs[&self.job].bank) {
            let used = self.after.quota_usage(bank);
            assert!(
                used <= quota.max(self.before.quota_usage(bank)),
                "a limit is exceeded: {bank} uses {used} of {quota}"
            );
        }
    }

    fn takes_only_what_it_may(&self) {
        for (job, task) in self.victims.iter().flat_map(|&victim| self.tasks_of(victim)) {
            let count = |picture: &Picture| picture.promised().iter().filter(|(id, _)| id == job).count() as u32;
            let minimum = self.before.jobs[job].request.min_replicas.unwrap_or(0);
            assert!(count(&self.after) >= minimum.min(count(&self.before)), "a minimum is preempted: job {job}'s");
            let may_take = match task.tier {
                Tier::Guaranteed | Tier::Minimum => false,
                Tier::Preemptible => matches!(self.tier, Tier::Guaranteed | Tier::Minimum),
                Tier::Surplus => *job != self.job,
            };
            assert!(may_take, "{} work is preempted by {} work", task.tier, self.tier);
        }
    }

    fn has_no_needless_victim(&self) {
        // Surplus may not use all free room, only what has been spare for long enough.
        if self.tier == Tier::Surplus && !self.after.policy.scheduling.grow_delay.is_zero() {
            return;
        }
        for &victim in self.victims {
            let kept = self.tasks_of(victim);
            let staying = self.after.tasks.iter().filter(|task| !self.is_seat(task)).filter(|task| {
                let is_stopping_already = self.before.tasks.contains(task) && self.tier == Tier::Surplus;
                is_promised(task) || is_stopping_already
            });
            let others: Vec<Held> = staying.chain(kept.iter().copied()).collect();
            let fits_beside_it = self.after.nodes.iter().all(|node| {
                let seats = self.seats.iter().filter(|seat| seat.node == node.name).count() as u64;
                seats == 0 || self.after.room(node, &others, &self.after.jobs[&self.job]) >= seats
            });
            assert!(!fits_beside_it || self.exceeded_limit(&kept).is_some(), "a victim is needless: {victim:?}");
        }
    }
}
