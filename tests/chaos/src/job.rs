//! The program that each job runs. It records its start and finish, and takes a file lock for each GPU and limit.
//! The kernel frees the locks when it dies, so they are evidence that does not depend on neap's state.

use std::env;
use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use crate::{replica, steps};

pub const MAX_RUNNING_JOBS: usize = 4;
pub const MAX_GPUS: usize = 6;
/// The name and user of the one inference job.
pub const MODEL: &str = "model";
pub const RECORDS: &str = "records";

#[derive(Debug, Serialize, Deserialize)]
pub struct Record {
    pub name: String,
    pub node: String,
    pub attempt: u32,
    pub at: Time,
    pub event: Event,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum Event {
    Started,
    Finished,
    StepStarted(u32),
    StepFinished(u32),
    StepFailed(String),
    /// A replica of this version has got the request.
    Visited(u32),
    Killed(u32),
    Violation(String),
}

/// Who uses the job's GPUs.
#[derive(Clone, Copy, PartialEq)]
pub enum Worker {
    Command,
    Steps,
    /// A model server of this version.
    Server(u32),
}

pub fn record(name: &str, event: Event) -> Result<()> {
    let (node, attempt) = (env::var("NEAP_NODE")?, env::var("NEAP_ATTEMPT")?.parse()?);
    let line = serde_json::to_string(&Record { name: name.into(), node, attempt, at: Time::now(), event })? + "\n";
    Ok(File::options().create(true).append(true).open(RECORDS)?.write_all(line.as_bytes())?)
}

pub fn run(name: &str, user: &str, length: Duration, worker: Worker) -> Result<()> {
    let (node, record) = (env::var("NEAP_NODE")?, |event| record(name, event));
    record(Event::Started)?;
    let mut needs: Vec<(&str, String, usize)> = Vec::new();
    for gpu in env::var("CUDA_VISIBLE_DEVICES")?.split(',') {
        needs.extend((worker != Worker::Steps).then(|| ("a GPU is shared", format!("{node}-gpu-{gpu}"), 1)));
        needs.extend((name != MODEL).then(|| ("max_gpus is exceeded", format!("{user}-gpus"), MAX_GPUS)));
    }
    if name != MODEL {
        needs.push(("two attempts overlap", name.to_owned(), 1));
        needs.push(("max_running_jobs is exceeded", format!("{user}-jobs"), MAX_RUNNING_JOBS));
    }
    // Jobs take their locks one job at a time, or a free slot could be missed.
    let mutex = File::create("locks/mutex")?;
    mutex.lock()?;
    let mut held = Vec::new();
    for (violation, kind, slots) in needs {
        let take = |slot| File::create(format!("locks/{kind}.{slot}")).ok().filter(|file| file.try_lock().is_ok());
        match (0..slots).find_map(take) {
            Some(lock) => held.push(lock),
            None => record(Event::Violation(violation.to_owned()))?,
        }
    }
    drop(mutex);
    println!("{name} begins");
    match worker {
        Worker::Command => std::thread::sleep(length),
        Worker::Steps => steps::run_all(name, length)?,
        Worker::Server(version) => replica::serve(version)?,
    }
    println!("{name} ends");
    record(Event::Finished)
}
