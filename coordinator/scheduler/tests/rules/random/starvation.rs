//! No job starves: under a seeded load that never lets up, a job starts within a few run times.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use fastrand::Rng;
use neap_policy::Policy;
use neap_spec::exit::ExitCause;
use neap_spec::ids::JobId;
use neap_spec::request::JobRequest;
use neap_spec::units::Time;

use crate::world::{World, exit};

const MINUTE: u64 = 60_000;
const HOUR: u64 = 60 * MINUTE;
/// An hour until the job may reserve nodes, and then a few run times of 48 to 72 minutes.
const MAX_WAIT: u64 = 5 * HOUR;
/// Where run times vary, running jobs are expected to last longer, and so more is backfilled.
const MAX_WAIT_WITH_CRASHES: u64 = 10 * HOUR;
/// The period in which the watched job may arrive. It reaches past `overdue_after`.
const ARRIVALS: u64 = 10 * HOUR;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Load {
    /// Small jobs of several users, for nine tenths of the GPUs.
    Stream,
    /// One user's backlog: an array, jobs of mixed sizes, or jobs without GPUs.
    Array,
    Mixed,
    Cores,
    /// A job for the whole cluster, behind one that runs for days.
    Stuck,
}

struct Cluster {
    world: World,
    random: Rng,
    has_limits: bool,
    is_preemptible: bool,
    /// Whether a fifth of the jobs end within minutes.
    has_crashes: bool,
    /// A job that outlasts the test.
    endless: Option<JobId>,
    ends: BTreeMap<JobId, Time>,
    started: BTreeSet<JobId>,
}

pub fn play(seed: u64) {
    let mut random = Rng::with_seed(seed);
    let (nodes, gpus) = (random.u32(2..=3), random.u32(2..=4));
    let load = [Load::Stream, Load::Array, Load::Mixed, Load::Cores, Load::Stuck][seed as usize % 5];
    let (has_limits, is_preemptible) = (random.bool(), random.u8(..3) == 0);
    let (world, ends, started) = Default::default();
    let has_crashes = seed % 4 == 3;
    let max_wait = if has_crashes { MAX_WAIT_WITH_CRASHES } else { MAX_WAIT };
    let mut cluster = Cluster { world, random, has_limits, is_preemptible, has_crashes, endless: None, ends, started };
    for _ in 0..nodes {
        cluster.world.add_node(&vec!["H100"; gpus as usize], gpus, 0);
    }
    cluster.world.scheduler.set_policy(Policy::parse("priority.overdue_after = '6h'").unwrap());
    cluster.world.settle(|_| false);
    cluster.begin(load, nodes, gpus);

    // It takes a while to see that a job without a time limit will be long.
    let earliest = if load == Load::Stuck { 16 * HOUR } else { HOUR };
    let arrival = Time(earliest + cluster.random.u64(..ARRIVALS));
    let most_nodes = if load == Load::Stuck { nodes - 1 } else { nodes };
    let size = (cluster.random.u32(1..=most_nodes), cluster.random.u32(1..=gpus));
    let (mut watched, mut next_small) = (None, Time(0));
    while watched.is_none_or(|job| !cluster.started.contains(&job)) {
        let now = cluster.world.now;
        assert!(now.0 <= arrival.0 + max_wait, "a job is starved: {size:?} nodes and GPUs, under {load:?}");
        if matches!(load, Load::Stream | Load::Stuck) && now >= next_small {
            let user = format!("user-{}", cluster.random.u8(..3));
            cluster.submit(&user, (1, 1), None);
            next_small.0 += HOUR * 10 / 9 / u64::from(nodes * gpus - u32::from(load == Load::Stuck));
        }
        if watched.is_none() && now >= arrival {
            watched = Some(cluster.submit("patient", size, None));
        }
        cluster.pass_minutes(4);
    }
    cluster.world.scheduler.check().unwrap();
}

impl Cluster {
    fn begin(&mut self, load: Load, nodes: u32, gpus: u32) {
        let backlog = nodes * gpus * 24;
        match load {
            Load::Stream => {}
            Load::Array => _ = self.submit("sweeper", (1, 1), Some(backlog)),
            Load::Cores => _ = self.submit("sweeper", (1, 0), Some(backlog)),
            Load::Mixed => (0..backlog / 2).for_each(|_| {
                let size = (self.random.u32(1..=2), self.random.u32(1..=gpus));
                self.submit("sweeper", size, None);
            }),
            Load::Stuck => {
                self.endless = Some(JobId(1));
                assert_eq!(Some(self.submit("slow", (1, 1), None)), self.endless);
                self.submit("greedy", (nodes, gpus), None);
            }
        }
    }

    fn submit(&mut self, user: &str, (nodes, gpus): (u32, u32), elements: Option<u32>) -> JobId {
        let submission = JobRequest {
            nodes: Some(nodes),
            gpus: Some(gpus),
            array: elements.map(|count| format!("1-{count}")),
            time: self.has_limits.then(|| if user == "slow" { "14d" } else { "80m" }.to_owned()),
            preemptible: Some(self.is_preemptible),
            command: Some(vec!["work".into()]),
            ..JobRequest::default()
        };
        self.world.scheduler.submit(user, submission).unwrap()
    }

    fn pass_minutes(&mut self, minutes: u64) {
        let (now, world) = (self.world.now, &mut self.world);
        for node in world.nodes.values_mut() {
            let over = node
                .processes
                .iter()
                .filter(|(_, each)| self.ends.get(&each.assignment.job).is_some_and(|&end| end <= now));
            over.map(|(&task, _)| task)
                .collect::<Vec<_>>()
                .into_iter()
                .for_each(|task| node.end(task, exit(ExitCause::Exited, 0)));
        }
        world.settle(|_| false);
        for job in world.starts.drain(..).filter(|&job| self.started.insert(job) && Some(job) != self.endless) {
            let minutes = if self.has_crashes && self.random.u8(..5) == 0 { 4 } else { self.random.u64(48..=72) };
            self.ends.insert(job, Time(now.0 + minutes * MINUTE));
        }
        world.pass_time(Duration::from_secs(minutes * 60));
    }
}
