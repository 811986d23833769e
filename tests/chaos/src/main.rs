//! Three NATS servers, two coordinators, five agents and two gateways, each in a network namespace, under jobs, calls to
//! a model, and faults.
//!
//! `chaos SECONDS [SEED]` uses the `neap` and `nats-server-current` beside it. The GPUs are simulated.

mod callers;
mod cluster;
mod faults;
mod job;
mod replica;
mod sharing;
mod steps;
mod users;
mod verify;

use std::os::unix::process::CommandExt;
use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cluster::Cluster;
use fastrand::Rng;
use job::{MODEL, Worker};

/// A run needs a fault at least this often on average: 100 in ten minutes.
const SECONDS_PER_FAULT: u64 = 6;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let number = |text: &str| text.parse::<u64>().with_context(|| format!("{text:?} is not a whole number"));
    let length = |milliseconds| number(milliseconds).map(Duration::from_millis);
    let (seconds, seed) = match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["job", name, user, milliseconds] => return job::run(name, user, length(milliseconds)?, Worker::Command),
        ["steps", name, user, milliseconds] => return job::run(name, user, length(milliseconds)?, Worker::Steps),
        ["replica", version] => return job::run(MODEL, MODEL, Duration::ZERO, Worker::Server(version.parse()?)),
        ["step", name, milliseconds] => return steps::run_process(name, length(milliseconds)?),
        [seconds] => (number(seconds)?, fastrand::u64(..1_000_000)),
        [seconds, seed] => (number(seconds)?, number(seed)?),
        _ => bail!("usage: chaos SECONDS [SEED]"),
    };
    if std::process::id() != 1 {
        // As the first process of new namespaces, it cannot touch the host's network, nor leave anything behind.
        let mut unshare = Command::new("unshare");
        unshare.args((!nix::unistd::geteuid().is_root()).then_some("--map-root-user"));
        unshare.args(["--net", "--pid", "--mount-proc", "--kill-child"]).arg(std::env::current_exe()?);
        return Err(unshare.args([seconds, seed].map(|number| number.to_string())).exec())
            .context("cannot run unshare");
    }
    let cluster = Cluster::start()?;
    println!("seed {seed}; the logs and records are in {}", cluster.folder.display());
    faults::time_takeovers(&cluster, 1 + seconds / 150)?;
    sharing::set_up(&cluster)?;
    callers::serve_model(&cluster)?;

    let end = Instant::now() + Duration::from_secs(seconds);
    let (outages, submits, calls) = std::thread::scope(|scope| {
        let users = scope.spawn(|| users::submit_jobs(&cluster, Rng::with_seed(seed), end));
        let callers = scope.spawn(|| callers::call_model(&cluster, Rng::with_seed(seed + 1), end));
        let outages = faults::inject(&cluster, Rng::with_seed(!seed), end);
        (outages, users.join().expect("the users do not panic"), callers.join().expect("the callers do not panic"))
    });
    let outages = outages?;
    println!("{} faults in {seconds} s", outages.len());
    ensure!(outages.len() as u64 >= seconds / SECONDS_PER_FAULT, "too few faults to prove anything");
    verify::verify(&cluster, &submits?, &calls?, &outages)?;
    println!("no job was lost or doubled, and no reply was changed, or cut without cause");
    Ok(())
}
