//! One user's jobs that each ask for a different memory and time, of which a round sees only some.

use std::collections::BTreeMap;

use neap_policy::Policy;
use neap_scheduler::view;
use neap_spec::exit::ExitCause;
use neap_spec::ids::JobId;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;

use crate::world::{World, exit};

const JOBS: u64 = 120;
const MEMORY: u64 = 1000 << 20;

fn states(world: &World) -> BTreeMap<JobId, JobState> {
    view::job_views(world.scheduler.state(), false).into_iter().map(|job| (job.id, job.state)).collect()
}

/// Runs the jobs to their ends, with restarts on the way. `check` gets the memory of each waiting job, by its state, and
/// the node's free memory.
fn play(policy: &str, check: impl Fn(&[(JobState, u64)], u64)) {
    for seed in 0..4 {
        let (mut world, mut random) = (World::default(), fastrand::Rng::with_seed(seed));
        let node = world.add_node(&[], 64, MEMORY);
        world.scheduler.set_policy(Policy::parse(policy).unwrap());
        world.settle(|_| false);
        let (mut memories, mut most_deferred) = (BTreeMap::new(), 0);
        while (memories.len() as u64) < JOBS || !states(&world).is_empty() {
            if (memories.len() as u64) < JOBS && random.u8(..5) > 0 {
                let (memory, time) = (random.u64(100..400) << 20, format!("{}m", random.u32(10..1000)));
                let command = Some(vec!["true".into()]);
                let job = JobRequest { memory_bytes: Some(memory), time: Some(time), command, ..JobRequest::default() };
                memories.insert(world.scheduler.submit("workflow", job).unwrap(), memory);
            } else if let Some(&task) = world.nodes[&node].processes.keys().next() {
                world.nodes.get_mut(&node).unwrap().end(task, exit(ExitCause::Exited, 0));
            }
            world.commit();
            world.settle(|_| false);
            world.scheduler.check().unwrap();
            let now = states(&world);
            let (running, waiting): (Vec<_>, Vec<_>) = now
                .iter()
                .map(|(job, &state)| (state, memories[job]))
                .partition(|(state, _)| *state == JobState::Running);
            assert!(waiting.is_empty() || !running.is_empty());
            check(&waiting, MEMORY - running.iter().map(|(_, memory)| memory).sum::<u64>());
            let counts = view::count_jobs(world.scheduler.state());
            assert_eq!(counts[&JobState::Held] + counts[&JobState::Queued], waiting.len() as u64);
            if random.u8(..20) == 0 {
                let is_deferred =
                    |job: &&JobId| world.scheduler.explain(**job).reasons.iter().any(|it| it.code == "deferred");
                let deferred = now.keys().filter(is_deferred).count();
                assert!(!now.keys().take(32).any(|job| is_deferred(&job)), "one of the oldest is deferred");
                most_deferred = most_deferred.max(deferred);
                world.restart(random.bool());
                assert_eq!(states(&world), now);
            }
        }
        assert!(most_deferred > 10, "seed {seed} deferred only {most_deferred}");
    }
}

#[test]
fn no_job_waits_while_it_has_room() {
    play("", |waiting, free| {
        assert!(waiting.iter().all(|&(state, memory)| state == JobState::Queued && memory > free))
    });
}

#[test]
fn all_are_held_at_a_limit() {
    play("[defaults]\nmax_running_jobs = 2", |waiting, _| {
        assert!(waiting.iter().all(|&(state, _)| state == JobState::Held))
    });
}
