//! The real discovery code, against a stand-in `libnvidia-ml.so.1`.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::cluster::{Cluster, Spawned, assert_fails, eventually, idle};
use crate::site::Site;

pub fn with_driver(gpus: &str, flags: &str) -> Cluster {
    let mut cluster = Cluster::unstarted();
    let mut up = cluster.up_command(flags);
    give_driver(&cluster, &mut up, gpus);
    cluster.start(up);
    cluster
}

pub fn give_driver(cluster: &Cluster, command: &mut Command, gpus: &str) {
    let library = std::env::current_exe().unwrap().with_file_name("libnvml_stand_in.so");
    for name in ["libnvidia-ml.so.1", "libcuda.so.1"] {
        fs::copy(&library, cluster.path(name)).unwrap();
    }
    set_gpus(cluster, gpus);
    command.env("LD_LIBRARY_PATH", cluster.folder.path()).env("NVML_STAND_IN", cluster.path("gpus"));
}

pub fn set_gpus(cluster: &Cluster, gpus: &str) {
    fs::write(cluster.path("gpus.new"), gpus).unwrap();
    fs::rename(cluster.path("gpus.new"), cluster.path("gpus")).unwrap();
}

/// The only node's name, which `neap up` takes from this host.
pub fn node_name(cluster: &Cluster) -> String {
    cluster.json("nodes")[0]["name"].as_str().unwrap().to_owned()
}

pub fn stranger(name: &str) -> Spawned {
    Spawned(Command::new("sleep").arg0(name).arg("600").spawn().unwrap())
}

#[track_caller]
pub fn await_states(cluster: &Cluster, wanted: &[&str]) -> Value {
    eventually(|| {
        let node = cluster.json("nodes")[0].clone();
        let states: Vec<&str> =
            node["gpus"].as_array().unwrap().iter().filter_map(|gpu| gpu["state"].as_str()).collect();
        if states == wanted { Ok(node.clone()) } else { Err(node.to_string()) }
    })
}

#[test]
fn busy_unsupported_and_lost_gpus_are_each_shown_for_what_they_are() {
    let (miner, desktop, monitor) = (stranger("/opt/miner"), stranger("Xorg"), stranger("monitor"));
    let gpus = format!(
        "GPU-a compute={}\nGPU-b lost\nGPU-c unsupported\nGPU-d graphics={} compute={}",
        miner.0.id(),
        desktop.0.id(),
        monitor.0.id()
    );
    let cluster = with_driver(&gpus, "--ignore-program monitor");
    let node = await_states(&cluster, &["foreign", "lost", "free", "free"]);
    let [busy, _, plain, shared] = &node["gpus"].as_array().unwrap()[..] else { unreachable!() };
    assert_eq!(node["simulated"], false);
    assert_eq!([&busy["uuid"], &busy["model"]], ["GPU-a", "Stand-in GPU"]);
    assert_eq!([&busy["memory"], &busy["memory_used"], &busy["utilisation"]], [80u64 << 30, 1 << 30, 97]);
    assert_eq!(
        busy["processes"],
        json!([{"pid": miner.0.id(), "program": "miner", "memory_used": 1 << 30, "owner": "foreign"}])
    );
    assert!(plain["memory"].is_null() && plain["utilisation"].is_null());
    assert_eq!(shared["processes"][0]["owner"], "ignored");
    assert!(cluster.neap("nodes").contains(&format!("off the bus; GPU 0 is held by miner (pid {}", miner.0.id())));
    assert_eq!(cluster.script("run -g 2 -c 1", "echo $CUDA_VISIBLE_DEVICES $NEAP_GPU_UUIDS"), "2,3 GPU-c,GPU-d");

    let three = cluster.script("submit -g 3 -c 1", "echo $CUDA_VISIBLE_DEVICES");
    cluster.expect(&three, json!({"state": "queued"}));
    set_gpus(&cluster, "GPU-a\nGPU-b lost\nGPU-c unsupported\nGPU-d");
    assert_eq!(cluster.neap(&format!("logs -f {three}")), "0,2,3");
}

#[test]
fn a_jobs_own_process_is_foreign_only_on_a_gpu_that_it_was_not_given() {
    let cluster = with_driver("GPU-a\nGPU-b", "");
    cluster.script("submit -g 1", &format!("sh -c '{}'; true", idle("pid")));
    let pid = cluster.pids("pid", 1)[0];
    set_gpus(&cluster, &format!("GPU-a compute={pid}\nGPU-b compute={pid}"));
    let node = await_states(&cluster, &["busy", "foreign"]);
    assert_eq!((&node["gpus"][0]["job"], &node["gpus"][0]["processes"][0]["owner"]), (&json!(1), &json!("task")));
}

#[test]
fn a_gpu_keeps_its_identity_when_it_is_lost_renumbered_or_unanswered_for() {
    let cluster = with_driver("GPU-a\nGPU-b", "");
    let name = node_name(&cluster);
    cluster.neap(&format!("drain {name}:GPU-a"));
    set_gpus(&cluster, "GPU-a\nGPU-b lost");
    assert_eq!(await_states(&cluster, &["drained", "lost"])["gpus"][1]["uuid"], "GPU-b");

    fs::remove_file(cluster.path("gpus")).unwrap();
    assert!(await_states(&cluster, &["unknown", "faulty"])["note"].as_str().unwrap().contains("NVML failed"));
    let job = cluster.script("submit -g 1", "echo $CUDA_VISIBLE_DEVICES $NEAP_GPU_UUIDS");
    cluster.expect(&job, json!({"state": "queued"}));

    set_gpus(&cluster, "GPU-b\nGPU-a");
    await_states(&cluster, &["faulty", "drained"]);
    cluster.neap(&format!("undrain {name}:GPU-b"));
    assert_eq!(cluster.neap(&format!("logs -f {job}")), "0 GPU-b");
    await_states(&cluster, &["free", "drained"]);
}

#[test]
fn a_host_with_no_driver_is_a_cpu_node_and_says_so() {
    let mut cluster = Cluster::unstarted();
    // The loader stops at the first file with this name, so this empty file hides any real driver.
    cluster.touch("libnvidia-ml.so.1");
    let mut up = cluster.up_command("");
    up.env("LD_LIBRARY_PATH", cluster.folder.path());
    cluster.start(up);
    let node = await_states(&cluster, &[]);
    assert!(node["note"].as_str().unwrap().contains("CPU node") && cluster.read("up.err").contains("CPU node"));
    assert_eq!(node["cores"], std::thread::available_parallelism().unwrap().get());
    assert_eq!(cluster.neap("run -- echo hello"), "hello");
    assert_fails(cluster.attempt("run -g 1 -- true"), 1, &["needs 1 GPU", "most on a node is 0"]);
}

pub fn join_with_driver(site: &mut Site, gpus: &str) {
    fs::write(site.path("n1.toml"), site.read("n1.toml").replace("simulate.gpus = 2", "")).unwrap();
    let mut agent = site.command("agent");
    give_driver(site, &mut agent, gpus);
    site.start_as("n1", agent);
    site.expect_node("n1", "ready", "");
}
