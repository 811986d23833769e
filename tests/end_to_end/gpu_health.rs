//! GPUs that fail, stay in use, hang or are partitioned, and how a task's GPUs are chosen. Uses the stand-in NVML.

mod recovery;

use serde_json::{Value, json};

use crate::cluster::{assert_fails, await_death, eventually, idle, until_exists};
use crate::discovery::{await_states, node_name, set_gpus, stranger, with_driver};

const WHERE: &str = "echo $NEAP_GPU_UUIDS >> places";

/// A piece of script with which a job changes the stand-in's GPUs itself, so that it can end before the next probe.
fn change_gpus(gpus: &str) -> String {
    format!("printf '{gpus}' > gpus.next; mv gpus.next gpus")
}

fn reasons(node: &Value) -> Vec<&str> {
    node["gpus"].as_array().unwrap().iter().filter_map(|gpu| gpu["reason"].as_str()).collect()
}

#[test]
fn each_kind_of_fault_takes_its_gpu_out_and_requeues_the_training_on_it() {
    let cluster = with_driver("GPU-a\nGPU-b\nGPU-c\nGPU-d\nGPU-e", "");
    let job = cluster.script("submit -g 1", &format!("{WHERE}; {}", idle("pids")));
    let faults = [
        "GPU-a xid=63 xid=119\nGPU-b\nGPU-c\nGPU-d\nGPU-e",
        "GPU-a\nGPU-b ecc=2\nGPU-c\nGPU-d\nGPU-e",
        "GPU-a\nGPU-b ecc=2\nGPU-c lost\nGPU-d\nGPU-e",
        "GPU-a\nGPU-b ecc=2\nGPU-c lost\nGPU-e",
    ];
    for (attempt, gpus) in (1..).zip(faults) {
        let pid = cluster.pids("pids", attempt)[attempt - 1];
        set_gpus(&cluster, gpus);
        await_death(pid);
        if attempt == 3 {
            let paused = cluster.expect(&job, json!({"state": "paused"}));
            assert!(paused["message"].as_str().unwrap().contains("3 GPUs failed under job"), "{paused}");
            cluster.neap(&format!("resume {job}"));
        }
    }
    assert_eq!(cluster.lines("places", 5), ["GPU-a", "GPU-b", "GPU-c", "GPU-d", "GPU-e"]);
    let shown = cluster.expect(&job, json!({"state": "running", "attempt": 5}));
    assert!(shown["message"].as_str().unwrap().ends_with("failed: it has fallen off the bus"), "{shown}");
    let states = ["faulty", "faulty", "lost", "busy", "lost"];
    let node = await_states(&cluster, &states);
    assert_eq!(reasons(&node)[..2], ["XID 119 (the GSP did not answer)", "2 uncorrectable ECC errors"]);
    assert!(cluster.neap("nodes").contains("GPU 0 is faulty: XID 119"));
}

#[test]
fn a_fault_outlasts_the_agent_until_it_is_cleared_and_the_next_one_counts_again() {
    let cluster = with_driver("GPU-a\nGPU-b ecc=1\nGPU-c", "");
    let name = node_name(&cluster);
    set_gpus(&cluster, "GPU-a xid=48\nGPU-b ecc=1\nGPU-c");
    await_states(&cluster, &["faulty", "faulty", "free"]);
    cluster.neap(&format!("undrain {name}:1"));
    assert_fails(cluster.attempt(&format!("undrain {name}")), 0, &[&format!("`neap undrain {name}:0`")]);
    cluster.crash(&name);
    assert_eq!(cluster.script("run -g 2 -c 1", "echo $NEAP_GPU_UUIDS"), "GPU-b,GPU-c");

    cluster.neap(&format!("undrain {name}:0"));
    await_states(&cluster, &["free", "free", "free"]);
    recovery::await_watched(&cluster, 0);
    set_gpus(&cluster, "GPU-a xid=48 xid=48\nGPU-b ecc=2\nGPU-c");
    await_states(&cluster, &["faulty", "faulty", "free"]);
}

#[test]
fn a_replica_on_a_failed_gpu_is_replaced() {
    let cluster = with_driver("GPU-a\nGPU-b", "");
    cluster.script("serve model", &format!("{WHERE}; {}", idle("pids")));
    let pid = cluster.pids("pids", 1)[0];
    set_gpus(&cluster, "GPU-a xid=79\nGPU-b");
    await_death(pid);
    assert_eq!(cluster.lines("places", 2), ["GPU-a", "GPU-b"]);
    cluster.expect("model", json!({"state": "running", "replicas": 1}));
}

#[test]
fn a_job_that_dies_of_a_fault_runs_again_and_one_that_caused_its_xid_fails() {
    let cluster = with_driver("GPU-a\nGPU-b", "");
    let crash = format!("{WHERE}; [ $NEAP_ATTEMPT = 2 ] && exit; {}; exit 1", change_gpus("GPU-a xid=95\\nGPU-b"));
    cluster.script("run -g 1", &crash);
    assert_eq!(cluster.lines("places", 2), ["GPU-a", "GPU-b"]);

    let bug = format!("{}; exit 3", change_gpus("GPU-a\\nGPU-b xid=31 xid=45"));
    let failed = cluster.with_script("run -g 1", bug).output().unwrap();
    assert_fails(failed, 3, &["exited with code 3, after its GPU reported XID 31 (memory page fault)"]);
    await_states(&cluster, &["faulty", "free"]);
}

#[test]
fn a_job_that_dies_of_a_fault_which_stalls_or_breaks_the_driver_runs_again() {
    let cluster = with_driver("GPU-a\nGPU-b\nGPU-c", "");
    let die = format!("{WHERE}; {}; exit 1", until_exists("die.$NEAP_ATTEMPT"));
    let job = cluster.script("submit -g 1", &format!("echo $$ >> pids; {die}"));
    let pid = cluster.pids("pids", 1)[0];
    let bystander = cluster.script("submit -g 1", &until_exists("go"));
    cluster.expect(&bystander, json!({"state": "running"}));
    set_gpus(&cluster, "GPU-a xid=119 hang\nGPU-b\nGPU-c");
    cluster.touch("die.1");
    await_death(pid);
    // The bystander ends later, so once it has succeeded, the usual wait for a probe is over for both jobs.
    cluster.touch("go");
    cluster.expect(&bystander, json!({"state": "succeeded"}));
    set_gpus(&cluster, "GPU-a xid=119\nGPU-b\nGPU-c");
    let second = cluster.lines("places", 2)[1].clone();

    let xid = |gpu| if gpu == second { "xid=79" } else { "" };
    set_gpus(&cluster, &format!("GPU-a xid=119 broken\nGPU-b {}\nGPU-c {}", xid("GPU-b"), xid("GPU-c")));
    cluster.expect(&job, json!({"state": "queued", "attempt": 2}));
}

#[test]
fn a_desktop_does_not_hide_memory_that_is_not_back() {
    let cluster = with_driver("GPU-a graphics=1", "");
    cluster.script("run -g 1", &change_gpus("GPU-a graphics=1 leaked=9"));
    await_states(&cluster, &["dirty"]);
    set_gpus(&cluster, "GPU-a graphics=1 graphics=2 graphics=3");
    await_states(&cluster, &["free"]);
}

#[test]
fn a_gpu_is_not_handed_on_while_it_has_a_process_or_its_memory_is_not_back() {
    let (cluster, lingerer) = (with_driver("GPU-a leaked=1\nGPU-b", ""), stranger("lingerer"));
    let leave = change_gpus(&format!("GPU-a leaked=9\\nGPU-b compute={}", lingerer.0.id()));
    cluster.script("submit -g 2 -c 1", &format!("{}; {leave}", until_exists("go")));
    let next = cluster.script("submit -g 1", WHERE);
    cluster.touch("go");
    assert!(reasons(&await_states(&cluster, &["dirty", "foreign"]))[0].contains("memory is still in use"));
    cluster.expect(&next, json!({"state": "queued", "attempt": 0}));
    set_gpus(&cluster, &format!("GPU-a leaked=2\nGPU-b compute={}", lingerer.0.id()));
    assert_eq!(cluster.lines("places", 1), ["GPU-a"]);
}

#[test]
fn a_hung_driver_stops_no_report_nor_the_agents_start_and_hands_on_no_gpu() {
    let cluster = with_driver("GPU-a", "");
    cluster.script("run -g 1", &change_gpus("GPU-a hang"));
    await_states(&cluster, &["unknown"]);
    let next = cluster.script("submit -g 1", WHERE);
    assert_eq!(cluster.script("run", "echo heard"), "heard");

    let name = node_name(&cluster);
    cluster.crash(&name);
    cluster.expect_node(&name, "ready", "waiting for the NVIDIA driver");
    assert_eq!(cluster.script("run", "echo heard"), "heard");
    // Nothing is changing, so if the last report's age rises and then returns to zero, a heartbeat was sent.
    for is_old in [true, false] {
        eventually(|| {
            let age = cluster.json("nodes")[0]["reported_seconds_ago"].as_u64();
            ((age > Some(0)) == is_old).then_some(()).ok_or(format!("the last report is {age:?} seconds old"))
        });
    }
    cluster.expect(&next, json!({"state": "queued", "attempt": 0}));
    set_gpus(&cluster, "GPU-a");
    cluster.neap(&format!("wait {next}"));
}

#[test]
fn a_task_gets_gpus_on_nvlink_first_and_then_on_one_switch() {
    let gpus = "GPU-a switch=1\nGPU-b switch=2\nGPU-c switch=3 nvlink=1\nGPU-d switch=2\nGPU-e switch=1 nvlink=1";
    let cluster = with_driver(gpus, "");
    assert_eq!(cluster.script("run -g 2 -c 1", "echo $NEAP_GPU_UUIDS"), "GPU-c,GPU-e");
    cluster.neap(&format!("drain {}:GPU-e", node_name(&cluster)));
    assert_eq!(cluster.script("run -g 2 -c 1", "echo $NEAP_GPU_UUIDS"), "GPU-b,GPU-d");
}

#[test]
fn a_gpu_with_mig_is_reported_and_left_out() {
    let cluster = with_driver("GPU-a mig\nGPU-b", "");
    await_states(&cluster, &["mig", "free"]);
    assert!(cluster.neap("nodes").contains("GPU 0 is left out: MIG is enabled"));
    assert_eq!(cluster.script("run -g 1", "echo $NEAP_GPU_UUIDS"), "GPU-b");
    assert_fails(cluster.attempt("run -g 2 -c 1 -- true"), 1, &["most on a node is 1"]);
}
