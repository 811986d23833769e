//! The real engine, journal protocol, scheduler and agent logic, in virtual time, under seeded faults. The network, the
//! journal's store, the disks and the jobs' processes are simulated.
//!
//! `NEAP_SEEDS=0..100000` plays other seeds, and a single seed prints everything that happens. `scripts/break-rules`
//! shows that these checks can fail.

mod agent;
mod coordinator;
mod faults;
mod invariants;
mod machine;
mod users;
mod world;

use std::collections::BTreeMap;
use std::panic::catch_unwind;
use std::sync::Mutex;
use std::time::Duration;

use world::World;

const FAULT_PERIOD: Duration = Duration::from_secs(90);
/// What must happen in any few hundred seeds, or the checks have had nothing to check.
const REQUIRED_EVENTS: [&str; 13] = [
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
];

#[test]
fn promises_hold_under_every_fault() {
    let seeds = std::env::var("NEAP_SEEDS").unwrap_or("0..300".to_owned());
    let (first, end) = seeds.split_once("..").expect("NEAP_SEEDS is like 0..300");
    let seeds = first.parse::<u64>().unwrap()..end.parse().unwrap();
    let count = seeds.end - seeds.start;
    let (seeds, totals, failed) = (Mutex::new(seeds), Mutex::new(BTreeMap::new()), Mutex::new(None));
    let next = || seeds.lock().unwrap().next().filter(|_| failed.lock().unwrap().is_none());
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().unwrap().get() {
            scope.spawn(|| {
                while let Some(seed) = next() {
                    let Ok(counts) = catch_unwind(|| play(seed, count == 1)) else {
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
    for what in REQUIRED_EVENTS.iter().filter(|_| count >= 100) {
        assert!(totals.contains_key(what), "these seeds never had this: {what}");
    }
}

#[test]
fn a_seed_plays_the_same_each_time() {
    assert_eq!(play(1, false), play(1, false));
    assert_ne!(play(1, false), play(2, false));
}

/// Returns how often each thing happened.
fn play(seed: u64, is_verbose: bool) -> BTreeMap<&'static str, u64> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_time().start_paused(true).build().unwrap();
    tokio::task::LocalSet::new().block_on(&runtime, async {
        let world = World::new(seed, is_verbose);
        (0..world.coordinators.len()).for_each(|at| coordinator::start(&world, at));
        (0..world.machines.len()).for_each(|at| agent::start(&world, at));
        users::set_policy(&world).await;
        let scenario = async {
            tokio::join!(biased; users::work(&world, FAULT_PERIOD), faults::inject(&world, FAULT_PERIOD));
            invariants::check_convergence(&world).await;
        };
        tokio::select! {
            biased;
            () = world.watch_for_panics() => {}
            () = scenario => {}
        }
        world.counts.take()
    })
}
