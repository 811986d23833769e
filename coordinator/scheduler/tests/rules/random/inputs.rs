//! The random inputs: requests, reports and faults.

use std::fmt::Write;
use std::time::Duration;

use fastrand::Rng;
use neap_policy::{Limit, Policy};
use neap_protocol::api::{JobView, Update};
use neap_scheduler::{Leeway, Refusal, view};
use neap_spec::exit::ExitCause;
use neap_spec::hardware::{Fault, GpuCondition};
use neap_spec::job::JobKind;
use neap_spec::request::{JobName, JobRequest, RangeRequest, ServingRequest, Totals};

use crate::world::{World, exit};

pub const USERS: [&str; 3] = ["ada", "bo", "cy"];

pub fn pick<T: Clone>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())].clone()
}

pub fn one_in(random: &mut Rng, chances: u32) -> bool {
    random.u32(..chances) == 0
}

/// Some time passes, and then one or two inputs share a round, as they do in a busy coordinator.
pub fn make_batch(world: &mut World, random: &mut Rng) {
    world.pass_time(Duration::from_millis(pick(random, &[0, 0, 0, 0, 1, 1, 100, 100, 1000, 3000])));
    // Now and then enough time passes for estimates of run times to advance.
    if one_in(random, 40) {
        world.pass_time(Duration::from_secs(200));
    }
    for _ in 0..random.usize(1..=2) {
        make_one(world, random);
    }
}

fn make_one(world: &mut World, random: &mut Rng) {
    match random.u32(..130) {
        0..22 => submit(world, random),
        22..34 | 124..129 => control(world, random),
        34..80 => hear_from_node(world, random),
        80..90 => end_task(world, random),
        90..93 => set_policy(world, random),
        93..99 => disturb_node(world, random),
        99..114 => change_health(world, random),
        114..124 => use_gateway(world, random),
        _ => add_node(world, random),
    }
}

pub fn add_node(world: &mut World, random: &mut Rng) {
    let models: &[&str] = pick(random, &[&["H100"][..], &["H100"], &["A100"], &["A100", "H100"]]);
    let models: Vec<&str> = models.iter().copied().cycle().take(pick(random, &[0, 2, 4, 4, 8, 8])).collect();
    let name = world.add_node(&models, pick(random, &[6, 12, 32]), pick(random, &[16, 64]));
    let (gpus, group) = (world.nodes.get_mut(&name).and_then(|node| node.hardware.gpus.as_mut()), random.u32(1..=3));
    for gpu in gpus.into_iter().flatten() {
        gpu.distances = (0..models.len() as u32).map(|other| u8::from(other % group != gpu.index % group)).collect();
    }
    world.nodes.get_mut(&name).unwrap().hardware.labels.extend(random.bool().then(|| "ib".to_owned()));
    world.report(&name);
}

pub fn set_policy(world: &mut World, random: &mut Rng) {
    let sharing = serde_json::json!(world.scheduler.state().policy().scheduling.gpu_sharing);
    let mut text = format!("[scheduling]\ngpu_sharing = {sharing}\n");
    for (key, choices) in [
        ("release", ["in-order", "any"]),
        ("surplus_share", ["even", "proportional"]),
        ("surplus_while_waiting", ["freeze", "lend"]),
        ("grow_delay", ["0s", "5s"]),
        ("reserve_after", ["2s", pick(random, &["0s", "20s", "1h"])]),
        ("min_run_time", ["0s", pick(random, &["0s", "4s"])]),
    ] {
        writeln!(text, "{key} = {:?}", pick(random, &choices)).unwrap();
    }
    writeln!(text, "cores_kept_per_gpu = {}", u8::from(one_in(random, 4))).unwrap();
    writeln!(text, "[priority]\noverdue_after = {:?}\nhalf_life = '1m'", pick(random, &["0s", "15s", "2d"])).unwrap();
    writeln!(text, "[[queue]]\nname = 'fast'\npriority = {}", random.u32(..3)).unwrap();
    for line in ["labels = ['ib']", "max_gpus = 4", "max_running_jobs = 1", "max_nodes = 2"] {
        if one_in(random, 4) {
            writeln!(text, "{line}").unwrap();
        }
    }
    for (bank, parent) in [("top", "root"), ("left", "top"), ("right", pick(random, &["top", "root"]))] {
        writeln!(text, "[[bank]]\nname = {bank:?}\nparent = {parent:?}").unwrap();
        if one_in(random, 3) {
            writeln!(text, "gpu_quota = {}", random.u32(..16)).unwrap();
        }
        if one_in(random, 10) {
            writeln!(text, "gpu_quota_by_model.h100 = {}", random.u32(..8)).unwrap();
        }
    }
    for (user, bank) in USERS.into_iter().flat_map(|user| [(user, "left"), (user, "right")]) {
        writeln!(text, "[[association]]\nuser = {user:?}\nbank = {bank:?}").unwrap();
        if one_in(random, 8) {
            writeln!(text, "max_gpus_by_model.h100 = {}", random.u32(..6)).unwrap();
        }
        for (limit, most) in Limit::ALL.into_iter().zip([20, 5, 5, 24, 12].into_iter().chain(std::iter::repeat(20))) {
            if one_in(random, 3) {
                writeln!(text, "{} = {}", limit.key(), random.u32(..=most)).unwrap();
            }
        }
    }
    world.scheduler.set_policy(Policy::parse(&text).unwrap());
}

pub fn range(random: &mut Rng) -> RangeRequest {
    let min = pick(random, &[0, 0, 1, 2, 3]);
    RangeRequest { min_replicas: Some(min), max_replicas: Some(min + random.u32(..10)), ..RangeRequest::default() }
}

pub fn serving(random: &mut Rng) -> ServingRequest {
    let target_concurrency = one_in(random, 4).then_some(2);
    ServingRequest {
        ready: random.bool().then(|| "/health".to_owned()),
        startup_limit: one_in(random, 3).then(|| "4s".to_owned()),
        drain: Some(pick(random, &["0s", "2s", "30s"]).to_owned()),
        target_concurrency,
        cooldown: target_concurrency.map(|_| "1s".to_owned()),
        max_wait: one_in(random, 3).then(|| "8s".to_owned()),
        spread: Some(one_in(random, 3)),
        ..ServingRequest::default()
    }
}

fn change_health(world: &mut World, random: &mut Rng) {
    let (name, node) = random.choice(&mut world.nodes).unwrap();
    node.processes.values_mut().for_each(|process| process.is_ready = !one_in(random, 5));
    let name = name.clone();
    world.report(&name);
}

fn use_gateway(world: &mut World, random: &mut Rng) {
    let gateway = "gateway".to_owned().try_into().unwrap();
    match one_in(random, 10) {
        true => world.scheduler.gateway_gone(&gateway),
        false => world.scheduler.gateway_seen(&gateway, "http://gateway"),
    }
    let parity = random.u64(..3);
    world.scheduler.end_drains(|task| task.0 % 2 != parity);
    let jobs = world.scheduler.state().models().map(|job| (job, random.u32(..18).saturating_sub(6))).collect();
    let replicas = world.nodes.values().flat_map(|node| node.processes.keys()).map(|&task| (task, random.u32(..3)));
    world.loads = replicas.collect();
    // These follow from the numbers above, so that they shift no seed.
    world.are_trials_open = parity == 1;
    for (&task, _) in world.loads.iter().filter(|&(task, &load)| load == 2 && task.0 % 3 == parity) {
        world.scheduler.replica_failing(task, "it errs");
    }
    for job in world.scheduler.state().models().collect::<Vec<_>>() {
        world.scheduler.end_probation(job, 1, parity == 0);
    }
    world.scheduler.note_load(&jobs, world.loads.clone(), true);
}

/// Submits a random job. Many are refused, which must change nothing.
fn submit(world: &mut World, random: &mut Rng) {
    let gpus = pick(random, &[0, 1, 1, 1, 2, 2, 3, 4, 8]);
    let common = JobRequest {
        name: Some(format!("job-{}", random.u32(..))),
        bank: one_in(random, 5).then(|| "right".to_owned()),
        gpus: Some(gpus),
        cores: one_in(random, 3).then(|| random.u32(1..=6)),
        memory_bytes: one_in(random, 4).then(|| random.u64(1..=16)),
        gpu_model: (gpus > 0 && one_in(random, 6)).then(|| pick(random, &["a100", "H1"]).to_owned()),
        queue: one_in(random, 5).then(|| "fast".to_owned()),
        constraint: one_in(random, 10).then(|| "ib".to_owned()),
        nice: Some(pick(random, &[0, 0, 0, 500])),
        command: Some(vec!["work".into()]),
        ..JobRequest::default()
    };
    let submission = if one_in(random, 3) {
        JobRequest {
            kind: JobKind::Inference,
            gpus: Some(gpus.min(2)),
            nodes: one_in(random, 4).then(|| pick(random, &[2, 2, 3])),
            range: range(random),
            serving: serving(random),
            ..common
        }
    } else {
        let time = one_in(random, 3).then(|| pick(random, &["3s", "10s", "1h"]).to_owned());
        let earlier = view::job_views(world.scheduler.state(), true);
        let [after, after_any, after_failure, after_start, after_each] = [10, 20, 30, 30, 20].map(|chances| {
            let awaited = random.choice(&earlier).filter(|_| one_in(random, chances));
            Vec::from_iter(
                awaited.map(|job| JobName::Id(job.element.filter(|_| random.bool()).map_or(job.id, |each| each.array))),
            )
        });
        let request = JobRequest {
            after,
            after_any,
            after_failure,
            after_start,
            after_each,
            name: one_in(random, 5).then(|| "link".to_owned()).or(common.name.clone()),
            singleton: Some(one_in(random, 8)),
            begin: one_in(random, 20).then(|| "+4s".to_owned()),
            paused: Some(one_in(random, 30)),
            requeue_at_limit: Some(time.is_some() && one_in(random, 4)),
            exclusive: Some(one_in(random, 8)),
            on_nodes: some_node(world, random, 8),
            exclude_nodes: some_node(world, random, 10),
            max_nodes: one_in(random, 12).then_some(3),
            totals: Totals { processes: one_in(random, 12).then(|| random.u32(1..20)), ..Totals::default() },
            array: one_in(random, 12).then(|| pick(random, &["1-2", "1-3%1", "1-4%2"]).to_owned()),
            retries: Some(pick(random, &[0, 0, 0, 1])),
            nodes: Some(pick(random, &[1, 1, 1, 2, 3])),
            preemptible: Some(random.bool()),
            requeue: Some(random.bool()),
            time,
            ..common
        };
        JobRequest { run_once: one_in(random, 6).then_some(true), ..JobRequest::default() }.merge(request)
    };
    let _ = world.scheduler.submit(pick(random, &USERS), submission);
}

fn some_node(world: &World, random: &mut Rng, chances: u32) -> Vec<String> {
    Vec::from_iter(random.choice(world.nodes.keys()).filter(|_| one_in(random, chances)).map(ToString::to_string))
}

/// A change of a waiting training job.
fn edit(world: &World, random: &mut Rng) -> Update {
    let jobs = view::job_views(world.scheduler.state(), true);
    let awaited = random.choice(jobs).filter(|_| one_in(random, 4)).map(|job| JobName::Id(job.id));
    let request = JobRequest {
        gpus: one_in(random, 3).then(|| random.u32(..5)),
        nodes: one_in(random, 4).then(|| random.u32(1..=3)),
        bank: one_in(random, 5).then(|| "right".to_owned()),
        queue: one_in(random, 5).then(|| "fast".to_owned()),
        name: one_in(random, 5).then(|| pick(random, &["link", "other"]).to_owned()),
        preemptible: one_in(random, 6).then(|| random.bool()),
        exclusive: one_in(random, 6).then(|| random.bool()),
        on_nodes: some_node(world, random, 8),
        after: Vec::from_iter(awaited),
        begin: one_in(random, 10).then(|| "+2s".to_owned()),
        ..JobRequest::default()
    };
    Update { unset: Vec::from_iter(one_in(random, 6).then(|| "after".to_owned())), ..request.into() }
}

/// Requeues any job in memory, unless another's dependency has been met or broken by its end.
fn requeue(world: &mut World, random: &mut Rng) -> Result<(), Refusal> {
    let jobs = view::job_views(world.scheduler.state(), true);
    let Some(job) = random.choice(&jobs) else { return Ok(()) };
    let (state, whole) = (world.scheduler.state(), |job: &JobView| job.element.map_or(job.id, |each| each.array));
    let mut awaited = jobs.iter().flat_map(|each| &state.spec(whole(each)).after).map(|each| each.job);
    if job.state.is_finished() && awaited.any(|each| each == job.id || each == whole(job)) {
        return Ok(());
    }
    world.scheduler.requeue(job.id, one_in(random, 5))
}

fn control(world: &mut World, random: &mut Rng) {
    let Some(job) = random.choice(view::job_views(world.scheduler.state(), false)) else { return };
    let job = job.element.filter(|_| one_in(random, 3)).map_or(job.id, |element| element.array);
    let _ = match random.u32(..19) {
        18 => world.scheduler.pause_later(job),
        16..18 => requeue(world, random),
        13..16 => {
            let update = edit(world, random);
            world.scheduler.amend(job, &update, Leeway::KeepPromises)
        }
        12 => {
            let update = Update::from(JobRequest {
                time: Some(pick(random, &["5s", "1h"]).to_owned()),
                nice: Some(random.u32(..2) * 500),
                ..JobRequest::default()
            });
            world.scheduler.amend(job, &update, pick(random, &[Leeway::KeepPromises, Leeway::MayDelayOthers]))
        }
        11 => world.scheduler.abort_update(job),
        8..11 => {
            let serving = if one_in(random, 3) { serving(random) } else { ServingRequest::default() };
            let gpus = one_in(random, 8).then(|| random.u32(..3));
            let request = JobRequest {
                gpus,
                nodes: one_in(random, 12).then(|| random.u32(1..3)),
                serving,
                ..JobRequest::default()
            };
            world.scheduler.update(job, &Update { request, below_minimum: random.bool(), ..Update::default() })
        }
        0..3 => world.scheduler.cancel(job),
        3 => world.scheduler.pause(job),
        4..6 => world.scheduler.resume(job),
        6 => world.scheduler.scale(job, range(random)),
        _ => world.scheduler.scale(job, RangeRequest { min_replicas: None, ..range(random) }),
    };
}

fn hear_from_node(world: &mut World, random: &mut Rng) {
    let name = random.choice(world.nodes.keys()).unwrap().clone();
    if !world.nodes[&name].is_silent {
        world.deliver(&name);
    }
    let node = world.nodes.get_mut(&name).unwrap();
    let stopping: Vec<_> =
        node.processes.iter().filter(|(_, each)| each.is_told_to_stop).map(|(&task, _)| task).collect();
    for task in stopping.into_iter().filter(|_| !one_in(random, 3)) {
        node.end(task, exit(ExitCause::Stopped, 143));
    }
    world.report(&name);
}

fn end_task(world: &mut World, random: &mut Rng) {
    let node = random.choice(world.nodes.values_mut()).unwrap();
    let Some(&task) = random.choice(node.processes.keys()) else { return };
    let causes =
        [ExitCause::Lost, ExitCause::LaunchFailed, ExitCause::Returned, ExitCause::NodeFault, ExitCause::Exited];
    node.end(task, if one_in(random, 2) { exit(pick(random, &causes), 1) } else { exit(ExitCause::Exited, 0) });
}

fn disturb_node(world: &mut World, random: &mut Rng) {
    let (name, node) = random.choice(&mut world.nodes).unwrap();
    let (name, is_trouble) = (name.clone(), one_in(random, 2));
    match random.u32(..10) {
        9 => {
            _ = world.scheduler.plan_drain(name.as_str(), world.now + Duration::from_secs(pick(random, &[5, 45])), None)
        }
        0 => node.is_silent = is_trouble,
        3 => _ = world.scheduler.remove_node(name.as_str(), false, false),
        8 => {
            if let Some(gpu) = random.choice(node.hardware.gpus.as_mut().unwrap()) {
                gpu.fault = is_trouble.then(|| Fault { reason: "XID 48".to_owned(), at: world.now });
            }
        }
        5 => node.agent.started.0 += 1,
        6 if node.is_silent => {
            node.processes.clear();
            world.scheduler.write_off_silent(&name, Duration::from_secs(600));
        }
        7 => {
            let due = view::jobs_to_retire(world.scheduler.state(), Duration::from_secs(1));
            world.scheduler.retire(due.map(|detail| detail.job.id).collect());
        }
        1 => _ = world.scheduler.set_drained(name.as_str(), is_trouble, None),
        2 => _ = world.scheduler.set_drained(&format!("{name}:{}", random.u32(..2)), is_trouble, None),
        _ => {
            let gpu = random.choice(node.hardware.gpus.as_mut().unwrap());
            if let Some(gpu) = gpu.filter(|gpu| gpu.condition != GpuCondition::Mig) {
                gpu.condition = if is_trouble { GpuCondition::Foreign } else { GpuCondition::Usable };
            }
        }
    }
    world.report(&name);
}
