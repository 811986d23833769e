//! With many users, the scheduler caches the order of its candidates. `why` never does, so it is the reference here.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_policy::Policy;
use neap_scheduler::view;
use neap_spec::exit::ExitCause;
use neap_spec::ids::JobId;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;

use crate::world::{World, exit};

/// The minute at which the job with the reservation is to start.
const RESERVED_MINUTE: u64 = 100;

fn submit(world: &mut World, user: &str, gpus: u32, minutes: u64, nice: u32) -> JobId {
    let (gpus, time, command) = (Some(gpus), Some(format!("{minutes}m")), vec!["true".into()]);
    let job = world
        .scheduler
        .submit(user, JobRequest { gpus, time, nice: Some(nice), command: Some(command), ..JobRequest::default() })
        .unwrap();
    world.commit();
    world.settle(|_| false);
    job
}

#[test]
fn among_many_users_the_highest_priority_job_that_can_backfill_starts_next() {
    let mut backfills = 0;
    for seed in 0..20 {
        let (mut world, mut random) = (World::default(), fastrand::Rng::with_seed(seed));
        let node = world.add_node(&["H100"; 2], 64, 0);
        world.scheduler.set_policy(Policy::parse("[scheduling]\nreserve_after = '0s'").unwrap());
        world.settle(|_| false);
        let (blocker, _) = (submit(&mut world, "first", 1, RESERVED_MINUTE, 0), submit(&mut world, "first", 1, 50, 0));
        submit(&mut world, "large", 2, 10, 0);
        let mut waiting = BTreeMap::new();
        for user in 0..60 {
            let minutes = random.u64(10..200);
            waiting.insert(submit(&mut world, &format!("user-{user}"), 1, minutes, random.u32(..3000)), minutes);
        }
        loop {
            // Most choices come at the same instant as the last, and so use the cached order.
            world.pass_time(Duration::from_secs(if random.u8(..3) == 0 { 300 } else { 0 }));
            let priority = |job: &JobId| world.scheduler.explain(*job).standing.unwrap().priority;
            let mut short: Vec<JobId> = waiting.keys().copied().collect();
            short.retain(|job| world.now.0 / 60_000 + waiting[job] <= RESERVED_MINUTE);
            short.sort_by(|one, other| priority(one).total_cmp(&priority(other)));
            if let Some(highest) = short.pop_if(|_| random.bool()) {
                world.scheduler.cancel(highest).unwrap();
                waiting.remove(&highest);
            }
            let running = world.nodes.get_mut(&node).unwrap();
            let (&task, _) = running.processes.iter().find(|(_, each)| each.assignment.job != blocker).unwrap();
            running.end(task, exit(ExitCause::Exited, 0));
            world.settle(|_| false);
            world.scheduler.check().unwrap();
            let has_started = |job: &JobId| view::job_view(world.scheduler.state(), *job).state == JobState::Running;
            let started = waiting.keys().copied().find(has_started);
            assert_eq!(started, short.pop(), "seed {seed}");
            let Some(started) = started else { break };
            waiting.remove(&started);
            backfills += 1;
        }
    }
    assert!(backfills > 100, "only {backfills} choices were checked");
}
