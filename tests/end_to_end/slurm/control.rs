//! `scancel` and `scontrol`.

use serde_json::json;

use super::{lab, sh, shell};
use crate::cluster::{NEAP, assert_fails, until_exists};

#[test]
fn scancel_takes_only_what_is_named_and_matches_every_filter() {
    let cluster = lab("nodes=1,gpus=1");
    sh(&cluster, "sbatch -J grid -a 1-6%1 --wrap 'sleep 600'; sbatch -H -J 'g*' --wrap true");
    cluster.neap("submit --user bob --name grid --paused -- true");
    cluster.expect("1_1", json!({"state": "running"}));
    let left_after = |line: &str| sh(&cluster, &format!("{line} && squeue -h -S i -t pd,r -o %i | xargs"));
    assert_eq!(left_after("scancel 1_[2-3],1_6 99"), "1_1 1_[4-5%1] 8 9");
    assert_eq!(left_after("scancel --name 'g*'"), "1_1 1_[4-5%1] 9");
    assert_eq!(left_after("scancel --me --state PENDING -n grid"), "1_1 9");
    assert_eq!(left_after("scancel -n other 1 9"), "1_1 9");
    for (line, complaint) in [
        ("scancel", "No job identification"),
        ("scancel -u bob ''", "No job identification"),
        ("scancel --me --name=", "--name is empty"),
        ("scancel -s USR1 9", "still waiting"),
    ] {
        assert_fails(shell(&cluster, line).output().unwrap(), 1, &[complaint]);
    }
    let mut as_bob = shell(&cluster, "scancel 1 9");
    let token = cluster.neap("token create --user bob");
    as_bob.env("NEAP_URL", format!("http://{}", cluster.tcp_address())).env("NEAP_TOKEN", token);
    assert_fails(as_bob.output().unwrap(), 1, &["Kill job error on job id 1_1"]);
    cluster.expect("9", json!({"state": "cancelled", "cancelled_by": "bob"}));
    assert_eq!(left_after("true"), "1_1");
}

#[test]
fn scancel_signals_the_steps_or_the_script() {
    let cluster = lab("nodes=1,gpus=1");
    let body = |who| format!("trap 'echo {who} >>got' USR1; echo {who} >>ready; {}", until_exists("stop"));
    std::fs::write(cluster.path("step.sh"), body("step")).unwrap();
    let script = format!("#!/bin/sh\n{} step -- sh step.sh &\n{}\n", NEAP, body("script"));
    std::fs::write(cluster.path("job.sh"), script).unwrap();
    sh(&cluster, "sbatch job.sh");
    cluster.lines("ready", 2);
    assert_eq!(sh(&cluster, "squeue -hs -o %i"), "1.0\n1.batch");
    sh(&cluster, "scancel -s USR1 1");
    assert_eq!(cluster.lines("got", 1), ["step"]);
    sh(&cluster, "scancel --batch --signal=10 1");
    assert_eq!(cluster.lines("got", 2), ["step", "script"]);
    sh(&cluster, "scancel 1.0; until sacct -nP -j 1.0 -o state | grep -q CANCELLED; do sleep 0.02; done");
    cluster.touch("stop");
    cluster.expect("1", json!({"state": "succeeded"}));
}

#[test]
fn scontrol_changes_a_job_and_shows_the_result() {
    let cluster = lab("nodes=2,gpus=2");
    let shown =
        |keys: &str| sh(&cluster, &format!("scontrol show job=1 | tr ' ' '\\n' | grep -E '^({keys})=' | xargs"));
    sh(&cluster, "sbatch --begin now+1day -t 10 --requeue --wrap 'echo run >>runs; sleep 600'; scontrol hold 1");
    assert_eq!(shown("Priority|Reason"), "Priority=0 Reason=JobHeldUser");
    sh(
        &cluster,
        "scontrol update job 1 NumNodes=2 Gres=gpu:1 Name=renamed StartTime=now; scontrol release name=renamed",
    );
    cluster.lines("runs", 1);
    cluster.expect("1", json!({"state": "running"}));
    sh(&cluster, "scontrol update JobId=1 TimeLimit-=4 Comment=shorter; scontrol release 1");
    assert_eq!(
        shown("TimeLimit|NodeList|Comment|TresPerNode"),
        "TimeLimit=00:06:00 NodeList=sim-[1-2] Comment=shorter TresPerNode=gres:gpu:1"
    );
    sh(&cluster, "scontrol requeuehold 1");
    cluster.expect("1", json!({"state": "paused"}));
    assert_eq!(shown("JobState|Restarts|NodeList"), "JobState=PENDING Restarts=1 NodeList=");
    for (line, complaint) in [
        ("scontrol update JobId=1 QOS=high", "not supported: qos"),
        ("scontrol hold 99", "Invalid job id specified for job 99"),
        ("scontrol suspend 1", "`suspend` is not supported"),
    ] {
        assert_fails(shell(&cluster, line).output().unwrap(), 1, &[complaint]);
    }
    let lists =
        "unset NEAP_URL; SLURM_JOB_NODELIST='n[09-10]' scontrol show hostname; scontrol show hostlistsorted b2,b1";
    assert_eq!(sh(&cluster, lists), "n09\nn10\nb[1-2]");
}
