//! Random faults, and then time for them all to end.

use std::rc::Rc;
use std::time::Duration;

use tokio::task::spawn_local;
use tokio::time::{Instant, sleep};

use crate::replica::{self, Flaw};
use crate::world::World;
use crate::{agent, coordinator, gateway};

/// Longer than `node_lost_after`, so that some outages are written off and some are not.
const MAX_FAULT: Duration = Duration::from_secs(30);

pub async fn inject(world: &Rc<World>, length: Duration) {
    let (end, longest_pause) = (Instant::now() + length, world.number(1_500..=12_000));
    while Instant::now() < end {
        sleep(world.milliseconds(0..=longest_pause)).await;
        // A short extra delay often puts the fault in the middle of an exchange.
        sleep(world.milliseconds(0..=20)).await;
        let length = world.milliseconds(0..=if world.chance(0.4) { MAX_FAULT.as_millis() as u64 } else { 5_000 });
        match if world.gateways.is_empty() { 0 } else { world.number(0..=5) } {
            0..=2 => hit_cluster(world, length),
            3 => hit_gateway(world, length),
            _ => hit_replica(world),
        }
    }
    set_fault_rate(world, 0.0);
    sleep(MAX_FAULT + Duration::from_secs(1)).await;
}

fn hit_replica(world: &World) {
    let replicas: Vec<_> = replica::all(world).into_iter().filter(|replica| replica.flaw.get().is_none()).collect();
    let Some(replica) = replicas.get(world.index(replicas.len().max(1))) else { return };
    let flaw = [None, None, Some(Flaw::Errs), Some(Flaw::Hangs)][world.index(4)];
    world.note(
        if flaw.is_some() { "replica sick" } else { "replica killed" },
        format_args!("{} {flaw:?}", replica.task),
    );
    match flaw {
        Some(_) => replica.flaw.set(flaw),
        None => replica.crash(world),
    }
}

fn hit_gateway(world: &Rc<World>, length: Duration) {
    let at = world.index(world.gateways.len());
    let (service, note) = (&world.gateways[at].service, |what| world.note(what, format_args!("g{at} for {length:?}")));
    world.note_trouble(length);
    match world.number(0..=2) {
        0 if service.is_running() => {
            note("gateway killed");
            service.kill();
            later(world, length / 4, move |world| gateway::start(world, at));
        }
        1 => {
            note("gateway frozen");
            service.frozen.set(length);
        }
        _ => {
            note("gateway cut off from NATS");
            service.cut_off.set(length);
        }
    }
}

fn hit_cluster(world: &Rc<World>, length: Duration) {
    world.note_trouble(length);
    let (c, n) = (world.index(world.coordinators.len()), world.index(world.machines.len()));
    let (coordinator, machine) = (&world.coordinators[c], &world.machines[n]);
    let note = |what, whom: String| world.note(what, format_args!("{whom} for {length:?}"));
    let (on_coordinator, on_machine) = (|what| note(what, format!("c{c}")), |what| note(what, format!("n{n}")));
    match world.number(0..=15) {
        0 | 1 if coordinator.service.is_running() => {
            on_coordinator("coordinator killed");
            coordinator.service.kill();
            later(world, length, move |world| coordinator::start(world, c));
        }
        2 | 3 => {
            on_coordinator("coordinator frozen");
            coordinator.service.frozen.set(length);
        }
        4 => {
            on_coordinator("coordinator cut off");
            coordinator.service.cut_off.set(length);
        }
        5 => {
            on_coordinator("clock set");
            coordinator.clock_error.set(world.number(0..=86_400_000));
        }
        kind @ (6 | 7) if machine.agent.is_running() => {
            on_machine(if kind == 6 { "agent killed" } else { "reboot" });
            if kind == 6 {
                machine.agent.kill()
            } else {
                machine.reboot(world)
            }
            later(world, length, move |world| agent::start(world, n));
        }
        8 => {
            on_machine("agent frozen");
            machine.agent.frozen.set(length);
        }
        9 | 10 => {
            on_machine("node cut off");
            machine.agent.cut_off.set(length);
        }
        // Only one node is ever sick, because a job that fails on three is itself blamed.
        11 => {
            note("node sick", "n0".into());
            let sick = &world.machines[0];
            if world.chance(0.5) { &sick.disk_full } else { &sick.fails_launches }.set(length);
        }
        12 => {
            note("NATS down", "all".into());
            world.store.borrow().down.set(length / 2);
        }
        13 => {
            note("NATS full", "all".into());
            world.store.borrow().full.set(length);
        }
        _ => {
            set_fault_rate(world, [0.0, 0.002, 0.01, 0.03, 0.1][world.index(5)]);
            world.note("network fault rate", world.fault_rate.get());
        }
    }
}

fn set_fault_rate(world: &World, rate: f64) {
    if world.fault_rate.replace(rate) > 0.0 {
        world.note_trouble(Duration::ZERO);
    }
}

fn later(world: &Rc<World>, delay: Duration, act: impl FnOnce(&Rc<World>) + 'static) {
    let shared = world.clone();
    spawn_local(async move {
        sleep(delay).await;
        act(&shared);
    });
}
