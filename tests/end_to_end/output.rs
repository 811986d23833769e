//! Jobs' output, as `run` and `logs` show it.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::process::Stdio;

use serde_json::json;

use crate::cluster::{Cluster, Spawned, assert_fails, eventually, text, until_exists};

#[test]
fn output_larger_than_a_message_arrives_whole_and_in_order() {
    let cluster = Cluster::simulated("nodes=1");
    let bytes: Vec<u8> =
        (0u32..1_000_000).flat_map(|number| number.wrapping_mul(2_654_435_761).to_le_bytes()).collect();
    fs::write(cluster.path("data"), &bytes).unwrap();
    assert!(cluster.attempt("run -- cat data").stdout == bytes);
    assert!(cluster.attempt("logs 1").stdout == bytes);
    assert!(cluster.attempt("logs -f 1").stdout == bytes);
}

#[test]
fn run_keeps_the_two_streams_apart_and_logs_shows_both() {
    let cluster = Cluster::simulated("nodes=1");
    let run = cluster.with_script("run", "echo out; echo err >&2").output().unwrap();
    assert_eq!((text(&run.stdout), text(&run.stderr)), ("out\n".into(), "err\n".into()));
    assert_eq!(cluster.neap("logs 1"), "out\nerr");
    let record = json!({"task": 1, "index": 0, "attempt": 1, "stream": "stderr", "text": "err\n"});
    assert_eq!(cluster.json("logs 1 --stream stderr"), record);
}

#[test]
fn ranks_interleave_by_whole_lines() {
    let cluster = Cluster::simulated("nodes=2");
    let printed = cluster.script("run -N 2 --label", "for i in $(seq 500); do printf $NEAP_RANK:; echo $i; done");
    for rank in 0..2 {
        let own: Vec<&str> = printed.lines().filter_map(|line| line.strip_prefix(&format!("[rank {rank}] "))).collect();
        let wanted: Vec<String> = (1..=500).map(|number| format!("{rank}:{number}")).collect();
        assert_eq!(own, wanted);
        assert_eq!(cluster.neap(&format!("logs 1 --rank {rank}")), wanted.join("\n"));
    }
    assert_fails(cluster.attempt("logs 1 --rank 2"), 1, &["no such task"]);
}

#[test]
fn following_goes_through_every_attempt() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    let script = "echo attempt $NEAP_ATTEMPT; [ $NEAP_ATTEMPT = 2 ] || exec sleep 600";
    let job = cluster.script("submit -g 1 --preemptible", script);
    let mut follow = cluster.command(&format!("logs -f {job}"));
    let mut follower =
        Spawned(follow.stdout(File::create(cluster.path("seen")).unwrap()).stderr(Stdio::null()).spawn().unwrap());
    cluster.lines("seen", 1);
    cluster.neap("run -g 1 -- true");
    assert!(follower.0.wait().unwrap().success());
    assert_eq!(cluster.read("seen"), "attempt 1\nattempt 2\n");
    assert_eq!(cluster.neap(&format!("logs {job}")), "attempt 1\nattempt 2");
    assert_eq!(cluster.neap(&format!("logs {job} --attempt 2")), "attempt 2");
}

#[test]
fn every_replica_keeps_its_output_after_it_is_gone() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    let job = cluster.script("serve model --max-gpu 2", "echo from $NEAP_NODE; echo >> up; exec sleep 600");
    cluster.lines("up", 2);
    cluster.neap("cancel model");
    cluster.expect(&job, json!({"state": "cancelled"}));
    assert_eq!(cluster.neap(&format!("logs {job}")), "from sim-1\nfrom sim-2");
}

fn with_a_small_cap() -> Cluster {
    let cluster = Cluster::simulated("nodes=1");
    cluster.reconfigure("sim-1", "output_cap = '64K'");
    cluster
}

#[test]
fn an_attached_reader_gets_every_byte_however_slow_it_is() {
    let cluster = with_a_small_cap();
    let script = format!("echo first; {}; seq 500000; echo >> ended", until_exists("go"));
    let wanted: String = (1..=500_000).map(|number| format!("{number}\n")).collect();
    for job in ["1", "2"] {
        let mut command = match job {
            "1" => cluster.with_script("run", &script),
            _ => cluster.command(&format!("logs -f {}", cluster.script("submit", &script))),
        };
        let mut reader = Spawned(command.stdout(Stdio::piped()).spawn().unwrap());
        let (mut output, mut seen) = (BufReader::new(reader.0.stdout.take().unwrap()), String::new());
        output.read_line(&mut String::new()).unwrap();
        cluster.touch("go");
        // The reader has stopped reading, so the job blocks once its output reaches the cap.
        eventually(|| {
            Some(cluster.neap(&format!("logs {job}")).len()).filter(|&kept| kept > 30_000).ok_or("little".into())
        });
        cluster.crash("sim-1");
        assert!(!cluster.path("ended").exists());
        output.read_to_string(&mut seen).unwrap();
        assert!(seen == wanted && reader.0.wait().unwrap().success(), "{} of {} bytes", seen.len(), wanted.len());
        ["go", "ended"].iter().for_each(|file| fs::remove_file(cluster.path(file)).unwrap());
    }
}

#[test]
fn output_over_the_cap_keeps_its_start_and_end_and_says_so() {
    let cluster = with_a_small_cap();
    cluster.neap(&format!("wait {}", cluster.neap("submit -- seq 100000")));
    let logs = cluster.attempt("logs 1");
    let printed = text(&logs.stdout);
    assert!(printed.starts_with("1\n2\n") && printed.ends_with("\n99999\n100000\n") && printed.len() <= 64 << 10);
    assert!(text(&logs.stderr).contains("output was not kept"));
    for job in ["1".to_owned(), cluster.neap("submit --array 1-2 -- seq 100000")] {
        assert_fails(cluster.attempt(&format!("wait {job}")), 0, &["succeeded", "was not kept", "output_cap"]);
    }
}

#[test]
fn a_reader_that_leaves_ends_the_command_quietly() {
    let cluster = Cluster::simulated("nodes=1");
    let read_one_line = |mut command: std::process::Command| {
        let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
        BufReader::new(child.stdout.take().unwrap()).read_line(&mut String::new()).unwrap();
        let output = child.wait_with_output().unwrap();
        (output.status.code(), text(&output.stderr))
    };
    let script = format!("seq 200000; {}", until_exists("never"));
    assert_eq!(read_one_line(cluster.with_script("run", script)), (Some(141), String::new()));
    cluster.expect("1", json!({"state": "cancelled"}));
    cluster.neap("run -- seq 200000");
    assert_eq!(read_one_line(cluster.command("logs 2")), (Some(0), String::new()));

    let quiet = cluster.script("submit", "echo one line; exec sleep 600");
    assert_eq!(read_one_line(cluster.command(&format!("logs -f {quiet}"))), (Some(0), String::new()));

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    for line in ["jobs --all", "nodes --json", "policy show", "show 1"] {
        let output = cluster.command(line).stdout(writer.try_clone().unwrap()).output().unwrap();
        assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), String::new()), "{line}");
    }
}
