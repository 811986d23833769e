//! `salloc`.

use serde_json::json;

use super::{lab, sh, shell};
use crate::cluster::{assert_fails, until_exists};

#[test]
fn the_command_runs_here_and_its_exit_ends_the_job() {
    let cluster = lab("nodes=2,gpus=1");
    let line = "salloc -N 2 -n 3 sh -c 'echo $SLURM_JOB_NODELIST $SLURM_TASKS_PER_NODE ${NEAP_NODE-here}; exit 4' 2>&1; echo $?";
    let expected = "salloc: Granted job allocation 1\nsim-[1-2] 2,1 here\nsalloc: Relinquishing job allocation 1\n4";
    assert!(sh(&cluster, line).ends_with(expected));
    cluster.expect("1", json!({ "state": "failed", "exit_code": 4, "name": "interactive" }));
    assert_fails(shell(&cluster, "salloc no-such-program").output().unwrap(), 1, &["no-such-program"]);
    cluster.expect("2", json!({ "state": "failed" }));
}

#[test]
fn a_wait_that_is_given_up_leaves_no_job() {
    let cluster = lab("nodes=1,gpus=1");
    sh(&cluster, "salloc --no-shell --gpus 1");
    cluster.expect("1", json!({ "state": "running" }));
    assert_fails(shell(&cluster, "salloc --immediate --gpus 1 true").output().unwrap(), 1, &["nodes are busy"]);
    cluster.expect("2", json!({ "state": "cancelled" }));
    let mut waiting = shell(&cluster, "exec salloc --gpus 1 true 2>said").spawn().unwrap();
    cluster.await_text("said", "job 3 queued and waiting");
    crate::cluster::signal(waiting.id(), nix::sys::signal::Signal::SIGINT);
    assert_eq!(waiting.wait().unwrap().code(), Some(1));
    cluster.expect("3", json!({ "state": "cancelled" }));
}

#[test]
fn the_command_is_signalled_when_the_allocation_is_revoked_if_it_asks_to_be() {
    let cluster = lab("nodes=1,gpus=0");
    let line = format!("exec salloc -KUSR1 sh -c 'trap \"exit 9\" USR1; echo up >up; {}'", until_exists("never"));
    let mut running = shell(&cluster, &line).spawn().unwrap();
    cluster.await_text("up", "up");
    cluster.neap("cancel 1");
    assert_eq!(running.wait().unwrap().code(), Some(9));
}
