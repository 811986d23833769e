//! Scaling a model with its load: `--target-concurrency`.

use serde_json::json;

use super::client::ClientLoad;
use crate::cluster::Cluster;

#[test]
fn a_model_sleeps_wakes_on_a_request_and_follows_its_load() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    let front = cluster.gateway_client();
    let serve = "serve m --min-gpu 0 --max-gpu 4 --ready /health --target-concurrency 2 --cooldown 1s --wait";
    crate::cluster::succeed(cluster.with_replica(serve, "one"));
    for _ in 0..2 {
        cluster.expect("m", json!({"state": "running", "gpus": 0}));
        assert!(cluster.neap("why m").contains("its load needs 0 replicas"));
        ClientLoad::start(&front, "m", 2).assert_none_failed();
    }

    let mut streams: Vec<_> = (0..5).map(|_| front.hold("m", "go").0).collect();
    assert_eq!(cluster.expect_ready("m", 3)["serving"]["wanted_replicas"], 3);
    streams.truncate(1);
    cluster.expect_that("m", |job| job["serving"]["wanted_replicas"] == 1 && job["serving"]["ready_replicas"] == 1);
    cluster.touch("go");
    assert!(streams.remove(0).finish().is_whole_stream());

    cluster.neap("update m --no-target-concurrency");
    cluster.expect_ready("m", 4);
}
