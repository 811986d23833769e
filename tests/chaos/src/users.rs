//! The stream of jobs. A command that fails is not repeated: what the client does by itself is under test.

use std::process::Output;
use std::thread::{scope, sleep};
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;

use crate::cluster::Cluster;
use crate::steps::GPUS_PER_NODE;

/// One job in this many works in steps.
const STEPS_EVERY: usize = 8;

pub struct Submit {
    pub name: String,
    pub is_followed: bool,
    pub output: Output,
}

pub fn submit_jobs(cluster: &Cluster, mut random: Rng, end: Instant) -> Result<Vec<Submit>> {
    let program = std::env::current_exe()?;
    let command = |flags: String, verb: &str, name: &str, user: &str, milliseconds: u64| {
        let mut command = cluster.neap(&format!("{flags} --user {user} --grace 2s --notify end --"));
        command.arg(&program).args([verb, name, user, &milliseconds.to_string()]);
        command
    };
    scope(|scope| {
        let mut clients = Vec::new();
        while Instant::now() < end {
            let (name, user) = (format!("job-{}", clients.len()), ["ada", "bo", "cy"][random.usize(..3)]);
            // Only jobs with `--requeue` run long, since only they are promised to survive a lost node.
            let (kind, max_milliseconds) = match random.u8(..20) {
                0 => ("--requeue", 40_000),
                1..6 => ("--requeue", 4_000),
                6..9 => ("--preemptible", 4_000),
                _ => ("", 3_000),
            };
            let is_followed = random.u8(..6) == 0;
            let start = format!("{} --name {name}", if is_followed { "run" } else { "submit" });
            let mut command = if clients.len() % STEPS_EVERY == 0 {
                let flags = format!("{start} -g {GPUS_PER_NODE} --nodes {} --run-on first --requeue", random.u8(1..=2));
                command(flags, "steps", &name, user, random.u64(..4_000))
            } else {
                let flags = format!("{start} -g {} {kind}", random.u8(1..=2));
                command(flags, "job", &name, user, random.u64(..max_milliseconds))
            };
            clients.push(scope.spawn(move || Ok(Submit { name, is_followed, output: command.output()? })));
            sleep(Duration::from_millis(random.u64(..1_200)));
        }
        clients.into_iter().map(|client| client.join().expect("a client does not panic")).collect()
    })
}
