//! Recovering GPUs: the action that the driver recommends, resets, Fabric Manager and driver upgrades.

use std::fs::{self, File};

use serde_json::json;

use super::{WHERE, change_gpus, reasons};
use crate::cluster::{Cluster, assert_fails, await_death, eventually, idle, is_alive, until_exists};
use crate::discovery::{await_states, node_name, set_gpus, with_driver};

fn is_open(cluster: &Cluster, minor: u32) -> bool {
    File::open(cluster.path(&format!("nvidia{minor}"))).unwrap().try_lock().is_err()
}

#[track_caller]
fn await_resettable(cluster: &Cluster, minor: u32) {
    eventually(|| (!is_open(cluster, minor)).then_some(()).ok_or(format!("GPU {minor} is open")));
}

/// Waits until the agent is watching the GPU, and so will see its events. The GPU must stay open through several API
/// calls, which is longer than a probe usually keeps it open.
#[track_caller]
pub fn await_watched(cluster: &Cluster, minor: u32) {
    let is_kept_open = || (0..5).all(|_| is_open(cluster, minor) && cluster.attempt("nodes").status.success());
    eventually(|| is_kept_open().then_some(()).ok_or(format!("GPU {minor} is not open")));
}

fn gpus_with(words: &[impl AsRef<str>]) -> String {
    words.iter().enumerate().map(|(at, words)| format!("GPU-{at} {}\n", words.as_ref())).collect()
}

#[test]
fn every_xid_that_calls_for_a_reset_takes_its_gpu_out() {
    let fatal = [46, 110, 136, 144, 145, 146, 147, 148, 149, 150, 154, 155, 156, 158];
    let xids = [&[109, 31, 121, 9999][..], &fatal].concat();
    let cluster = with_driver(&gpus_with(&vec![""; xids.len()]), "");
    set_gpus(&cluster, &gpus_with(&xids.iter().map(|xid| format!("xid={xid}")).collect::<Vec<_>>()));
    let node = await_states(&cluster, &[&["free"; 4][..], &["faulty"; 14]].concat());
    assert!(reasons(&node).iter().zip(fatal).all(|(reason, xid)| reason.starts_with(&format!("XID {xid} ("))));
}

#[test]
fn the_recovery_action_decides_on_xids_that_may_be_harmless() {
    let cluster = with_driver(&gpus_with(&["recovery=0"; 5]), "");
    let xids = ["xid=145 xid=109 xid=154", "xid=149 xid=154", "xid=109", "xid=48", "xid=31"];
    let with =
        |actions: [u32; 5]| gpus_with(&[0, 1, 2, 3, 4].map(|at| format!("{} recovery={}", xids[at], actions[at])));
    set_gpus(&cluster, &with([0; 5]));
    await_states(&cluster, &["free", "free", "free", "faulty", "free"]);
    set_gpus(&cluster, &with([0, 4, 1, 2, 0]));
    let wanted = [
        "XID 149 (NVLink error), and the driver asks for a reset once it is idle, with `nvidia-smi -r`",
        "XID 109 (context switch timeout), and the driver asks for a reset, with `nvidia-smi -r`",
        "XID 48 (double-bit ECC error), and the driver asks for a reboot of the node",
    ];
    eventually(|| {
        let node = await_states(&cluster, &["free", "faulty", "faulty", "faulty", "free"]);
        (reasons(&node) == wanted).then_some(()).ok_or(node.to_string())
    });
}

#[test]
fn a_fault_from_while_the_agent_was_down_is_found_and_no_undrain_stands_in_for_the_reset() {
    let cluster = with_driver("GPU-a recovery=0\nGPU-b recovery=0", "");
    let name = node_name(&cluster);
    cluster.script("submit -g 1", &format!("{WHERE}; {}", idle("pids")));
    let pid = cluster.pids("pids", 1)[0];
    set_gpus(&cluster, "GPU-a recovery=0 hang\nGPU-b recovery=0");
    cluster.crash(&name);
    set_gpus(&cluster, "GPU-a recovery=1\nGPU-b recovery=0");
    await_death(pid);
    assert_eq!(cluster.lines("places", 2), ["GPU-a", "GPU-b"]);

    assert_fails(cluster.attempt(&format!("undrain {name}:0")), 0, &["still faulty: the driver asks for a reset"]);
    let next = cluster.script("submit -g 1", WHERE);
    cluster.expect(&next, json!({"state": "queued", "attempt": 0}));
    await_resettable(&cluster, 0);
    set_gpus(&cluster, "GPU-a recovery=0\nGPU-b recovery=0");
    assert_eq!(cluster.lines("places", 3)[2], "GPU-a");
}

#[test]
fn work_may_finish_on_a_gpu_that_is_to_be_drained_and_reset() {
    let cluster = with_driver("GPU-a recovery=0", "");
    let job = cluster.script("submit -g 1", &until_exists("go"));
    cluster.expect(&job, json!({"state": "running"}));
    set_gpus(&cluster, "GPU-a xid=154 recovery=4");
    await_states(&cluster, &["faulty"]);
    let next = cluster.script("submit -g 1", "true");
    cluster.touch("go");
    cluster.expect(&job, json!({"state": "succeeded", "attempt": 1}));
    await_resettable(&cluster, 0);
    cluster.expect(&next, json!({"state": "queued", "attempt": 0}));
    set_gpus(&cluster, "GPU-a recovery=0");
    cluster.neap(&format!("wait {next}"));
}

#[test]
fn a_faulty_drained_or_dirty_gpu_can_be_reset_while_the_others_are_watched() {
    let cluster = with_driver("GPU-a\nGPU-b\nGPU-c\nGPU-d", "");
    let name = node_name(&cluster);
    assert!((0..4).all(|minor| is_open(&cluster, minor)));
    cluster.script("run -g 1", &change_gpus("GPU-a leaked=9\\nGPU-b\\nGPU-c\\nGPU-d"));
    set_gpus(&cluster, "GPU-a leaked=9\nGPU-b xid=48\nGPU-c\nGPU-d");
    cluster.neap(&format!("drain {name}:2"));
    await_states(&cluster, &["dirty", "faulty", "drained", "free"]);
    cluster.script("submit -g 1", &idle("pids"));
    let pid = cluster.pids("pids", 1)[0];
    (0..3).for_each(|minor| await_resettable(&cluster, minor));
    set_gpus(&cluster, "GPU-a\nGPU-b\nGPU-c\nGPU-d xid=119");
    await_death(pid);
    await_states(&cluster, &["busy", "faulty", "drained", "faulty"]);

    cluster.neap(&format!("undrain {name}:1"));
    await_watched(&cluster, 1);
    cluster.crash(&name);
    cluster.expect_node(&name, "ready", "");
    await_watched(&cluster, 0);
    [2, 3].into_iter().for_each(|minor| await_resettable(&cluster, minor));
}

#[test]
fn a_driver_that_opens_every_gpu_is_let_go_unless_a_task_would_go_unwatched() {
    for (words, can_be_polled) in [("eager", false), ("eager recovery=0", true)] {
        let cluster = with_driver(&gpus_with(&[words; 2]), "");
        let name = node_name(&cluster);
        let job = cluster.script("submit -g 1", &until_exists("go"));
        cluster.expect(&job, json!({"state": "running"}));
        cluster.neap(&format!("drain {name}:1"));
        if can_be_polled {
            await_resettable(&cluster, 1);
            set_gpus(&cluster, &gpus_with(&["eager recovery=1", words]));
            cluster.expect(&job, json!({"state": "queued"}));
        } else {
            cluster.expect_node(&name, "ready", "to reset one, drain the node");
            assert!(is_open(&cluster, 0));
            cluster.touch("go");
            await_resettable(&cluster, 1);
            assert_eq!(cluster.script("run -g 1", "echo $NEAP_GPU_UUIDS"), "GPU-0");
        }
    }
}

#[test]
fn a_gpu_takes_no_task_until_fabric_manager_has_registered_it() {
    let cluster = with_driver(&gpus_with(&["fabric=1", "fabric=2", "fabric=3 fabric-error=999"]), "");
    let node = await_states(&cluster, &["faulty"; 3]);
    assert!(reasons(&node)[1].contains("start nvidia-fabricmanager") && reasons(&node)[2].contains("could not"));
    let job = cluster.script("submit -g 3 -c 1", "true");
    cluster.expect(&job, json!({"state": "queued", "attempt": 0}));
    set_gpus(&cluster, &gpus_with(&["fabric=3"; 3]));
    cluster.neap(&format!("wait {job}"));
}

#[test]
fn before_hopper_cuda_tells_whether_fabric_manager_is_ready() {
    let cluster = with_driver("GPU-a cuda=802", "");
    let job = cluster.script("submit -g 1", "true");
    assert!(reasons(&await_states(&cluster, &["faulty"]))[0].contains("start nvidia-fabricmanager"));
    cluster.expect(&job, json!({"state": "queued", "attempt": 0}));
    set_gpus(&cluster, "GPU-a");
    cluster.neap(&format!("wait {job}"));
}

#[test]
fn after_an_upgrade_of_the_driver_no_task_starts_until_its_module_is_loaded_again() {
    let cluster = with_driver("GPU-a\nGPU-b", "");
    let job = cluster.script("submit -g 1", &format!("echo $$ > pid; {}", until_exists("go")));
    let pid = cluster.pids("pid", 1)[0];
    set_gpus(&cluster, "GPU-a mismatch\nGPU-b");
    fs::copy(cluster.path("libnvidia-ml.so.1"), cluster.path("upgrade")).unwrap();
    fs::rename(cluster.path("upgrade"), cluster.path("libnvidia-ml.so.1")).unwrap();
    assert!(reasons(&await_states(&cluster, &["faulty", "faulty"]))[1].contains("as after an upgrade"));
    let next = cluster.script("submit -g 1", "true");
    assert!(is_alive(pid) && is_open(&cluster, 0));

    cluster.touch("go");
    cluster.expect(&job, json!({"state": "succeeded", "attempt": 1}));
    (0..2).for_each(|minor| await_resettable(&cluster, minor));
    cluster.expect_node(&node_name(&cluster), "ready", "as after an upgrade");
    cluster.expect(&next, json!({"state": "queued", "attempt": 0}));
    set_gpus(&cluster, "GPU-a\nGPU-b");
    cluster.neap(&format!("wait {next}"));
}

#[test]
fn memory_that_the_kernel_keeps_in_a_numa_node_makes_no_gpu_dirty() {
    let cluster = with_driver("GPU-a numa\nGPU-b", "");
    cluster.script("run -g 2 -c 1", &change_gpus("GPU-a numa leaked=40\\nGPU-b leaked=40"));
    await_states(&cluster, &["free", "dirty"]);
}
