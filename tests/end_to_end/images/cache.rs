//! Pulling from a registry, and the cache that images are kept in.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::json;

use super::making::{Registry, derive, has_programs, shell, with_images, with_version};
use crate::cluster::{Cluster, assert_fails, eventually, idle, signal, succeed, text, until_exists};

fn with_registry(spec: &str, is_private: bool) -> Option<(Cluster, Registry)> {
    let cluster = with_images(spec).filter(|_| has_programs(&["docker-registry"]))?;
    let registry = Registry::start(&cluster, is_private);
    Some((cluster, registry))
}

#[test]
fn a_tag_is_resolved_once_for_every_retry_element_and_replica() {
    let Some((cluster, registry)) = with_registry("nodes=2,gpus=1", false) else { return };
    let (image, wait) = (registry.push(&cluster, "one"), until_exists("go"));
    let retried = format!("cat /version >> retried; {wait}; [ $NEAP_ATTEMPT = 2 ]");
    cluster.script(&format!("submit --retries 1 --image {image}"), &retried);
    cluster.script(&format!("submit --array 1-2%1 --image {image}"), &format!("cat /version >> elements; {wait}"));
    cluster.script(&format!("serve model --image {image}"), "cat /version >> replicas; exec httpd -f -p $PORT");
    ["retried", "elements", "replicas"].into_iter().for_each(|file| _ = cluster.lines(file, 1));
    with_version(&cluster, "two");
    registry.push(&cluster, "two");
    cluster.crash("coordinator");
    cluster.touch("go");
    cluster.neap("scale model --max-gpu 2");
    for file in ["retried", "elements", "replicas"] {
        assert_eq!(cluster.lines(file, 2), ["one", "one"], "{file}");
    }
    assert_eq!(cluster.neap(&format!("run --image {image} -- cat /version")), "two");
    cluster.neap(&format!("update model --wait --image {image}"));
    assert_eq!(cluster.lines("replicas", 4)[2..], ["two", "two"]);
    assert_fails(
        cluster.attempt(&format!("run --image {image}:absent")),
        1,
        &["skopeo says: reading manifest", "manifest unknown", "check its name and tag"],
    );
    drop(registry);
    assert_fails(cluster.attempt(&format!("run --image {image}")), 1, &["that the node can reach it"]);
}

#[test]
fn a_retry_runs_the_cached_image_after_its_folder_is_gone() {
    let Some(cluster) = with_images("nodes=1,gpus=1") else { return };
    let script = "cat /version >> runs; rm -rf oci; [ $NEAP_ATTEMPT = 2 ]";
    let job = cluster.script("submit --retries 1 --image oci:oci:one", script);
    cluster.neap(&format!("wait {job}"));
    assert_eq!(cluster.lines("runs", 2), ["one", "one"]);
}

#[test]
fn a_private_registry_takes_the_users_own_login_and_the_cache_is_theirs_alone() {
    let Some((cluster, registry)) = with_registry("nodes=1,gpus=1", true) else { return };
    let (image, home) = (registry.push(&cluster, "one"), tempfile::tempdir().unwrap());
    let run = |flags: &str| {
        let mut run = cluster.command(&format!("run {flags} -- cat /version"));
        run.env("HOME", home.path()).env_remove("XDG_CONFIG_HOME").env_remove("XDG_RUNTIME_DIR");
        run
    };
    assert_fails(run(&format!("--image {image}")).output().unwrap(), 1, &["skopeo login"]);
    let file = home.path().join(".docker/config.json");
    let login = format!("skopeo login --tls-verify=false -u ada -p secret --authfile {}", file.display());
    shell(&cluster, &format!("{login} {}", registry.address));
    assert_eq!(succeed(run(&format!("--image {image}"))), "one");
    let digest = cluster.json("show 2")["image_digest"].as_str().unwrap().to_owned();
    fs::remove_file(file).unwrap();
    assert_eq!(succeed(run(&format!("--image {image}@{digest}"))), "one");
    assert_fails(run(&format!("--user bob --image {image}@{digest}")).output().unwrap(), 1, &["skopeo login"]);
}

#[test]
fn tasks_share_a_pull_and_one_that_is_killed_is_finished_by_the_next() {
    let Some((cluster, registry)) = with_registry("nodes=1,gpus=1", false) else { return };
    let image = registry.push(&cluster, "one");
    let digest = shell(&cluster, &format!("skopeo inspect --tls-verify=false -f '{{{{.Digest}}}}' docker://{image}"));
    signal(registry.process.0.id(), Signal::SIGSTOP);
    let submit = || cluster.neap(&format!("submit --image {image}@{digest} -- cat /version"));
    let first = submit();
    cluster.await_output(&format!("logs {first}"), "neap: pulling");
    let others = [submit(), submit()];
    others.iter().for_each(|job| cluster.await_output(&format!("logs {job}"), "waiting for another task's pull"));
    assert!(cluster.neap(&format!("why {first}")).contains("getting its image ready"));
    let hurried = cluster.neap(&format!("submit --time 1s --image {image} -- true"));
    cluster.expect(&hurried, json!({"end_reason": "time-limit"}));
    cluster.neap(&format!("cancel {first}"));
    cluster.expect(&first, json!({"state": "cancelled"}));
    cluster.crash("sim-1");
    signal(registry.process.0.id(), Signal::SIGCONT);
    cluster.neap(&format!("wait {}", others.join(" ")));
    let logs = others.map(|job| cluster.neap(&format!("logs {job}"))).join("\n");
    assert_eq!(["neap: pulled", "\none"].map(|words| logs.matches(words).count()), [1, 2], "{logs}");
}

#[test]
fn the_cache_keeps_to_its_size_and_evicts_only_what_is_not_in_use() {
    let Some(cluster) = with_images("nodes=1,gpus=1") else { return };
    cluster.reconfigure("sim-1", "image_cache_size = '30M'");
    for (tag, size) in [("a", "16M"), ("b", "16M"), ("huge", "40M")] {
        derive(&cluster, tag, &format!("head -c {size} /dev/zero >{tag}; tar -cf layer.tar {tag}"));
    }
    let await_folders = |wanted: &str| {
        let count = || shell(&cluster, "find state/nodes/sim-1/images -mindepth 2 -maxdepth 2 2>/dev/null | wc -l");
        eventually(|| Some(count()).filter(|count| count != wanted).map_or(Ok(()), Err));
    };
    let holder = cluster.script("submit --image oci:oci:a", &idle("pids"));
    cluster.pids("pids", 1);
    cluster.neap("run --image oci:oci:b -- true");
    // The holder's image, and what it has written there.
    await_folders("2");
    assert_eq!(cluster.neap(&format!("exec {holder} -- wc -c /a")), "16777216 /a");
    assert_fails(cluster.attempt("run --image oci:oci:huge -- true"), 1, &["image_cache_size, 30M"]);
    assert_eq!(text(&cluster.attempt("run --image oci:oci:a -- true").stderr), "");
    cluster.neap(&format!("cancel {holder}"));
    await_folders("1");
}
