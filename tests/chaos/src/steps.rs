//! Jobs that do their work in steps, with their own credential. More steps ask for a GPU than the job has.

use std::collections::BTreeSet;
use std::env;
use std::fs::{self, File};
use std::process::{Command, Stdio};
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use neap_protocol::api::JobDetail;
use neap_spec::states::JobState;

use crate::cluster::NODE_LOST_AFTER;
use crate::faults::Outage;
use crate::job::{Event, Record, record};

pub const GPUS_PER_NODE: usize = 2;
const STEPS: usize = GPUS_PER_NODE + 1;
/// How long the process that each step leaves behind would sleep, by which it is also recognised.
const LEFTOVER_SECONDS: &str = "86399";

/// Starts the steps side by side, each on all of the job's nodes, and waits for them.
pub fn run_all(name: &str, length: Duration) -> Result<()> {
    let own = env::current_exe()?;
    let start = |_| {
        let mut neap = Command::new(own.with_file_name("neap"));
        neap.env_remove("NEAP_URL").env_remove("NEAP_TOKEN").args(["step", "--gpus", "1", "--"]);
        neap.arg(&own).args(["step", name, &length.as_millis().to_string()]);
        neap.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    };
    let nodes = env::var("NEAP_NODES")?.parse()?;
    for step in (0..STEPS).map(start).collect::<Result<Vec<_>, _>>()? {
        let ended = step.wait_with_output()?;
        if !ended.status.success() || ended.stdout != b"worked\n".repeat(nodes) {
            record(name, Event::StepFailed(format!("{ended:?}")))?;
            // A step rightly fails when its job is being stopped, which this process may be the last to learn.
            std::thread::sleep(2 * NODE_LOST_AFTER);
            bail!("a step failed");
        }
    }
    Ok(())
}

/// One process of a step. It leaves a child with its GPU's lock, so the GPU's next user notices if that survives.
pub fn run_process(name: &str, length: Duration) -> Result<()> {
    let (step, node, gpu) =
        (env::var("NEAP_STEP")?.parse()?, env::var("NEAP_NODE")?, env::var("CUDA_VISIBLE_DEVICES")?);
    record(name, Event::StepStarted(step))?;
    let lock = File::create(format!("locks/{node}-gpu-{gpu}.0"))?;
    if lock.try_lock().is_err() || gpu.parse::<u32>().is_err() {
        record(name, Event::Violation(format!("step {step} does not have GPU {gpu:?} to itself")))?;
    }
    let mut leftover = Command::new("setsid");
    leftover.args(["--fork", "sleep", LEFTOVER_SECONDS]).stdin(lock).stdout(Stdio::null()).stderr(Stdio::null());
    ensure!(leftover.status()?.success(), "cannot leave a process behind");
    std::thread::sleep(length);
    println!("worked");
    record(name, Event::StepFinished(step))
}

pub fn check_job(JobDetail { job, steps, .. }: &JobDetail, records: &[&Record]) -> Result<()> {
    let mut started = BTreeSet::new();
    for record in records {
        let Event::StepStarted(id) = record.event else { continue };
        ensure!(started.insert((id, &record.node)), "a step of {} was started twice: {records:?}", job.name);
        let is_shown = steps.iter().any(|step| step.id == id && step.attempt == record.attempt);
        ensure!(is_shown, "{record:?} is not among {steps:?}");
    }
    ensure!(steps.iter().all(|step| step.finished_at.is_some()), "{} is over, and has {steps:?}", job.name);
    let has_failed = |record: &&Record| matches!(record.event, Event::StepFailed(_)) && record.attempt == job.attempt;
    ensure!(job.state != JobState::Succeeded || !records.iter().any(has_failed), "{records:?}");
    Ok(())
}

/// Checks that no step has left anything, once every job is over, and prints what the steps went through.
pub fn check_all(records: &[Record], outages: &[Outage]) -> Result<()> {
    for process in fs::read_dir("/proc")?.flatten().map(|entry| entry.path()) {
        let [name, line] = ["comm", "cmdline"].map(|file| fs::read_to_string(process.join(file)).unwrap_or_default());
        ensure!(name != "neap-step\n" && !line.contains(LEFTOVER_SECONDS), "{} is left: {line:?}", process.display());
    }
    let spans = records.iter().filter_map(|end| {
        let Event::StepFinished(id) = end.event else { return None };
        let is_start = |each: &&Record| (&each.name, &each.node) == (&end.name, &end.node);
        Some((records.iter().filter(is_start).find(|each| each.event == Event::StepStarted(id))?.at..end.at, &end.node))
    });
    let outlived = |is_hit: fn(&str, &str) -> bool| {
        let kills = outages.iter().filter(|outage| outage.is_kill());
        let spans = spans.clone();
        spans
            .filter(|(span, node)| kills.clone().any(|kill| is_hit(kill.host, node) && span.contains(&kill.at)))
            .count()
    };
    let (count, coordinator) = (spans.clone().count(), outlived(|host, _| host.starts_with('c')));
    let agent = outlived(|host, node| host == node);
    println!("of {count} processes of steps, {coordinator} outlived a coordinator and {agent} their agent");
    ensure!(count > 0, "no step ran");
    Ok(())
}
