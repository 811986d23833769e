//! Shares of a GPU, and MIG instances. Uses the stand-in NVML.

use serde_json::json;

use crate::cluster::{assert_fails, await_death, idle, is_alive};
use crate::discovery::{await_states, node_name, set_gpus, with_driver};

const WHERE: &str = "echo $NEAP_GPU_UUIDS $CUDA_VISIBLE_DEVICES >> places";

#[test]
fn a_share_that_takes_too_much_is_stopped_with_the_numbers_and_its_neighbour_is_not() {
    let cluster = with_driver("GPU-a\nGPU-b", "");
    let submit = |count| {
        let job = cluster.script("submit --gpu-memory 10G", &format!("{WHERE}; {}", idle("pids")));
        (job, cluster.pids("pids", count)[count - 1])
    };
    let (modest, kept) = submit(1);
    assert_eq!(cluster.script("run -g 1", "echo $NEAP_GPU_UUIDS"), "GPU-b");
    let (greedy, stopped) = submit(2);
    assert!(cluster.neap("nodes --gpus").contains("1 (10G, guaranteed), 3 (10G, guaranteed)"));
    cluster.crash(&node_name(&cluster));
    set_gpus(&cluster, &format!("GPU-a compute={kept} {}\nGPU-b", vec![format!("compute={stopped}"); 11].join(" ")));
    await_death(stopped);
    set_gpus(&cluster, &format!("GPU-a compute={kept}\nGPU-b"));
    let failed = cluster.expect(&greedy, json!({"state": "failed"}));
    assert!(
        failed["message"].as_str().unwrap().contains("it used 11G of GPU 0's memory, and its share is 10G"),
        "{failed}"
    );
    submit(3);
    assert_eq!(cluster.lines("places", 3), ["GPU-a 0"; 3]);
    cluster.expect(&modest, json!({"state": "running", "attempt": 1, "gpus": 0.125}));
    assert!(is_alive(kept));
    assert_eq!(cluster.json("limits")["associations"][0]["limits"]["max_gpus"]["used"], 0.25);
    assert_fails(cluster.attempt("run --gpu-memory 81G -- true"), 1, &["81G"]);
}

#[test]
fn mig_instances_are_found_and_given_out_by_profile() {
    let cluster = with_driver("GPU-a mig instance=1g.10gb instance=1g.10gb instance=3g.40gb\nGPU-b", "");
    let node = await_states(&cluster, &["mig", "free", "free", "free", "free"]);
    assert_eq!([&node["gpus"][4]["mig"], &node["gpus"][4]["memory"]], [&json!("3g.40gb"), &json!(40u64 << 30)]);
    let look = "echo $CUDA_VISIBLE_DEVICES";
    assert_eq!(cluster.script("run -g 1", "echo $NEAP_GPU_UUIDS"), "GPU-b");
    assert_eq!(cluster.script("run --mig 3g.40gb", look), "MIG-GPU-a-2");
    assert_eq!(cluster.script("run --mig 1g.10gb -g 2 -c 1", look), "MIG-GPU-a-0,MIG-GPU-a-1");
    assert_fails(cluster.attempt("run -g 2 -c 1 -- true"), 1, &["most on a node is 1"]);
    assert_fails(cluster.attempt("run --mig 2g.20gb -- true"), 1, &["2g.20gb", "1g.10gb"]);

    let job = cluster.script("submit --mig 3g.40gb", &idle("pids"));
    let pid = cluster.pids("pids", 1)[0];
    cluster.expect(&job, json!({"gpus": 0.5}));
    set_gpus(&cluster, "GPU-a mig instance=1g.10gb instance=1g.10gb instance=3g.40gb xid=79\nGPU-b");
    await_death(pid);
    await_states(&cluster, &["faulty", "free", "faulty", "faulty", "faulty"]);
}
