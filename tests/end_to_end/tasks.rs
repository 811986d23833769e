//! What a task is given, and how it ends.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::process::Stdio;

use nix::sys::signal::Signal;
use serde_json::json;

use crate::cluster::{Cluster, NEAP, Spawned, assert_fails, await_death, eventually, idle, is_alive, signal, succeed};

#[test]
fn arguments_environment_and_directory_arrive_byte_for_byte() {
    let cluster = Cluster::simulated("nodes=1");
    let words: [&[u8]; 7] = [b"", b"a b", b"$HOME `id` *", b"caf\xe9", b"line\nbreak", b"--", b"--json"];
    let output = cluster.command("run -- printf %s\\0").args(words.map(OsStr::from_bytes)).output().unwrap();
    assert_eq!(output.stdout, [&words.join(&0)[..], &[0]].concat());

    let (name, value) = (OsStr::from_bytes(b"odd.n\xe4me"), OsStr::from_bytes(b"$x\n\xff=1"));
    let output = cluster.command("run -- printenv").arg(name).env(name, value).output().unwrap();
    assert_eq!(output.stdout, b"$x\n\xff=1\n");

    let folder = cluster.folder.path().canonicalize().unwrap().join(OsStr::from_bytes(b"f\xf6lder $x"));
    fs::create_dir(&folder).unwrap();
    let output = cluster.command("run -- pwd -P").current_dir(&folder).output().unwrap();
    assert_eq!(output.stdout, [folder.as_os_str().as_bytes(), b"\n"].concat());
}

#[test]
fn each_rank_learns_its_place_and_where_to_meet() {
    let cluster = Cluster::simulated("nodes=2,gpus=4");
    let mut submit = cluster.with_script("submit -N 2 -g 2", "env > rank$NEAP_RANK");
    submit.env("CUDA_VISIBLE_DEVICES", "7").env("NEAP_REPLICA", "3");
    let job = succeed(submit);
    cluster.neap(&format!("wait {job}"));
    let files = [cluster.read("rank0"), cluster.read("rank1")];
    let [zero, one] =
        files.each_ref().map(|file| file.lines().filter_map(|line| line.split_once('=')).collect::<BTreeMap<_, _>>());
    for (name, value) in [
        ("CUDA_VISIBLE_DEVICES", "0,1"),
        ("CUDA_DEVICE_ORDER", "PCI_BUS_ID"),
        ("NEAP_JOB_ID", &job),
        ("NEAP_ATTEMPT", "1"),
        ("NEAP_NODE", "sim-2"),
        ("NEAP_GPU_UUIDS", "SIMULATED-sim-2-0,SIMULATED-sim-2-1"),
        ("NEAP_NODES", "2"),
        ("MASTER_ADDR", "127.0.0.1"),
        ("MASTER_PORT", zero["MASTER_PORT"]),
        ("PET_MASTER_PORT", zero["MASTER_PORT"]),
        ("NODE_RANK", "1"),
        ("PET_NNODES", "2"),
        ("PET_NODE_RANK", "1"),
        ("PET_NPROC_PER_NODE", "2"),
    ] {
        assert_eq!(one[name], value, "{name}");
    }
    assert!(!one.contains_key("NEAP_REPLICA"));
    assert_eq!(cluster.script("run", "echo \"[${CUDA_VISIBLE_DEVICES-unset}]\""), "[]");
}

#[test]
fn each_replica_has_a_port_of_its_own_and_is_restarted_in_its_slot() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    cluster.script(
        "serve model --min-gpu 2",
        "echo $$ $PORT $NEAP_REPLICA $NEAP_NODE $NEAP_ATTEMPT >> log; exec sleep 600",
    );
    let lines = cluster.lines("log", 2);
    let rows: Vec<Vec<&str>> = lines.iter().map(|line| line.split(' ').collect()).collect();
    assert_eq!(rows.iter().map(|row| row[1].parse::<u16>().unwrap()).collect::<BTreeSet<_>>().len(), 2);
    signal(rows[0][0].parse().unwrap(), Signal::SIGKILL);
    assert!(cluster.lines("log", 3)[2].ends_with(&format!(" {} {} 2", rows[0][2], rows[0][3])));
}

/// A script that leaves behind a daemon: it has its own session, no parent and no environment, and ignores SIGTERM.
const DAEMON: &str = "(env -i setsid sh -c 'trap \"\" TERM; echo $$ >> daemon; exec sleep 600' &); until [ -s daemon ]; do sleep 0.02; done";

#[test]
fn a_daemon_ends_with_a_job_that_exits() {
    let cluster = Cluster::simulated("nodes=1");
    cluster.script("run --grace 100ms", DAEMON);
    assert!(!is_alive(cluster.pids("daemon", 1)[0]));
}

#[test]
fn a_daemon_ends_with_a_job_that_is_cancelled() {
    let cluster = Cluster::simulated("nodes=1");
    let job = cluster.script("submit --grace 100ms", &format!("{DAEMON}; sleep 600"));
    let daemon = cluster.pids("daemon", 1)[0];
    cluster.neap(&format!("cancel {job}"));
    assert_fails(cluster.attempt(&format!("wait {job}")), 1, &["cancelled"]);
    assert!(!is_alive(daemon));
}

#[test]
fn sigterm_reaches_children_that_are_forked_just_as_it_is_sent() {
    let cluster = Cluster::simulated("nodes=1");
    // A child that missed SIGTERM would keep the job alive for the grace period, which is longer than a test waits.
    let script = "for i in $(seq 2000); do sleep 600 & [ $i = 20 ] && echo >> forking; done; wait";
    let job = cluster.script("submit --grace 5m", script);
    cluster.lines("forking", 1);
    cluster.neap(&format!("cancel {job}"));
    cluster.expect(&job, json!({"state": "cancelled"}));
}

#[test]
fn a_shim_takes_another_task_with_nothing_left_of_the_last_and_is_replaced_if_it_dies() {
    let cluster = Cluster::simulated("nodes=1");
    let look = "echo $PPID ${LEFT:-} $(ls /proc/self/fd) $(umask) $(grep -E 'Sig(Blk|Ign)' /proc/self/status)";
    let first = cluster.script("run", look);
    assert_fails(cluster.with_script("run -e LEFT=over", "umask 0; sleep 600 & exit 3").output().unwrap(), 3, &[]);
    eventually(|| Some(cluster.script("run", look)).filter(|seen| *seen == first).ok_or(first.clone()));
    let shim = first.split(' ').next().unwrap().parse().unwrap();
    signal(shim, Signal::SIGKILL);
    await_death(shim);
    let job = cluster.script("submit", "true");
    cluster.expect(&job, json!({"state": "succeeded", "attempt": 1}));
}

#[test]
fn a_killed_shim_takes_its_processes_with_it() {
    let cluster = Cluster::simulated("nodes=1");
    let job = cluster.script("submit", "sleep 600 & printf '%s\\n' $PPID $$ $! >> pids; wait");
    let pids = cluster.pids("pids", 3);
    signal(pids[0], Signal::SIGKILL);
    assert_fails(cluster.attempt(&format!("wait {job}")), 1, &["its shim was killed"]);
    assert!(!pids.into_iter().any(is_alive));
}

#[test]
fn run_exits_with_the_jobs_code() {
    let cluster = Cluster::simulated("nodes=2");
    let run = |flags, script| cluster.with_script(flags, script).output().unwrap();
    assert_fails(run("run", "exit 7"), 7, &["exited with code 7"]);
    assert_fails(run("run", "kill -KILL $$"), 137, &["killed by SIGKILL"]);
    assert_fails(run("run", "kill -40 $$"), 168, &["killed by signal 40"]);
    assert_fails(run("run -N 2", "[ $NEAP_RANK = 1 ] && exit 5; sleep 600"), 5, &["rank 1 on sim-2"]);
    assert_fails(run("run -t 200ms", "sleep 600"), 143, &["time limit of 200ms"]);
    assert_fails(cluster.attempt("run -- /no/such/program"), 127, &["/no/such/program", "No such file or directory"]);
    assert_fails(cluster.attempt("run -- KEY=hunter2 true"), 1, &["starts with KEY=...", "put `env` before it"]);
    assert!(!cluster.neap("jobs --all").contains("hunter2"));
}

#[test]
fn a_missing_working_directory_is_named() {
    let cluster = Cluster::simulated("nodes=1");
    fs::create_dir(cluster.path("gone")).unwrap();
    cluster.neap("drain sim-1");
    let mut submit = cluster.command("submit -- true");
    submit.current_dir(cluster.path("gone"));
    let job = succeed(submit);
    fs::remove_dir(cluster.path("gone")).unwrap();
    cluster.neap("undrain sim-1");
    assert_fails(cluster.attempt(&format!("wait {job}")), 1, &["cannot enter the working directory", "/gone"]);
}

#[test]
fn the_submitters_umask_applies() {
    let cluster = Cluster::simulated("nodes=1");
    assert_eq!(cluster.script("run", &format!("umask 027; exec {NEAP} run -- sh -c umask")), "0027");
}

#[test]
fn ctrl_c_cancels_a_run_even_while_nobody_reads_its_output() {
    let cluster = Cluster::simulated("nodes=1");
    let mut run = cluster.with_script("run", format!("seq 1000000; {}", idle("pid")));
    let mut run = Spawned(run.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());
    let task = cluster.pids("pid", 1)[0];
    run.0.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    signal(run.0.id(), Signal::SIGINT);
    assert_eq!(eventually(|| run.0.try_wait().unwrap().ok_or("run goes on".to_owned())).code(), Some(130));
    assert!(!is_alive(task));
    cluster.expect("1", json!({"state": "cancelled"}));
}
