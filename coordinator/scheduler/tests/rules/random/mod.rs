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

#[test]
fn invariants_hold_after_every_step() {
    let mut seen: BTreeMap<&str, u64> = BTreeMap::new();
    for seed in seeds() {
        let mut checker = Checker::default();
        let played = catch_unwind(AssertUnwindSafe(|| play(seed, &mut checker)));
        assert!(played.is_ok(), "play it again with NEAP_SEEDS={seed}..{}", seed + 1);
        checker.seen.into_iter().for_each(|(what, count)| *seen.entry(what).or_default() += count);
    }
    println!("checked {seen:?}");
    assert!(seen.values().all(|&count| count > 0), "these seeds left some checks nothing to check");
}

#[test]
fn shares_and_instances_are_never_given_twice() {
    let mut seen = fractions::Seen::new();
    for seed in seeds().take(if std::env::var_os("NEAP_SEEDS").is_some() { usize::MAX } else { 30 }) {
        let played = catch_unwind(AssertUnwindSafe(|| fractions::play(seed, &mut seen)));
        assert!(played.is_ok(), "play it again with NEAP_SEEDS={seed}..{}", seed + 1);
    }
    println!("checked {seen:?}");
    assert!(seen.len() == 5 && seen.values().all(|&count| count > 0), "these seeds left some checks nothing to check");
}

#[test]
fn guarantees_hold_beside_idle_jobs_borrowers_budgets_and_reservations() {
    let mut seen = fractions::Seen::new();
    for seed in seeds().take(if std::env::var_os("NEAP_SEEDS").is_some() { usize::MAX } else { 40 }) {
        let played = catch_unwind(AssertUnwindSafe(|| sharing::play(seed, &mut seen)));
        assert!(played.is_ok(), "play it again with NEAP_SEEDS={seed}..{}", seed + 1);
    }
    println!("checked {seen:?}");
    let checked = seen.values().filter(|&&count| count > 0).count();
    assert_eq!(checked, sharing::SITUATIONS, "these seeds left some checks nothing to check");
}

#[test]
fn nobody_is_starved() {
    for seed in seeds() {
        assert!(catch_unwind(|| starvation::play(seed)).is_ok(), "play it again with NEAP_SEEDS={seed}..{}", seed + 1);
    }
}

fn seeds() -> std::ops::Range<u64> {
    let seeds = std::env::var("NEAP_SEEDS").unwrap_or("0..200".to_owned());
    let (first, end) = seeds.split_once("..").expect("NEAP_SEEDS is like 0..200");
    first.parse().unwrap()..end.parse().unwrap()
}

fn play(seed: u64, checker: &mut Checker) {
    let (mut random, mut world) = (Rng::with_seed(seed), World::default());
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
}
