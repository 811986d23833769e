//! The scheduler alone, at three sizes. Each figure is one input and its round; what the nodes then do is not timed.

mod cluster;

use std::cell::RefCell;
use std::time::Instant;

use cluster::{Cluster, Variant};
use divan::Bencher;
use neap_coordinator::{Journal, StoredSnapshot};
use neap_policy::Policy;
use neap_scheduler::{Scheduler, view};
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;

const NODES: [usize; 3] = [100, 1000, 10_000];

thread_local! {
    /// Clusters are reused between benchmarks, since the largest is slow to build.
    static CLUSTERS: RefCell<Vec<Cluster>> = RefCell::default();
}

fn main() {
    if std::env::args().nth(1).is_none_or(|filter| filter == "restart") {
        measure_restart();
    }
    divan::Divan::from_args().run_benches();
}

/// `prepare` is not timed, and `act` is.
fn measure<Input>(
    bencher: Bencher,
    (nodes, variant): (usize, Variant),
    prepare: impl FnMut(&mut Cluster) -> Input,
    mut act: impl FnMut(&mut Cluster, Input),
) {
    CLUSTERS.with_borrow_mut(|clusters| {
        clusters.retain(|each| each.variant == variant);
        let known = clusters.iter().position(|each| each.nodes == nodes).map(|at| clusters.remove(at));
        let (cluster, prepare) =
            (RefCell::new(known.unwrap_or_else(|| Cluster::new(nodes, variant))), RefCell::new(prepare));
        bencher
            .with_inputs(|| prepare.borrow_mut()(&mut cluster.borrow_mut()))
            .bench_local_values(|input| act(&mut cluster.borrow_mut(), input));
        clusters.push(cluster.into_inner());
        clusters.iter_mut().for_each(Cluster::run_until_idle);
    });
}

#[divan::bench(args = NODES, sample_count = 1000, sample_size = 1)]
fn a_submit(bencher: Bencher, nodes: usize) {
    let prepare = |cluster: &mut Cluster| {
        cluster.run_until_idle();
        cluster.finish_next();
        cluster.run_until_idle();
        cluster.new_job()
    };
    measure(bencher, (nodes, Variant::Default), prepare, |cluster, job| {
        cluster.accept(job);
        cluster.decide();
    });
}

/// This includes placing the jobs that then fit, and the timers that have come due.
#[divan::bench(args = NODES, sample_count = 3000, sample_size = 1)]
fn a_finish(bencher: Bencher, nodes: usize) {
    measure(bencher, (nodes, Variant::Default), Cluster::refill, |cluster, ()| cluster.finish_next());
}

#[divan::bench(args = NODES, sample_count = 3000, sample_size = 1)]
fn with_quotas_a_finish(bencher: Bencher, nodes: usize) {
    measure(bencher, (nodes, Variant::Quotas), Cluster::refill, |cluster, ()| cluster.finish_next());
}

/// Each finish reviews every association that waits in its bank, so the largest cluster takes too long to warm up.
#[divan::bench(args = &NODES[..2], sample_count = 300, sample_size = 1)]
fn with_full_quotas_a_finish(bencher: Bencher, nodes: usize) {
    measure(bencher, (nodes, Variant::FullQuotas), Cluster::refill, |cluster, ()| cluster.finish_next());
}

/// All of a workflow: its jobs are submitted one by one to a full node, and then run.
#[divan::bench(args = [1000, 10_000, 100_000], sample_count = 1, sample_size = 1)]
fn jobs_that_all_differ(count: usize) {
    let (mut cluster, mut random) = (Cluster::empty(1, Variant::Default), fastrand::Rng::with_seed(1));
    cluster.scheduler.set_policy(Policy::parse("[defaults]\nmax_active_jobs = 'unlimited'").expect("it is valid"));
    for _ in 0..count {
        let (memory, time) = (random.u64(1000..200_000) << 20, format!("{}s", random.u32(15_000..100_000)));
        let job = bench::mixed_job("workflow", &mut random);
        let (nodes, gpus, preemptible) = (Some(1), Some(1), None);
        let id = cluster.accept(JobRequest {
            nodes,
            gpus,
            preemptible,
            memory_bytes: Some(memory),
            time: Some(time),
            ..job
        });
        cluster.run_until_idle();
        // The answer to a submit says why the job waits.
        divan::black_box(cluster.scheduler.explain(id));
    }
    for _ in 0..count {
        cluster.finish_next();
        cluster.run_until_idle();
    }
}

fn change_policy(bencher: Bencher, nodes: usize, change: fn(&Cluster, u32) -> Policy) {
    let mut changes = 0;
    let prepare = |cluster: &mut Cluster| {
        cluster.run_until_idle();
        changes += 1;
        change(cluster, 32 + changes)
    };
    measure(bencher, (nodes, Variant::Default), prepare, |cluster, policy| {
        cluster.scheduler.set_policy(policy);
        cluster.decide();
    });
}

#[divan::bench(args = NODES, sample_count = 30, sample_size = 1)]
fn a_policy_change_for_one_user(bencher: Bencher, nodes: usize) {
    change_policy(bencher, nodes, Cluster::policy);
}

#[divan::bench(args = NODES, sample_count = 10, sample_size = 1)]
fn a_policy_change_for_everyone(bencher: Bencher, nodes: usize) {
    change_policy(bencher, nodes, |cluster, number| {
        let mut policy = cluster.policy(64);
        policy.priority.age += number;
        policy
    });
}

#[divan::bench(args = NODES, sample_count = 20, sample_size = 1)]
fn preempting_for_64_nodes(bencher: Bencher, nodes: usize) {
    let last_gang = RefCell::new(None);
    let prepare = |cluster: &mut Cluster| {
        cluster.run_until_idle();
        if let Some(gang) = last_gang.take() {
            assert_eq!(view::job_view(cluster.scheduler.state(), gang).state, JobState::Running);
            cluster.scheduler.cancel(gang).expect("it runs");
            cluster.run_until_idle();
        }
        let user = Some("gang".to_owned());
        JobRequest { user, nodes: Some(64), gpus: Some(8), preemptible: None, ..cluster.new_job() }
    };
    measure(bencher, (nodes, Variant::AllPreemptible), prepare, |cluster, gang| {
        last_gang.replace(Some(cluster.accept(gang)));
        assert!(cluster.decide() && cluster.is_preempting());
    });
}

/// This runs first, so that the process's memory is that of one cluster.
fn measure_restart() {
    let cluster = Cluster::new(NODES[2], Variant::Default);
    let (counts, memory) = (view::count_jobs(cluster.scheduler.state()), bench::mebibytes(std::process::id(), "VmRSS"));
    let pending = counts[&JobState::Queued] + counts[&JobState::Held];
    println!(
        "{} simulated nodes, {} jobs running, {pending} pending: {memory:.0} MiB",
        cluster.nodes,
        counts[&JobState::Running]
    );
    let began = Instant::now();
    let snapshot = Journal::default().stamp(cluster.scheduler.state().snapshot());
    println!("taking a snapshot, which stops the loop: {:.1?}", began.elapsed());
    let encoded = snapshot.encode();
    let most = bench::mebibytes(std::process::id(), "VmHWM");
    println!("encoding it, in {} MiB: {:.1?}; at most {most:.0} MiB in all", encoded.len() >> 20, began.elapsed());
    let began = Instant::now();
    let mut restarted = Scheduler::from_snapshot(StoredSnapshot::read(&encoded).expect("it was just written").state);
    println!("reading it: {:.1?}", began.elapsed());
    restarted.round();
    println!("with the first round: {:.1?}", began.elapsed());
    assert_eq!(view::count_jobs(restarted.state()), counts);
    drop(restarted);
    CLUSTERS.with_borrow_mut(|clusters| clusters.push(cluster));
}
