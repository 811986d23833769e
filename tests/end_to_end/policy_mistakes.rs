//! Guarding against, and recovering from, a policy that is applied by mistake.

use std::fs;

use crate::cluster::{Cluster, assert_fails};

#[test]
fn an_empty_file_removes_no_limit() {
    let cluster = Cluster::simulated("nodes=1");
    cluster.touch("empty.toml");
    cluster.neap("policy apply empty.toml");
    cluster.neap("limits set ada --max-gpus 2");
    let before = cluster.neap("policy show");
    for blank in [&b""[..], b"\r\n \r\n", b"\xef\xbb\xbf", b"\xff\xfe\n\0", b"# exported on Monday\n"] {
        fs::write(cluster.path("empty.toml"), blank).unwrap();
        for flag in ["", "--dry-run"] {
            assert_fails(cluster.attempt(&format!("policy apply empty.toml {flag}")), 1, &["is empty", "[defaults]"]);
        }
    }
    assert_eq!(cluster.http("PUT /v1/policy", "").0, 409);
    assert_eq!(cluster.neap("policy show"), before);
}

#[test]
fn the_policies_that_were_replaced_can_be_printed() {
    let mut cluster = Cluster::simulated("nodes=1");
    let mut replaced = Vec::new();
    for text in ["[defaults]\n", "[defaults]\nmax_gpus = 1\n"] {
        cluster.neap("limits set ada --max-gpus 2");
        replaced.push(cluster.neap("policy show"));
        fs::write(cluster.path("next.toml"), text).unwrap();
        cluster.neap("policy apply next.toml");
    }
    cluster.neap("backup saved");
    cluster.stop(nix::sys::signal::Signal::SIGTERM);
    fs::remove_dir_all(cluster.path("state")).unwrap();
    fs::copy(cluster.path("next.toml"), cluster.path("policy.toml")).unwrap();
    cluster.start(cluster.up_command("--simulate nodes=1 --restore saved"));
    assert_eq!(["--previous 2", "--previous"].map(|flag| cluster.neap(&format!("policy show {flag}"))), replaced[..]);
    assert_fails(cluster.attempt("policy show --previous 9"), 1, &["from 1 to 3"]);
}
