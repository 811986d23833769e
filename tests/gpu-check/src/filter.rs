//! The device filter, and how CUDA numbers GPUs under it. It needs root and systemd.

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use crate::{Cluster, Service, eventually, is_idle, output, word};

const NODE: &str = "confined";

/// Checks the device filter. Returns false, and prints why, if this host cannot filter devices.
pub fn check() -> Result<bool> {
    if output(Command::new("id").arg("-u"))? != "0" || !Path::new("/run/systemd/system").exists() {
        println!("NOT CHECKED: the device filter, and numbering under it, need root and systemd");
        return Ok(false);
    }
    let cluster = Cluster::start()?;
    let _agent = start_confining_agent(&cluster)?;
    let node = eventually(|| {
        let nodes: Vec<Value> = serde_json::from_value(cluster.json(&["nodes"])?)?;
        let has_joined = |node: &Value| node["name"] == NODE && node["gpus"] != json!([]);
        nodes.into_iter().find(has_joined).context("the confining agent has not joined")
    })?;
    if node["unenforced"].as_array().is_some_and(|unenforced| unenforced.contains(&json!("GPUs"))) {
        println!("NOT CHECKED: systemd cannot filter devices on this host");
        return Ok(false);
    }
    let gpus = node["gpus"].as_array().context("the node has no list of GPUs")?;
    let idle: Vec<&str> = gpus.iter().filter(|gpu| is_idle(gpu)).map(|gpu| word(&gpu["uuid"])).collect();
    ensure!(!idle.is_empty(), "NOT CHECKED: no GPU is idle");
    // Try no GPU, each GPU alone, and the first and last together.
    let mut choices: Vec<Vec<&str>> = std::iter::once(Vec::new()).chain(idle.iter().map(|&uuid| vec![uuid])).collect();
    if let [first, .., last] = idle[..] {
        choices.push(vec![first, last]);
    }
    for chosen in choices {
        for uuid in &idle {
            cluster.neap(&[if chosen.contains(uuid) { "undrain" } else { "drain" }, &format!("{NODE}:{uuid}")])?;
        }
        sees_only(&cluster, &chosen)?;
    }
    if gpus.len() == 1 {
        println!("NOT CHECKED: with one GPU, it is number 0 with the filter or without");
    }
    Ok(gpus.len() > 1)
}

/// Starts an agent that filters devices, with the same GPUs. The agent of `neap up` does not, so it is drained.
fn start_confining_agent(cluster: &Cluster) -> Result<Service> {
    let (folder, plain) = (cluster.folder.path(), word(&cluster.json(&["nodes"])?[0]["name"]).to_owned());
    cluster.neap(&["drain", &plain])?;
    let own = fs::read_to_string(folder.join(format!("{plain}.toml")))?;
    let nats = &own[own.find("[nats]").context("the agent's configuration has no [nats]")?..];
    let (state, config) = (folder.join(NODE), folder.join(format!("{NODE}.toml")));
    let keys = "address = '127.0.0.1'\nallow_root = true\nstop_tasks_on_exit = true";
    fs::write(&config, format!("name = '{NODE}'\nstate_dir = {state:?}\n{keys}\n{nats}"))?;
    Ok(Service(Command::new(&cluster.binary).args(["agent", "--config"]).arg(config).spawn()?))
}

fn sees_only(cluster: &Cluster, chosen: &[&str]) -> Result<()> {
    let program = std::env::current_exe()?.display().to_string();
    let script = r#"echo "numbers=$CUDA_VISIBLE_DEVICES given=$NEAP_GPU_UUIDS used=$("$0" list)" \
        "reachable=$(env -u CUDA_VISIBLE_DEVICES "$0" list)""#;
    let said =
        cluster.neap(&["run", "-g", &chosen.len().to_string(), "-c", "1", "--", "sh", "-c", script, &program])?;
    let (numbers, uuids) = (["", "0", "0,1"][chosen.len()], chosen.join(","));
    let wanted = format!("numbers={numbers} given={uuids} used={uuids} reachable={uuids}");
    ensure!(said == wanted, "under the device filter, wanted: {wanted}\nand the job said: {said}");
    println!("ok: a job that is given [{uuids}] can use only those, as [{numbers}], even without CUDA_VISIBLE_DEVICES");
    Ok(())
}
