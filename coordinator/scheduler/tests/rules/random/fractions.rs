//! Random clusters with shares and MIG instances among the whole GPUs, checked by what the nodes run.

use std::collections::BTreeMap;

use fastrand::Rng;
use neap_policy::{GpuSharing, Limit, Policy};
use neap_protocol::api::GpuState;
use neap_protocol::codec;
use neap_protocol::wire::Assignment;
use neap_scheduler::{Event, Scheduler, Victim, view};
use neap_spec::amount::Amount;
use neap_spec::hardware::Gpu;
use neap_spec::job::{Association, JobKind};
use neap_spec::request::JobRequest;
use neap_spec::states::{JobState, Tier};

use super::cluster_view::{ClusterView, association, avoids_nodes, is_non_preemptible};
use super::inputs::{self, USERS, one_in, pick};
use super::{Seen, count};
use crate::world::World;

pub fn play(seed: u64, seen: &mut Seen) {
    let (mut random, mut world, mut follower) = (Rng::with_seed(seed), World::default(), Scheduler::default());
    let rule = pick(&mut random, &["same-user", "same-bank", "anyone"]);
    world.scheduler.set_policy(Policy::parse(&format!("[scheduling]\ngpu_sharing = '{rule}'")).unwrap());
    for _ in 0..random.usize(1..=3) {
        add_node(&mut world, &mut random);
    }
    inputs::set_policy(&mut world, &mut random);
    follower.replay(world.now, &world.commit());
    for step in 0..super::STEPS {
        inputs::make_batch(&mut world, &mut random);
        if one_in(&mut random, 3) {
            submit(&mut world, &mut random);
        }
        for event in codec::decode::<Vec<Event>>(&codec::encode(&world.commit())).unwrap() {
            if super::seeds().count() == 1 {
                println!("{} {event:?}", world.now.0);
            }
            count_victims(&follower, &event, seen);
            follower.replay(world.now, std::slice::from_ref(&event));
            check_plan(&follower, &event);
        }
        world.scheduler.check().expect("the totals differ from a recount");
        check_gpus(&world, seen);
        no_share_waits_beside_room(&world, seen);
        for mut copy in stored_copies_after_a_round(&world, &follower, step % 10 == 0) {
            assert_eq!(copy.take_changes().events, [], "a round on a stored state changed something");
            assert!(copy.state() == world.scheduler.state(), "a stored state differs");
        }
    }
}

/// The follower's state and, if asked, a snapshot's, each after a round of its own.
pub fn stored_copies_after_a_round(world: &World, follower: &Scheduler, with_snapshot: bool) -> Vec<Scheduler> {
    let snapshot = || codec::decode(&codec::encode(&world.scheduler.state().snapshot())).unwrap();
    let loaded = with_snapshot.then(|| Scheduler::from_snapshot(snapshot()));
    let mut copies = Vec::from_iter(loaded.into_iter().chain([follower.clone()]));
    for copy in &mut copies {
        copy.advance(world.now);
        copy.note_load(&BTreeMap::new(), world.loads.clone(), false);
        copy.round();
    }
    copies
}

fn add_node(world: &mut World, random: &mut Rng) {
    let models = pick(random, &[&["H100"][..], &["H100"; 2], &["A100", "H100", "H100"]]);
    let name = world.add_node(models, 32, 64);
    let node = world.nodes.get_mut(&name).unwrap();
    node.give_memory(if random.bool() { &[80] } else { &[40, 80] });
    if models.len() > 1 && one_in(random, 3) {
        node.split(0, &["1g.10gb", "1g.10gb", "2g.20gb"]);
    }
    world.report(&name);
}

fn submit(world: &mut World, random: &mut Rng) {
    let mig = one_in(random, 6).then(|| pick(random, &["1g.10gb", "2g.20gb"]).to_owned());
    let common = JobRequest {
        name: Some(format!("part-{}", random.u32(..))),
        bank: one_in(random, 3).then(|| "right".to_owned()),
        gpu_memory_bytes: mig.is_none().then(|| pick(random, &[7, 10, 20, 30, 40, 50, 80]) << 30),
        mig,
        nodes: Some(1 + u32::from(one_in(random, 6))),
        command: Some(vec!["work".into()]),
        ..JobRequest::default()
    };
    let request = match one_in(random, 3) {
        true => JobRequest {
            kind: JobKind::Inference,
            range: inputs::range(random),
            serving: inputs::serving(random),
            ..common
        },
        false => {
            JobRequest { preemptible: Some(random.bool()), time: one_in(random, 3).then(|| "10s".to_owned()), ..common }
        }
    };
    let _ = world.scheduler.submit(pick(random, &USERS), request);
}

fn count_victims(before: &Scheduler, event: &Event, seen: &mut Seen) {
    let Event::Placed { job, victims, .. } = event else { return };
    let state = before.state();
    let is_fraction = |job| state.spec(job).shape.fraction.is_some();
    let takes_a_share = victims.iter().any(|victim| match *victim {
        Victim::Surplus(task) => is_fraction(view::find_task(state, task).unwrap().0),
        Victim::Training(job) => is_fraction(job),
    });
    count(seen, "shares that give way to a whole GPU", takes_a_share && !is_fraction(*job));
    count(seen, "shares that give way to a share", takes_a_share && is_fraction(*job));
}

/// A plan for guaranteed training keeps within the limit and the quotas, counted in parts of GPUs.
fn check_plan(scheduler: &Scheduler, event: &Event) {
    let Event::Placed { job, tier, .. } = event else { return };
    let cluster = ClusterView::of(scheduler.state());
    let view = &cluster.jobs[job];
    if view.request.gpus == 0 || *tier != Tier::Guaranteed {
        return;
    }
    let used = |counts: &dyn Fn(&Association, bool) -> bool| {
        let own = cluster
            .promised()
            .into_iter()
            .filter(|task| counts(&association(&cluster.jobs[&task.0]), is_non_preemptible(task)));
        own.map(|(job, task)| cluster.jobs[job].request.gpu_fraction.unwrap_or(Amount::ONE).0 * task.gpus.len() as u64)
            .sum::<u64>()
    };
    if let Some(most) = cluster.policy.limit(&association(view), Limit::Gpus) {
        assert!(
            used(&|owner, _| *owner == association(view)) <= Amount::whole(most).0,
            "a limit is exceeded by job {job}"
        );
    }
    for (bank, most) in cluster.policy.quotas(&view.bank) {
        let is_under =
            |owner: &Association, is_kept| is_kept && cluster.policy.lineage(&owner.bank).any(|each| each == bank);
        assert!(used(&is_under) <= Amount::whole(most).0, "a quota is exceeded by job {job}");
    }
}

fn check_gpus(world: &World, seen: &mut Seen) {
    let state = world.scheduler.state();
    for node in world.nodes.values() {
        for gpu in node.hardware.gpus.iter().flatten().chain(&node.hardware.instances) {
            let tasks = node.processes.values().map(|process| &process.assignment);
            let (tasks, Gpu { uuid, .. }): (Vec<&Assignment>, _) =
                (tasks.filter(|task| task.gpus.contains(&gpu.uuid)).collect(), gpu);
            let memory: Option<u64> = tasks.iter().map(|task| task.gpu_memory).sum();
            assert!(tasks.len() < 2 || memory.is_some(), "a whole GPU is shared: {uuid}");
            assert!(memory.unwrap_or(0) <= gpu.memory.unwrap_or(0), "a GPU's memory is given twice: {uuid}");
            let is_split = node.hardware.instances.iter().any(|each| each.instance.as_ref().unwrap().parent == *uuid);
            assert!(tasks.is_empty() || !is_split, "a GPU is given beside its instances: {uuid}");
            for task in &tasks {
                let (spec, profile) = (state.spec(task.job), gpu.instance.as_ref().map(|instance| &*instance.profile));
                assert!(
                    spec.shape.mig() == profile || spec.shape.exclusive,
                    "job {} has the wrong kind of GPU",
                    task.job
                );
                count(seen, "instances in use", profile.is_some());
                for other in tasks.iter().map(|other| &state.spec(other.job).association) {
                    let (is_same_user, is_same_bank) =
                        (other.user == spec.association.user, other.bank == spec.association.bank);
                    let is_allowed = match state.policy().scheduling.gpu_sharing {
                        GpuSharing::SameUser => is_same_user,
                        GpuSharing::SameBank => is_same_user || is_same_bank,
                        GpuSharing::Anyone => true,
                    };
                    assert!(is_allowed, "strangers share a GPU: {uuid}");
                    count(seen, "GPUs with two users", !is_same_user);
                }
            }
        }
    }
}

/// With no reservation or drain in the way, a queued share would not fit on a GPU that has only its user's shares.
fn no_share_waits_beside_room(world: &World, seen: &mut Seen) {
    let (cluster, state) = (ClusterView::of(world.scheduler.state()), world.scheduler.state());
    if cluster.jobs.keys().any(|&job| state.has_reservation(job)) {
        return;
    }
    // Its user's own preemptible training may have part of a limit, and keeps that for `min_run_time`.
    let may_wait_for_own = |job: &neap_protocol::api::JobView| {
        let mut placed = cluster.tasks.iter().map(|(other, _)| &cluster.jobs[other]);
        !cluster.policy.scheduling.min_run_time.is_zero()
            && placed.any(|other| other.request.preemptible && association(other) == association(job))
    };
    let is_plain = |job: &&neap_protocol::api::JobView| {
        let request = &job.request;
        (job.kind, job.state, request.nodes) == (JobKind::Training, JobState::Queued, Some(1))
            && request.queue.is_none()
            && request.on_nodes.is_empty()
            && cluster.barred_models(job, u64::MAX / 2).is_empty()
            && !avoids_nodes(&world.scheduler, job.id)
            && !may_wait_for_own(job)
    };
    for (job, memory) in
        cluster.jobs.values().filter(is_plain).filter_map(|job| Some((job, job.request.gpu_memory_bytes?)))
    {
        count(seen, "shares that wait", true);
        for node in cluster
            .nodes
            .iter()
            .filter(|node| node.state == neap_protocol::api::NodeState::Ready && node.drain_at.is_none())
        {
            let here = || cluster.tasks.iter().filter(|(_, task)| task.node == node.name);
            let cores: u32 = here()
                .map(|(job, task)| if task.whole_node.is_some() { node.cores } else { cluster.jobs[job].request.cores })
                .sum();
            let is_open = |gpu: &&neap_protocol::api::GpuView| {
                matches!(gpu.state, GpuState::Free | GpuState::Busy) && !gpu.drained && gpu.mig.is_none()
            };
            for (gpu, size) in node.gpus.iter().filter(is_open).filter_map(|gpu| Some((gpu, gpu.memory?))) {
                let others =
                    here().filter(|(_, task)| task.gpus.contains(&gpu.index)).map(|(other, _)| &cluster.jobs[other]);
                let taken = others
                    .map(|other| other.request.gpu_memory_bytes.filter(|_| other.user == job.user).unwrap_or(size));
                let units: u64 = taken.chain([memory]).map(|bytes| Amount::ratio(bytes, size).0).sum();
                let is_small_enough = Some(Amount::ratio(memory, size)) <= job.request.gpu_fraction;
                let has_cores =
                    cores + job.request.cores + cluster.policy.scheduling.cores_kept_per_gpu * 3 <= node.cores;
                assert!(
                    units > Amount::WHOLE || !is_small_enough || !has_cores,
                    "job {} is queued, though it fits on {}",
                    job.id,
                    gpu.uuid
                );
            }
        }
    }
}
