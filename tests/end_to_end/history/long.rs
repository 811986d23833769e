//! An archive that is larger than the memory of the processes that read it.

use std::fs;
use std::io::Read;
use std::process::{Command, Stdio};

use serde_json::Value;

use crate::cluster::{NEAP, Spawned, assert_fails, eventually, ids, peak_memory_kib, succeed, text};
use crate::site::Site;

const MAX_MEMORY_KIB: u64 = 48 << 10;

/// Builds a shell command with a low memory limit on each process. `script` gets the path of neap as `$0`.
fn with_little_memory(site: &Site, script: &str) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("ulimit -d {MAX_MEMORY_KIB}; {script}"), NEAP]);
    command.current_dir(site.folder.path()).env("NEAP_URL", &site.url).env_remove("NEAP_TOKEN");
    command
}

fn await_archived(site: &Site) {
    eventually(|| {
        let recent = site.attempt("jobs --last 1 --state cancelled --json").stdout;
        let id = serde_json::from_slice::<Value>(&recent).map_err(|error| error.to_string())?[0]["id"].to_string();
        let array = site.json(&format!("show {id}"))["element"]["array"].as_u64().map_or(id, |id| id.to_string());
        let said = text(&site.attempt(&format!("cancel {array}")).stderr);
        said.contains("long ago").then_some(()).ok_or(said)
    });
}

/// A site whose only node is drained, so that jobs wait until they are cancelled.
fn idle_site() -> Site {
    let site = Site::running(1, "archive_after = '0s'");
    site.neap("drain n1");
    site
}

#[test]
fn a_listing_has_each_job_once_and_in_order_wherever_it_is_kept() {
    let site = idle_site();
    let mut all = Vec::new();
    // Alternate waiting and archived jobs, in runs both shorter and longer than an archive bucket.
    for (turn, length) in [300, 700, 3, 2, 4500, 600, 10, 1].into_iter().enumerate() {
        let array: u64 = site.neap(&format!("submit --array 1-{length} -- true")).parse().unwrap();
        all.extend(array + 1..=array + length);
        if turn % 2 == 1 {
            site.neap(&format!("cancel {array}"));
            await_archived(&site);
        }
    }
    assert_eq!(ids(&site.json("jobs --all")), all);
    assert_eq!(site.neap("jobs --all --each").lines().count(), 1 + all.len());
    for last in [1, 11, 12, 700, 5500, 9000] {
        assert_eq!(ids(&site.json(&format!("jobs --all --last {last}"))), all[all.len().saturating_sub(last)..]);
    }
    assert_eq!(ids(&site.json("jobs --state cancelled")).len(), 700 + 2 + 600 + 1);
    assert_eq!(site.neap("jobs --all --json --user nobody"), "[]");
}

#[test]
fn a_long_listing_needs_little_memory_waits_for_nobody_and_never_ends_short_in_silence() {
    let mut site = idle_site();
    let (jobs, name) = (30_000, "n".repeat(60));
    let array = site.neap(&format!("submit --name {name} --array 1-{jobs} -- true"));
    site.neap(&format!("cancel {array}"));
    await_archived(&site);
    let listed = succeed(with_little_memory(&site, "exec $0 jobs --all --json"));
    assert_eq!(ids(&serde_json::from_str::<Value>(&listed).unwrap()).len(), jobs);
    let trace = with_little_memory(&site, "exec $0 usage --trace").output().unwrap();
    assert_fails(trace, 0, &["left out 30000 jobs"]);

    let stall = || {
        let mut listing = site.command("jobs --all --json");
        let mut listing = Spawned(listing.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap());
        listing.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
        listing
    };
    let mut stalled = [stall(), stall()];
    assert_eq!(site.neap("jobs --all --each").lines().count(), 1 + jobs);
    site.kill("c1");
    let (listing, mut said) = (&mut stalled[0].0, String::new());
    std::io::copy(listing.stdout.as_mut().unwrap(), &mut std::io::sink()).unwrap();
    listing.stderr.as_mut().unwrap().read_to_string(&mut said).unwrap();
    assert!(listing.wait().unwrap().code() == Some(3) && said.contains("broke off before its end"), "{said}");
}

#[test]
fn a_backup_and_a_restore_need_little_memory() {
    let mut site = idle_site();
    let job = site.neap(&format!("submit -- echo {0} {0} {0} {0}", "x".repeat(60_000)));
    site.neap(&format!("cancel {job}"));
    await_archived(&site);
    let before = site.json("jobs --all");
    let archive_size = |site: &Site| {
        site.with_journal(async |nats, _| nats.get_stream("NEAP_ARCHIVE").await.unwrap().cached_info().state.bytes)
    };
    // Pad the archive with copies of a real page. They go in a bucket of events, which job listings skip.
    site.with_journal(async |nats, _| {
        let archive = nats.get_stream("NEAP_ARCHIVE").await.unwrap();
        let page = archive.get_first_raw_message_by_subject("neap-archive.0", 1).await.unwrap().payload;
        for _ in 0..((2 * MAX_MEMORY_KIB) << 10) / page.len() as u64 {
            nats.publish(format!("neap-archive.{}", 1u64 << 56), page.clone()).await.unwrap().await.unwrap();
        }
    });
    site.kill("c1");
    site.start("c1");
    site.expect_leader();
    let peak = || peak_memory_kib(site.pid("c1"));
    let at_rest = peak();
    succeed(with_little_memory(&site, "exec $0 backup saved"));
    assert!(peak() - at_rest < MAX_MEMORY_KIB, "from {at_rest} KiB to {}", peak());

    ["c1", "nats1"].into_iter().for_each(|service| site.kill(service));
    fs::remove_dir_all(site.path("nats1")).unwrap();
    site.start("nats1");
    let endless = with_little_memory(&site, "exec $0 restore /dev/zero --config c1.toml").output().unwrap();
    assert_fails(endless, 1, &["not a whole backup"]);
    succeed(with_little_memory(&site, "cat saved | $0 restore /dev/stdin --config c1.toml"));
    let restored = archive_size(&site);
    assert!(restored > MAX_MEMORY_KIB << 10, "{restored}");
    succeed(with_little_memory(&site, "exec $0 restore saved --replace --config c1.toml"));
    assert_eq!(archive_size(&site), restored);
    site.start("c1");
    site.expect_leader();
    assert_eq!(site.json("jobs --all"), before);
}

#[test]
fn a_runaway_loop_is_stopped_under_a_policy_that_sets_no_limit() {
    let site = idle_site();
    (0..2).for_each(|_| _ = site.neap("submit --array 1-100000%1 -- true"));
    assert_fails(site.attempt("submit -- true"), 1, &["max_active_jobs is 200000"]);
    site.neap("submit --user other -- true");
    site.apply_policy("defaults.max_active_jobs = 'unlimited'");
    site.neap("submit -- true");
}
