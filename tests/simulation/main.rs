//! The real engine, journal protocol, scheduler, agent logic and gateway, in virtual time, under seeded faults. The
//! network, the journal's store, the disks and the jobs' processes are simulated.
//!
//! `NEAP_SEEDS=0..100000` plays other seeds, and a single seed prints everything that happens. `scripts/break-rules`
//! shows that these checks can fail.

mod agent;
mod callers;
mod coordinator;
mod faults;
mod gateway;
mod invariants;
mod machine;
mod replica;
mod replies;
mod restores;
mod users;
mod world;

use std::collections::BTreeMap;
use std::panic::{self, catch_unwind};
use std::sync::{Arc, Mutex, Once};
use std::time::Duration;

use tokio::sync::Notify;
use world::{Scenario, World};

const PERIOD: Duration = Duration::from_secs(90);
/// What must happen in any few hundred seeds, or the checks have had nothing to check.
const JOB_EVENTS: [&str; 14] = [
    "takeover",
    "append stored, reply lost",
    "append refused, overtaken",
    "append refused, full",
    "purge",
    "reboot",
    "request repeated",
    "task stopped",
    "task out of lease",
    "task written off",
    "job run again",
    "job archived",
    "large job started",
    "share started beside another",
];

const SERVING_EVENTS: [&str; 6] = [
    "reply handed over",
    "reply outlived its replica",
    "reply lost with its gateway",
    "model updated",
    "replica sick",
    "takeover",
];

const RESTORE_EVENTS: [&str; 5] = ["restore", "job forgotten", "job in doubt", "job kept", "reboot"];

thread_local! {
    /// Tokio swallows a task's panic, so a hook reports it. Each seed is played on one thread.
    static PANICKED: Arc<Notify> = Arc::default();
}

#[test]
fn promises_hold_under_every_fault() {
    play_seeds(Scenario::Jobs, "0..300", &JOB_EVENTS);
}

#[test]
fn no_reply_is_cut_or_changed() {
    play_seeds(Scenario::Serving, "0..36", &SERVING_EVENTS);
}

#[test]
fn a_restore_runs_nothing_twice() {
    play_seeds(Scenario::Restores, "0..60", &RESTORE_EVENTS);
}

fn play_seeds(scenario: Scenario, default_seeds: &str, required_events: &[&str]) {
    let seeds = std::env::var("NEAP_SEEDS").unwrap_or(default_seeds.to_owned());
    let seeds_are_default = seeds == default_seeds;
    let (first, end) = seeds.split_once("..").expect("NEAP_SEEDS is like 0..300");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let count = seeds.end - seeds.start;
    let (seeds, totals, failed) = (Mutex::new(seeds), Mutex::new(BTreeMap::new()), Mutex::new(None));
    let next = || seeds.lock().unwrap().next().filter(|_| failed.lock().unwrap().is_none());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let Ok(counts) = catch_unwind(|| play(scenario, seed, count == 1)) else {
                        failed.lock().unwrap().get_or_insert(seed);
                        return;
                    };
                    let mut totals = totals.lock().unwrap();
                    counts.into_iter().for_each(|(what, count)| *totals.entry(what).or_insert(0) += count);
                }
            });
        }
    });
    if let Some(seed) = failed.into_inner().unwrap() {
        panic!("play it again with NEAP_SEEDS={seed}..{}", seed + 1);
    }
    let totals = totals.into_inner().unwrap();
    println!("{count} seeds: {totals:#?}");
    for what in required_events.iter().filter(|_| count >= 100 || seeds_are_default) {
        assert!(totals.contains_key(what), "these seeds never had this: {what}");
    }
}

#[test]
fn a_seed_plays_the_same_each_time() {
    for scenario in [Scenario::Jobs, Scenario::Serving, Scenario::Restores] {
        let first = play(scenario, 1, false);
        assert_eq!(first, play(scenario, 1, false));
        assert_ne!(first, play(scenario, 2, false));
    }
}

/// Returns how often each thing happened.
fn play(scenario: Scenario, seed: u64, is_verbose: bool) -> BTreeMap<&'static str, u64> {
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let print = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            print(panic);
            PANICKED.with(|panicked| panicked.notify_one());
        }));
    });
    let panicked = PANICKED.with(Arc::clone);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let world = World::new(scenario, seed, is_verbose);
        (0..world.coordinators.len()).for_each(|at| coordinator::start(&world, at));
        (0..world.machines.len()).for_each(|at| agent::start(&world, at));
        (0..world.gateways.len()).for_each(|at| gateway::start(&world, at));
        // Without faults, squeezes and updates alone must cut nothing.
        let fault_period =
            if scenario == Scenario::Serving && seed.is_multiple_of(3) { Duration::ZERO } else { PERIOD };
        let story = async {
            users::set_policy(&world).await;
            let models = callers::serve_models(&world).await;
            let (jobs, calls) = (users::work(&world, PERIOD), callers::work(&world, &models, PERIOD));
            let restores = async {
                if scenario == Scenario::Restores {
                    restores::back_up_and_restore(&world, PERIOD).await;
                }
            };
            tokio::join!(biased; jobs, calls, restores, faults::inject(&world, fault_period));
            invariants::check_convergence(&world).await;
        };
        tokio::select! {
            biased;
            () = panicked.notified() => panic!("a simulated service has panicked"),
            () = story => {}
        }
        world.counts.take()
    })
}
