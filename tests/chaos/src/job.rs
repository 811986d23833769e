//! What each job runs. It records its own start and finish, and takes a lock for everything that must be its alone.
//! The kernel frees the locks the moment it dies, so they owe nothing to what neap believes.

use std::env;
use std::fs::File;
use std::io::Write;
use std::time::Duration;

use anyhow::Result;
use serde::{Deserialize, Serialize};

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
    pub what: What,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub enum What {
    Started,
    Finished,
    BrokenPromise(String),
}

pub fn run(name: &str, user: &str, length: Duration) -> Result<()> {
    let (node, attempt) = (env::var("NEAP_NODE")?, env::var("NEAP_ATTEMPT")?.parse()?);
    let record = |what| {
        let line = serde_json::to_string(&Record { name: name.into(), node: node.clone(), attempt, what })? + "\n";
        anyhow::Ok(File::options().create(true).append(true).open(RECORDS)?.write_all(line.as_bytes())?)
    };
    record(What::Started)?;
    let mut needs: Vec<(&str, String, usize)> = Vec::new();
    for gpu in env::var("CUDA_VISIBLE_DEVICES")?.split(',') {
        needs.push(("a GPU is shared", format!("{node}-gpu-{gpu}"), 1));
        needs.extend((name != MODEL).then(|| ("max_gpus is exceeded", format!("{user}-gpus"), MAX_GPUS)));
    }
    if name != MODEL {
        needs.push(("two attempts overlap", name.to_owned(), 1));
        needs.push(("max_running_jobs is exceeded", format!("{user}-jobs"), MAX_RUNNING_JOBS));
    }
    // One at a time, or a free place could be missed.
    let turn = File::create("locks/turn")?;
    turn.lock()?;
    let mut held = Vec::new();
    for (complaint, kind, places) in needs {
        let take = |place| File::create(format!("locks/{kind}.{place}")).ok().filter(|file| file.try_lock().is_ok());
        match (0..places).find_map(take) {
            Some(lock) => held.push(lock),
            None => record(What::BrokenPromise(complaint.to_owned()))?,
        }
    }
    drop(turn);
    println!("{name} begins");
    std::thread::sleep(length);
    println!("{name} ends");
    record(What::Finished)
}
