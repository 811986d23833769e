//! `--run-on`, steps, signals, and the standard input of `neap run`.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::cluster::{
    Cluster, NEAP, Spawned, assert_fails, await_death, idle, is_alive, noise, sorted, succeed, text, until_exists,
};
use crate::terminal::Terminal;

/// A cluster whose job 1 is an allocation of all its nodes and GPUs.
fn allocated(nodes: u32, gpus: u32) -> Cluster {
    let cluster = Cluster::simulated(&format!("nodes={nodes},gpus={gpus}"));
    cluster.neap(&format!("submit --run-on none -N {nodes} -g {gpus} -c 4"));
    cluster
}

fn steps(cluster: &Cluster, field: &str) -> Value {
    cluster.json("show 1")["steps"].as_array().into_iter().flatten().map(|step| step[field].clone()).collect()
}

#[test]
fn a_script_on_the_first_node_starts_steps_and_the_job_ends_with_it() {
    let cluster = Cluster::simulated("nodes=3,gpus=2");
    let probe = "echo $NEAP_PROCESS/$NEAP_PROCESSES $NEAP_NODE $CUDA_VISIBLE_DEVICES $LATE ${PWD##*/} $(ulimit -c)";
    let script = format!(
        "echo script; mkdir inner; cd inner; export LATE=late; ulimit -c 8; {NEAP} step -p 2 -g 1 -- sh -c '{probe}'
         {NEAP} step -- sh -c '{}' & until [ $(cat pids | wc -l) = 3 ]; do sleep 0.02; done 2>/dev/null",
        idle("pids")
    );
    let printed = cluster.script("run --run-on first -N 3 -g 2", &script);
    let line = |rank: u32| format!("{rank}/6 sim-{} {} late inner 8", rank / 2 + 1, rank % 2);
    assert_eq!(sorted(&printed), Vec::from_iter((0..6).map(line).chain(["script".to_owned()])));
    cluster.expect("1", json!({"state": "succeeded", "exit_code": 0}));
    assert!(!cluster.pids("inner/pids", 3).into_iter().any(is_alive));
    assert_eq!((steps(&cluster, "processes"), &steps(&cluster, "exit_code")[0]), (json!([6, 3]), &json!(0)));
    assert!(steps(&cluster, "finished_at")[1].is_string());
    assert!(cluster.neap("show 1").contains("sim-1,sim-2,sim-3"));

    assert_fails(cluster.attempt("run --run-on first -N 3 -- false"), 1, &["job 2 failed"]);
    assert_fails(cluster.attempt("step --job 2 -- true"), 1, &["only a running job can start a step"]);
    assert_fails(cluster.attempt("submit --run-on none -- true"), 1, &["leave out the command"]);
    assert_fails(cluster.attempt("submit --run-on first"), 1, &["no command"]);
}

#[test]
fn steps_take_turns_for_gpus_unless_they_overlap() {
    let cluster = allocated(1, 2);
    let hold = |name: &str| {
        let script = format!("echo $CUDA_VISIBLE_DEVICES >> {name}; {}", until_exists(&format!("end-{name}")));
        Spawned(cluster.with_script("step --job 1 -g 1", script).spawn().unwrap())
    };
    let (_first, first_gpu) = (hold("a"), cluster.lines("a", 1));
    let (mut second, second_gpu) = (hold("b"), cluster.lines("b", 1));
    assert_eq!([first_gpu, second_gpu], [["0"], ["1"]]);

    let mut third = cluster.with_script("step --job 1 -g 1", "echo $CUDA_VISIBLE_DEVICES >> c");
    let mut third = Spawned(third.stderr(File::create(cluster.path("said")).unwrap()).spawn().unwrap());
    assert_eq!(cluster.script("step --job 1 --overlap", "echo $CUDA_VISIBLE_DEVICES"), "0,1");
    cluster.await_text("said", "waiting for cores or GPUs");
    assert!(!cluster.path("c").exists());
    cluster.touch("end-b");
    assert!(second.0.wait().unwrap().success() && third.0.wait().unwrap().success());
    assert_eq!(cluster.lines("c", 1), ["1"]);

    assert_fails(
        cluster.attempt("step --job 1 -g 3 -- true"),
        1,
        &["asks for 0 cores and 3 GPUs", "has 4 cores and 2"],
    );
    assert_fails(cluster.attempt("step --job 1 -N 2 -- true"), 1, &["asks for 2 nodes"]);
    assert_fails(cluster.attempt("step --job 1 --on-nodes sim-9 -- true"), 1, &["not running on sim-9"]);
    assert_fails(cluster.attempt("step -- true"), 1, &["--job"]);
}

#[test]
fn a_step_carries_bytes_lines_and_exit_codes() {
    let cluster = allocated(2, 1);
    let bytes = noise(5_000_000);
    fs::write(cluster.path("in"), &bytes).unwrap();
    let mut step = cluster.with_script("step --job 1 --on-nodes sim-2", "cat; echo $NEAP_NODE >&2");
    let output = step.stdin(File::open(cluster.path("in")).unwrap()).output().unwrap();
    assert_eq!((output.status.code(), text(&output.stderr)), (Some(0), "sim-2\n".to_owned()));
    assert!(output.stdout == bytes, "{} bytes came back", output.stdout.len());

    let printed = cluster.script("step --job 1 -p 2 --label", "seq 20000; printf end");
    for rank in 0..4 {
        let own = printed.lines().filter_map(|line| line.strip_prefix(&format!("[process {rank}] ")));
        assert!(own.eq((1..=20000).map(|number| number.to_string()).chain(["end".to_owned()])), "process {rank}");
    }

    let run =
        |flags: &str, script: &str| cluster.with_script(&format!("step --job 1 {flags}"), script).output().unwrap();
    assert_fails(
        run("", "[ $NEAP_PROCESS = 1 ] && exit 3; sleep 600"),
        3,
        &["process 1, on sim-2: exited with code 3"],
    );
    assert_fails(run("--keep-going", "exit $((NEAP_PROCESS + 4))"), 5, &["code 4", "code 5"]);
    assert_fails(run("--time 1s", "sleep 600"), 143, &["time limit"]);
    assert_fails(cluster.attempt("step --job 1 -- no-such-program"), 127, &["cannot start no-such-program"]);
    assert_eq!(cluster.script("run", &format!("{NEAP} step --job 1 -- yes | head -n 1")), "y");
}

#[test]
fn a_step_has_a_terminal() {
    let cluster = allocated(1, 1);
    let mut terminal = Terminal::open(&cluster.command("step --job 1 --pty -- env PS1=ready> bash --norc"));
    terminal.see("ready>");
    terminal.press("stty size; exit 7\r");
    terminal.see("30 200");
    assert_eq!(terminal.exit_code(), Some(7));
    assert!(!terminal.is_raw());
}

#[test]
fn a_step_outlives_the_services_and_not_its_client() {
    let cluster = allocated(2, 1);
    let script = format!("echo $$ >> pids; {}; echo survived", until_exists("go"));
    let mut step = cluster.with_script("step --job 1", script);
    let mut step = Spawned(step.stdout(File::create(cluster.path("out")).unwrap()).spawn().unwrap());
    cluster.pids("pids", 2);
    ["coordinator", "sim-2"].into_iter().for_each(|service| cluster.crash(service));
    assert_eq!(steps(&cluster, "finished_at"), json!([null]));
    cluster.touch("go");
    assert!(step.0.wait().unwrap().success());
    assert_eq!((cluster.lines("out", 2).concat(), steps(&cluster, "exit_code")), ("survived".repeat(2), json!([0])));

    let script = format!("setsid sh -c '{}' & wait", idle("orphans"));
    let killed = Spawned(cluster.with_script("step --job 1", script).spawn().unwrap());
    let orphans = cluster.pids("orphans", 2);
    drop(killed);
    orphans.into_iter().for_each(await_death);
    assert_eq!(cluster.script("step --job 1", "echo $CUDA_VISIBLE_DEVICES"), "0\n0");
    assert!(steps(&cluster, "finished_at")[1].is_string());
}

#[test]
fn a_signal_reaches_only_the_processes_that_it_is_for() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    let traps = |who: &str| format!("for s in USR1 USR2; do trap \"echo $s {who} >> got\" $s; done; echo $$ >> ready");
    let task = format!("{}; trap \"echo TERM >> terms\" TERM; {}", traps("step"), until_exists("end"));
    let script = format!("{}; {NEAP} step -- sh -c '{task}' & until wait; do :; done", traps("script"));
    cluster.script("submit --run-on first -N 2", &script);
    cluster.pids("ready", 3);
    let send = |arguments: &str, expected: &[&str]| {
        cluster.neap(&format!("signal 1 {arguments}"));
        assert_eq!(sorted(&cluster.lines("got", expected.len()).join("\n")), expected);
        fs::remove_file(cluster.path("got")).unwrap();
    };
    send("USR1 --to command", &["USR1 script"]);
    send("sigusr2 --step 0", &["USR2 step", "USR2 step"]);
    send("10", &["USR1 script", "USR1 step", "USR1 step"]);
    assert_fails(cluster.attempt("signal 1 USR1 --step 5"), 1, &["is not running step 5"]);
    assert_fails(cluster.attempt("signal 1 ALRM"), 1, &["no process that handles SIGALRM"]);
    assert_fails(cluster.attempt("signal 1 LOUD"), 2, &["is not a signal"]);

    // The node and the step's client both ask for a stop, and each process must hear of it once.
    cluster.neap("cancel 1");
    cluster.lines("terms", 2);
    cluster.touch("end");
    cluster.expect("1", json!({"state": "cancelled"}));
    assert_eq!(cluster.read("terms"), "TERM\nTERM\n");
    assert_fails(cluster.attempt("signal 1 USR1"), 1, &["only a running job can get a signal"]);
}

#[test]
fn a_warning_to_the_steps_leaves_them_time_to_save_on_every_node() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    let save = format!("echo warned >> got; {}; echo saved >> got; exit", until_exists("go"));
    let task = format!("trap \"{save}\" USR1; echo $$ >> ready; {}", until_exists("never"));
    let script = format!("{NEAP} step --on-nodes sim-2 -- sh -c '{task}'; true");
    cluster.script("submit --run-on first -N 2 --signal USR1@60s --signal-to steps --grace 2m", &script);
    cluster.pids("ready", 1);
    cluster.neap("pause 1");
    cluster.lines("got", 1);
    cluster.touch("go");
    // The script exits with 0, though its work is not done.
    cluster.expect("1", json!({"state": "paused"}));
    assert_eq!(cluster.read("got"), "warned\nsaved\n");
}

#[test]
fn a_script_that_ignores_a_step_cut_by_the_time_limit_has_not_succeeded() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    let script = format!("{NEAP} step --on-nodes sim-2 -- sleep 600; true");
    cluster.script("submit --run-on first -N 2 --time 2s", &script);
    let job = cluster.expect("1", json!({"state": "failed"}));
    assert!(job["message"].as_str().unwrap().contains("time limit"), "{job}");
}

#[test]
fn run_gives_its_input_to_rank_0_of_each_attempt() {
    let cluster = Cluster::simulated("nodes=2,gpus=1");
    let bytes = noise(1_000_000);
    fs::write(cluster.path("in"), &bytes).unwrap();
    let run = |flags: &str, script: &str| {
        let mut command = cluster.with_script(&format!("run {flags}"), script);
        command.stdin(File::open(cluster.path("in")).unwrap());
        succeed(command)
    };
    run("--retries 1", "cat > copy-$NEAP_ATTEMPT; [ $NEAP_ATTEMPT = 2 ]");
    assert!(["copy-1", "copy-2"].iter().all(|copy| fs::read(cluster.path(copy)).unwrap() == bytes));
    assert_eq!(sorted(&run("-N 2", "echo $NEAP_RANK $(wc -c)")), ["0 1000000", "1 0"]);
    assert_eq!(run("--stdin=false", "wc -c"), "0");
    assert_eq!(run("", "echo unread"), "unread");
}
