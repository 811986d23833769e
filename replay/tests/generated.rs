//! Replays of generated traces. Each rule against starvation is also tested with the rule turned off.

use neap_import::trace::TraceJob;
use neap_policy::Policy;
use neap_replay::{Replay, Setup, plot, replay};
use neap_spec::hardware::{Gpu, Hardware};
use neap_spec::job::ReplicaRange;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const NO_RESERVATIONS: &str = "scheduling.reserve_after = '999d'\n";

fn job(user: &str, submit: u64, duration: u64, gpus: u32) -> TraceJob {
    TraceJob { id: format!("{user}-{submit}"), user: Some(user.into()), submit, duration, gpus, ..TraceJob::default() }
}

/// One-GPU jobs of `duration`, `at_once` of which would be running at any time.
fn stream(user: &str, at_once: u64, duration: u64, until: u64) -> Vec<TraceJob> {
    (0..until).step_by((duration / at_once) as usize).map(|submit| job(user, submit, duration, 1)).collect()
}

fn trace(parts: impl IntoIterator<Item = Vec<TraceJob>>) -> Vec<TraceJob> {
    let mut jobs: Vec<TraceJob> = parts.into_iter().flatten().collect();
    jobs.sort_by_key(|job| job.submit);
    jobs
}

/// Three days of mixed sizes, mostly short, that ask for about as much as four nodes have.
fn mixed(seed: u64) -> Vec<TraceJob> {
    let mut random = fastrand::Rng::with_seed(seed);
    let one = |number: u64| {
        let user = random.u64(..6);
        let gpus = [1, 1, 1, 1, 2, 4, 8, 16][random.usize(..8)];
        let duration = random.u64(1..60 << (user + 3));
        let (id, bank) = (number.to_string(), Some(format!("bank-{}", user % 2)));
        let preemptible = random.u32(..5) == 0;
        TraceJob { id, bank, preemptible, ..job(&format!("user-{user}"), random.u64(..3 * DAY), duration, gpus) }
    };
    trace([(0..700).map(one).collect()])
}

/// Replays the jobs on four nodes of 8 GPUs.
fn run_replay<'a>(jobs: &'a [TraceJob], policy: &str, serve: Option<ReplicaRange>) -> Replay<'a> {
    let node = |number| {
        let gpu = |index| Gpu { uuid: format!("{number}-{index}"), index, ..Gpu::default() };
        Hardware { cores: 64, gpus: Some((0..8).map(gpu).collect()), simulated: true, ..Hardware::default() }
    };
    let (nodes, policy) = ([0, 1, 2, 3].map(node), Policy::parse(policy).unwrap());
    replay(jobs, &Setup { nodes: &nodes, policy: &policy, serve }, |_| ()).unwrap()
}

fn wait_of_largest(jobs: &[TraceJob], policy: &str) -> u64 {
    let replay = run_replay(jobs, policy, None);
    let largest = replay.jobs.iter().max_by_key(|job| job.gpus).unwrap();
    largest.run.as_ref().unwrap().start - largest.submit
}

#[test]
fn a_large_job_starts_under_an_endless_stream_of_small_ones() {
    let jobs = trace([stream("small", 20, HOUR, DAY), vec![job("large", 2 * HOUR + 1, HOUR, 32)]]);
    let wait = wait_of_largest(&jobs, "");
    assert!((HOUR..=2 * HOUR).contains(&wait), "it waited {wait} s");
    assert!(wait_of_largest(&jobs, NO_RESERVATIONS) > 22 * HOUR);
}

#[test]
fn a_held_job_starts_under_a_stream_of_newcomers() {
    let by_limit = ("defaults.max_gpus = 8", "small");
    let by_quota = ("bank = [{ name = 'default', gpu_quota = 8 }]", "colleague");
    for (limit, user) in [by_limit, by_quota] {
        let jobs = trace([stream("small", 4, HOUR, DAY), vec![job(user, 2 * HOUR + 1, HOUR, 8)]]);
        let wait = wait_of_largest(&jobs, limit);
        assert!((HOUR..=2 * HOUR).contains(&wait), "it waited {wait} s under {limit}");
        assert!(wait_of_largest(&jobs, &format!("{NO_RESERVATIONS}{limit}")) > 22 * HOUR);
    }
}

#[test]
fn a_user_whose_history_misleads_cannot_keep_a_large_job_waiting() {
    // Nineteen in twenty take a minute, so the one that takes six hours is predicted to be short too.
    let duration = |submit| if submit % (2 * HOUR) == 0 { 6 * HOUR } else { 60 };
    let misleading = (0..3 * DAY).step_by(360).map(|submit| job("sly", submit, duration(submit), 1)).collect();
    let jobs = trace([misleading, vec![job("large", 7 * HOUR + 1, HOUR, 32)]]);
    let wait = wait_of_largest(&jobs, "");
    assert!(wait <= 40 * HOUR, "it waited {wait} s");
    assert!(wait_of_largest(&jobs, NO_RESERVATIONS) > 2 * DAY);
}

/// One-GPU jobs of 48 to 72 minutes, from four users in turn.
fn uneven_stream(per_hour: u64, until: u64) -> Vec<TraceJob> {
    let one = |n: u64| job(&format!("small-{}", n % 4), n * HOUR / per_hour, 2880 + n * 7 % 11 * 144, 1);
    (0..until * per_hour / HOUR).map(one).collect()
}

/// The waits of the users whose names start with `user`.
fn waits(replay: &Replay, user: &str) -> Vec<u64> {
    let own = replay.jobs.iter().filter(|replayed| replayed.job.id.starts_with(user));
    own.map(|replayed| replayed.run.as_ref().unwrap().start - replayed.submit).collect()
}

fn longest(replay: &Replay, user: &str) -> u64 {
    waits(replay, user).into_iter().max().unwrap()
}

#[test]
fn a_backlog_gains_no_priority_over_newcomers() {
    let sweep = |count, user: fn(u64) -> &'static str, gpus: fn(u64) -> u32| -> Vec<TraceJob> {
        (0..count).map(|n| job(user(n), 0, 2880 + n * 7 % 11 * 144, gpus(n))).collect()
    };
    let without_gpus = sweep(2500, |_| "sweeper", |_| 0).into_iter().map(|job| TraceJob { cores: Some(8), ..job });
    let sweeps = [
        ("of one shape", sweep(2500, |_| "sweeper", |_| 1)),
        ("of mixed shapes", sweep(400, |_| "sweeper", |n| 1 << (n * 5 % 6))),
        ("of three users", sweep(2500, |n| ["a", "b", "c"][n as usize % 3], |_| 1)),
        ("without GPUs", without_gpus.collect()),
    ];
    for (what, sweep) in sweeps {
        let newcomers = [1, 24, 40, 60].map(|hour| job(&format!("new-{hour}"), hour * HOUR + 1800, HOUR, 1));
        let wait = longest(&run_replay(&trace([sweep, newcomers.into()]), "", None), "new");
        assert!(wait <= 72 * 60, "a newcomer waited {wait} s behind a sweep {what}");
    }
}

#[test]
fn a_backlog_does_not_keep_a_quota_from_colleagues() {
    let jobs = trace([vec![job("sweeper", 0, HOUR, 1); 300], vec![job("new", 60 * HOUR + 1800, HOUR, 1)]]);
    assert_eq!(longest(&run_replay(&jobs, "bank = [{ name = 'default', gpu_quota = 4 }]", None), "new"), 1800);
}

#[test]
fn a_sweep_without_gpus_leaves_the_gpus_their_cores() {
    let sweep = (0..3000).map(|n| TraceJob { cores: Some(4), ..job("sweeper", 0, 2880 + n * 7 % 11 * 144, 0) });
    let wait = longest(&run_replay(&trace([sweep.collect(), uneven_stream(26, DAY)]), "", None), "small");
    assert!(wait <= HOUR, "a job with a GPU waited {wait} s");
}

#[test]
fn a_reservation_makes_progress_whatever_the_predicted_run_times() {
    for (gpus, preemptible) in [(8, false), (32, false), (16, true)] {
        let jobs = trace([uneven_stream(30, 2 * DAY), vec![job("large", 13 * HOUR, HOUR, gpus)]]);
        let jobs: Vec<TraceJob> = jobs.into_iter().map(|job| TraceJob { preemptible, ..job }).collect();
        let wait = wait_of_largest(&jobs, "");
        assert!(wait <= 3 * HOUR, "a job of {gpus} GPUs waited {wait} s");
        assert!(wait_of_largest(&jobs, NO_RESERVATIONS) > DAY);
    }
}

#[test]
fn a_reservation_that_must_wait_for_days_keeps_nobody_waiting() {
    // The second long job is backfilled because its user's jobs have been short, and blocks the reservation for days.
    let stuck =
        vec![job("long", 0, 4 * DAY, 1), job("whole", HOUR, HOUR, 32), job("small-1", 80 * HOUR + 1, 3 * DAY, 1)];
    let others = vec![job("node", 70 * HOUR, HOUR, 8), job("stranger", 60 * HOUR, HOUR, 1)];
    let jobs = trace([stuck, others, uneven_stream(28, 7 * DAY)]);
    let replay = run_replay(&jobs, "", None);
    let small = waits(&replay, "small");
    assert!(small.iter().sum::<u64>() / small.len() as u64 <= HOUR / 4);
    assert!(longest(&replay, "stranger") <= HOUR / 4 && longest(&replay, "node") <= 3 * HOUR);
    assert!(longest(&replay, "whole") <= 80 * HOUR + 3 * DAY + 3 * HOUR);
}

#[test]
fn an_overdue_job_that_a_quota_holds_for_days_keeps_nobody_waiting() {
    let jobs = trace([vec![job("long", 0, 5 * DAY, 1), job("whole", HOUR, HOUR, 16)], uneven_stream(8, 6 * DAY)]);
    let replay = run_replay(&jobs, "bank = [{ name = 'default', gpu_quota = 16 }]", None);
    assert!(longest(&replay, "small") <= 3 * HOUR && longest(&replay, "whole") <= 5 * DAY + 3 * HOUR);
}

#[test]
fn backfill_by_time_limits_never_delays_the_large_job() {
    let limited = |job: TraceJob| TraceJob { time_limit: Some(job.duration), ..job };
    let short = stream("short", 6, 1200, DAY).into_iter().map(limited).collect();
    let jobs = trace([vec![limited(job("long", 0, 10 * HOUR, 1)), job("large", 1, HOUR, 32)], short]);
    let replay = run_replay(&jobs, "", None);
    assert_eq!(wait_of_largest(&jobs, ""), 10 * HOUR - 1);
    for job in replay.jobs.iter().filter(|job| job.gpus == 1 && job.submit + 1200 <= 10 * HOUR) {
        assert_eq!(job.run.as_ref().unwrap().start, job.submit, "{} was not backfilled", job.job.id);
    }
}

#[test]
fn every_job_runs_to_its_end_within_capacity_and_deterministically() {
    for seed in 0..3 {
        let jobs = mixed(seed);
        let (first, second) = (run_replay(&jobs, "", None), run_replay(&jobs, "", None));
        let mut changes = Vec::new();
        for (replayed, again) in first.jobs.iter().zip(&second.jobs) {
            let run = replayed.run.as_ref().unwrap();
            assert!(
                run.start >= replayed.submit
                    && run.end - run.start == replayed.job.duration
                    && replayed.run == again.run
            );
            changes.extend([(run.start, replayed.gpus as i64), (run.end, -(replayed.gpus as i64))]);
        }
        changes.sort_unstable();
        let in_use = changes.iter().scan(0, |sum, (_, change)| Some(*sum + change).inspect(|new| *sum = *new));
        assert_eq!(in_use.max(), Some(32));
        let report = first.report("default", &[]);
        assert!(report.preemptions > 0 && report.lost_gpu_hours > 0.0 && report.waits.jobs == 700, "{report:?}");
        assert_eq!(report, second.report("default", &[]));
    }
}

#[test]
fn lending_fills_the_gpus_that_freezing_leaves_idle() {
    let (jobs, range) = (mixed(1), Some(ReplicaRange { min: 0, max: 32 }));
    let report =
        |mode| run_replay(&jobs, &format!("scheduling.surplus_while_waiting = '{mode}'"), range).report(mode, &[]);
    let (lend, freeze) = (report("lend"), report("freeze"));
    assert!(lend.allocation > Some(0.99) && freeze.allocation < Some(0.97), "{lend:?} {freeze:?}");
    assert!(lend.replicas_preempted > freeze.replicas_preempted);
}

#[test]
fn the_figures_of_a_small_trace_are_exact_and_jobs_that_never_fit_are_named() {
    let victim = TraceJob { preemptible: true, ..job("a", 0, 2 * HOUR, 32) };
    let cut_short = TraceJob { time_limit: Some(60), ..job("d", 4 * HOUR, HOUR, 1) };
    let jobs = [victim, job("b", HOUR, HOUR, 8), job("c", HOUR, 1, 40), cut_short];
    let report = run_replay(&jobs, "", None).report("default", &[]);
    assert_eq!((report.waits.jobs, report.waits.mean_wait, report.waits.max_wait), (3, 2400, 2 * HOUR));
    assert_eq!((report.preemptions, report.lost_gpu_hours, report.timed_out), (1, 32.0, 1));
    assert_eq!((report.multi_node_mean_wait, report.allocation), (Some(2 * HOUR), Some(0.8125)));
    let [not_run] = &report.not_run[..] else { panic!("{:?}", report.not_run) };
    assert!(not_run.id == "c-3600" && not_run.reason.contains("5 nodes"), "{not_run:?}");
}

#[test]
fn a_name_is_escaped_in_a_plot() {
    let jobs = [job("a", 0, 60, 1)];
    let svg = plot(&[("<script>&", &run_replay(&jobs, "", None))]);
    assert!(svg.contains("&lt;script&gt;&amp;") && !svg.contains("<script") && !svg.contains("NaN"), "{svg}");
}
