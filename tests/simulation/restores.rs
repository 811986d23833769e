//! An administrator who takes a backup, and later restores it while the nodes run on.

use std::rc::Rc;
use std::time::Duration;

use neap_coordinator::{Handle, Journal, StoredSnapshot};
use neap_scheduler::Scheduler;
use tokio::time::sleep;

use crate::coordinator::{self, Link};
use crate::users::ask_leader;
use crate::world::World;

/// The manual allows three quarters of `node_lost_after`. Some restores take longer, so that leases run out.
const MAX_OUTAGE_MS: u64 = 15_000;

pub async fn back_up_and_restore(world: &Rc<World>, length: Duration) {
    let restores = world.number(1..=2);
    let part = length.as_millis() as u64 / restores / 3;
    for _ in 0..restores {
        sleep(world.milliseconds(0..=part)).await;
        let known = world.history.borrow().accepted.clone();
        let take = async |handle: Handle| {
            handle.read(|stored| Ok(stored.journal.stamp(stored.scheduler.state().snapshot_for_backup()))).await
        };
        let backup = ask_leader(world, take).await.unwrap().encode();
        let archive = world.store.borrow().archive.clone();
        world.note("backup", format_args!("with {} jobs", known.len()));
        sleep(world.milliseconds(0..=if world.chance(0.3) { 50 } else { part })).await;

        world.store.borrow_mut().is_restoring = true;
        world.coordinators.iter().for_each(|coordinator| coordinator.service.kill());
        sleep(world.milliseconds(0..=MAX_OUTAGE_MS)).await;
        // Half of the restores are to an empty NATS, and half have `--replace`.
        world.store.borrow_mut().restart(world.chance(0.5), archive);
        world.history.borrow_mut().note_restore(known);
        loop {
            let StoredSnapshot { head, state, .. } = StoredSnapshot::read(&backup).unwrap();
            let (link, last) = (Link::new(world, 0), world.store.borrow().last());
            match Journal::restart_from(&link, last, head, Scheduler::from_snapshot(state)).await {
                Ok(()) => break,
                Err(error) => world.note("restore repeated", error),
            }
            sleep(Duration::from_secs(1)).await;
        }
        world.note("restore", "done");
        world.store.borrow_mut().is_restoring = false;
        (0..world.coordinators.len()).for_each(|at| coordinator::start(world, at));
    }
}
