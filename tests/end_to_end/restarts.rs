//! Services that die, and what the journal and the shims keep.

use std::fs;

use neap_protocol::codec;
use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::cluster::{Cluster, Spawned, assert_fails, await_death, eventually, idle, is_alive, signal, until_exists};
use crate::site::Site;

#[test]
fn jobs_and_policy_survive_each_service() {
    let cluster = Cluster::simulated("nodes=1,gpus=2");
    cluster.neap("limits set ada --max-running-jobs 1");
    let running = cluster.script("submit --user ada -g 1", &idle("pids"));
    let held = cluster.script("submit --user ada -g 1", "true");
    let task = cluster.pids("pids", 1)[0];
    for service in ["coordinator", "nats", "sim-1"] {
        cluster.crash(service);
        assert_eq!(cluster.script("run -g 1", "echo $CUDA_VISIBLE_DEVICES"), "1", "after {service}");
        cluster.expect(&held, json!({"state": "held"}));
    }
    assert!(is_alive(task) && cluster.pids("pids", 1) == [task]);
    cluster.neap(&format!("cancel {running}"));
    cluster.neap(&format!("wait {held}"));
    assert!(!is_alive(task));
}

#[test]
fn an_exit_code_is_kept_while_the_agent_is_away() {
    let cluster = Cluster::simulated("nodes=1");
    let job = cluster.script("submit", &format!("echo $$ >> pid; {}; exit 9", until_exists("go")));
    cluster.pids("pid", 1);
    signal(cluster.service("sim-1"), Signal::SIGSTOP);
    cluster.touch("go");
    eventually(|| fs::metadata(cluster.path("state/nodes/sim-1/tasks/1.exit")).map_err(|error| error.to_string()));
    cluster.crash("sim-1");
    cluster.expect(&job, json!({"state": "failed", "exit_code": 9}));
}

#[test]
fn nothing_is_acknowledged_before_it_is_stored() {
    let cluster = Cluster::simulated("nodes=1");
    let nats = cluster.service("nats");
    signal(nats, Signal::SIGSTOP);
    let mut submit = cluster.with_script("submit", idle("pids"));
    let mut submit = Spawned(submit.stdout(fs::File::create(cluster.path("id")).unwrap()).spawn().unwrap());
    // The append has timed out and is being retried, so the server gets it more than once after SIGCONT.
    cluster.await_text("state/coordinator.log", "cannot append");
    assert!(submit.0.try_wait().unwrap().is_none() && cluster.read("id").is_empty());
    signal(nats, Signal::SIGCONT);
    assert!(submit.0.wait().unwrap().success());
    cluster.crash("coordinator");
    assert_eq!(cluster.json("jobs --all").as_array().unwrap().len(), 1);
    cluster.pids("pids", 1);
}

#[test]
fn decisions_and_programs_larger_than_a_message_get_through() {
    let cluster = Cluster::simulated("nodes=1");
    let users = (0..20_000).map(|number| format!("[[association]]\nuser = \"user-{number:040}\"\nmax_gpus = 3\n"));
    fs::write(cluster.path("large.toml"), users.collect::<String>()).unwrap();
    cluster.neap("policy apply large.toml");
    let policy = cluster.neap("policy show");
    cluster.crash("coordinator");
    assert!(policy.len() > 1 << 20 && cluster.neap("policy show") == policy);

    let submit_with = |variables: usize| {
        let environment = (0..variables).map(|number| (format!("LARGE_{number}"), "x".repeat(100_000)));
        cluster.command("submit -- true").envs(environment).output().unwrap()
    };
    cluster.neap("drain sim-1");
    assert!((0..4).all(|_| submit_with(4).status.success()));
    cluster.neap("undrain sim-1");
    cluster.neap("wait 1 2 3 4");
    assert_fails(submit_with(6), 1, &["the most is 512K"]);
}

#[test]
fn two_coordinators_cannot_share_a_socket() {
    let cluster = Cluster::simulated("nodes=1");
    assert_fails(
        cluster.attempt("coordinator --config state/coordinator.toml"),
        1,
        &["another coordinator is serving"],
    );
}

#[test]
fn a_grace_runs_on_while_every_service_is_dead() {
    let mut site = Site::running(1, "");
    let script = "trap 'echo >> signalled' TERM; echo $$ >> pid; while :; do sleep 0.05; done";
    let job = site.script("submit --grace 3s", script);
    let task = site.pids("pid", 1)[0];
    site.neap(&format!("cancel {job}"));
    site.lines("signalled", 1);
    ["c1", "n1", "nats1"].into_iter().for_each(|service| site.kill(service));
    await_death(task);
    ["nats1", "n1", "c1"].into_iter().for_each(|service| site.start(service));
    assert_eq!(site.expect(&job, json!({"state": "cancelled"}))["tasks"][0]["exit"]["code"], 137);
}

/// Only `starts.0` and `starts.1` are synced before a task starts, so a power cut can lose any other record.
#[test]
fn a_power_cut_that_loses_or_tears_the_records_of_tasks_starts_none_twice() {
    let mut site = Site::running(1, "");
    // Freeze the agent, so that the coordinator journals the starts and is killed before it hears that they happened.
    site.signal("n1", Signal::SIGSTOP);
    let jobs = [(); 2].map(|()| site.script("submit", &format!("echo $PPID >> pids; {}", idle("pids"))));
    site.kill("c1");
    site.signal("n1", Signal::SIGCONT);
    let pids = site.pids("pids", 4);
    site.kill("n1");
    pids.iter().for_each(|&pid| signal(pid, Signal::SIGSTOP));
    pids.iter().for_each(|&pid| signal(pid, Signal::SIGKILL));
    ["n1/tasks", "n1/output"].iter().for_each(|folder| fs::remove_dir_all(site.path(folder)).unwrap());
    fs::create_dir(site.path("n1/tasks")).unwrap();
    site.touch("n1/tasks/2.task");
    for path in ["n1/starts.0", "n1/starts.1"].map(|file| site.path(file)) {
        let mut record: Value = codec::decode(&fs::read(&path).unwrap()).unwrap();
        record["boot"] = "an earlier one".into();
        record["checksum"] =
            crc32fast::hash(&codec::encode(&["boot", "journal", "tasks"].map(|key| &record[key]))).into();
        fs::write(path, codec::encode(&record)).unwrap();
    }
    site.start("c1");
    site.start("n1");
    for job in jobs {
        site.expect(&job, json!({"state": "failed", "message": "the task on n1: the node restarted"}));
    }
    site.neap("run -- true");
    assert_eq!(site.pids("pids", 4), pids);
}

#[test]
fn after_a_reboot_tasks_are_known_to_be_gone_and_only_requeue_runs_again() {
    let mut site = Site::running(1, "");
    let script = |file| format!("echo $NEAP_ATTEMPT >> {file}; echo $PPID >> pids; {}", idle("pids"));
    let (plain, requeued) =
        (site.script("submit", &script("plain")), site.script("submit --requeue", &script("requeued")));
    let pids = site.pids("pids", 4);
    site.kill("n1");
    pids.iter().for_each(|&pid| signal(pid, Signal::SIGSTOP));
    pids.iter().for_each(|&pid| signal(pid, Signal::SIGKILL));
    // Imitate a reboot by changing the records' boot id. They hold no process id, so nothing else would differ.
    let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap();
    for path in [1, 2].map(|task| site.path(&format!("n1/tasks/{task}.task"))) {
        let mut record = fs::read(&path).unwrap();
        let at = record.windows(boot.len()).position(|window| window == boot.as_bytes()).unwrap();
        record[at] = b'X';
        fs::write(path, record).unwrap();
    }
    site.start("n1");
    site.expect(&plain, json!({"state": "failed", "message": "the task on n1: the node restarted"}));
    site.expect(&requeued, json!({"state": "running", "attempt": 2}));
    assert_eq!((site.lines("plain", 1), site.lines("requeued", 2)), (vec!["1".into()], vec!["1".into(), "2".into()]));
}
