//! Plays random clusters, policies and jobs, and checks the invariants after every step.
//!
//! `NEAP_SEEDS=0..20000` plays other seeds, and a single seed prints its events. `scripts/break-rules` shows that these
//! checks can fail.

mod cluster_view;
mod fractions;
mod gates;
mod inputs;
mod invariants;
mod models;
mod plans;
mod sharing;
mod starvation;

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use fastrand::Rng;
use invariants::Checker;

use crate::world::World;

const STEPS: usize = 200;

/// How often each situation that the checks are about has come up.
type Seen = BTreeMap<&'static str, u64>;

#[test]
fn invariants_hold_after_every_step() {
    let seen = play_seeds(usize::MAX, play);
    assert!(seen.values().all(|&count| count > 0), "these seeds left some checks nothing to check");
}

#[test]
fn shares_and_instances_are_never_given_twice() {
    let seen = play_seeds(30, fractions::play);
    assert!(seen.len() == 5 && seen.values().all(|&count| count > 0), "these seeds left some checks nothing to check");
}

#[test]
fn guarantees_hold_beside_idle_jobs_borrowers_budgets_and_reservations() {
    let checked = play_seeds(40, sharing::play).values().filter(|&&count| count > 0).count();
    assert_eq!(checked, sharing::SITUATIONS, "these seeds left some checks nothing to check");
}

#[test]
fn nobody_is_starved() {
    play_seeds(usize::MAX, |seed, _| starvation::play(seed));
}

/// Plays the seeds in `NEAP_SEEDS`, or else the first `most` of the usual ones.
fn play_seeds(most: usize, play: fn(u64, &mut Seen)) -> Seen {
    let mut seen = Seen::new();
    for seed in seeds().take(if std::env::var_os("NEAP_SEEDS").is_some() { usize::MAX } else { most }) {
        let played = catch_unwind(AssertUnwindSafe(|| play(seed, &mut seen)));
        assert!(played.is_ok(), "play it again with NEAP_SEEDS={seed}..{}", seed + 1);
    }
    println!("checked {seen:?}");
    seen
}

fn count(seen: &mut Seen, what: &'static str, has_happened: bool) {
    *seen.entry(what).or_default() += u64::from(has_happened);
}

fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("NEAP_SEEDS").unwrap_or("0..200".to_owned());
    let (first, end) = seeds.split_once("..").expect("NEAP_SEEDS is like 0..200");
    first.parse().unwrap()..end.parse().unwrap()
}

fn play(seed: u64, seen: &mut Seen) {
    let (mut random, mut world, mut checker) = (Rng::with_seed(seed), World::default(), Checker::default());
    for _ in 0..random.usize(1..=5) {
        inputs::add_node(&mut world, &mut random);
    }
    inputs::set_policy(&mut world, &mut random);
    let events = world.commit();
    checker.after_step(&world, &events);
    for _ in 0..STEPS {
        inputs::make_batch(&mut world, &mut random);
        let events = world.commit();
        if seeds().count() == 1 {
            events.iter().for_each(|event| println!("{} {event:?}", world.now.0));
        }
        checker.after_step(&world, &events);
    }
    checker.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
}
