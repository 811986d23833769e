//! Shares of one GPU, with real CUDA processes.

use anyhow::{Context, Result, ensure};

use crate::cuda::HELD_MIB;
use crate::{Cluster, eventually, word};

/// `uuid` must be the only GPU that is not drained.
pub fn check(cluster: &Cluster, uuid: &str) -> Result<()> {
    let program = std::env::current_exe()?.display().to_string();
    let submit =
        |mebibytes: u64| cluster.neap(&["submit", "--gpu-memory", &format!("{mebibytes}M"), "--", &program, "hold"]);
    // A CUDA context takes some hundreds of MiB itself.
    let modest = [submit(2 * HELD_MIB)?, submit(2 * HELD_MIB)?];
    for job in &modest {
        let said = cluster.first_output(job)?;
        ensure!(said == uuid, "a share was given {uuid}, and said: {said}");
    }
    println!("ok: two shares have CUDA contexts on {uuid} at once");
    let greedy = submit(HELD_MIB / 2)?;
    let message = eventually(|| {
        let job = cluster.json(&["show", &greedy])?;
        Some(word(&job["message"]).to_owned()).filter(|_| job["state"] == "failed").context(
            "a share that takes too much still runs; in a container, neap cannot tell whose a GPU's processes are",
        )
    })?;
    ensure!(message.contains("its share is"), "the greedy share failed for another reason: {message}");
    for job in &modest {
        ensure!(cluster.json(&["show", job])?["state"] == "running", "job {job} has ended with its neighbour");
    }
    println!("ok: a third was stopped, and the others were not: {message}");
    cluster.neap(&["cancel", "--me"]).map(drop)
}
