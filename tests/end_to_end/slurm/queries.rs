//! `squeue`, `sacct` and `sinfo`.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;

use serde_json::json;

use super::{lab, sh, shell};
use crate::cluster::{Cluster, NEAP, assert_fails, eventually};
use crate::site::Site;

#[test]
fn squeue_prints_sorts_filters_and_folds() {
    let cluster = lab("nodes=2,gpus=2,cores=4");
    sh(&cluster, "sbatch -J wide -N 2 --gres gpu:2 -t 2-0 --comment 'a note' --wrap 'sleep 600'");
    cluster.expect("1", json!({"state": "running"}));
    sh(&cluster, "sbatch -J grid -a 1-3,7%2 --gres gpu:1 --wrap true; sbatch -J last -d afterany:1 --wrap true");
    for (options, lines) in [
        ("-o '%i %t %D %R'", "2_[1-3,7%2] PD 1 (Resources)\n7 PD 1 (Dependency)\n1 R 2 sim-[1-2]"),
        ("-r -S -K -n grid -o %i=%A", "2_7=6\n2_3=5\n2_2=4\n2_1=3"),
        ("-j 2_7,7 -o '%i|%r|%E'", "2_7|JobArrayTaskLimit|(null)\n7|Dependency|afterany:1(unfulfilled)"),
        ("--me --states=r -w sim-2 -O 'name:.6|,timelimit:.3|,gres:|,comment:'", "  wide|2-00:00:00|gres:gpu:2|a note"),
        ("-u somebody-else", ""),
        ("-j ''", ""),
    ] {
        assert_eq!(sh(&cluster, &format!("squeue -h {options}")), lines, "{options}");
    }
    assert_eq!(sh(&cluster, "SQUEUE_FORMAT='%.3i %j' SQUEUE_STATES=R squeue"), "JOB NAME\n  1 wide");
    assert_eq!(sh(&cluster, "squeue -hj1 -O stdout:"), cluster.path("slurm-1.out").display().to_string());
    let span = sh(&cluster, "export SLURM_TIME_FORMAT=%s; echo $(( $(squeue -hj1 -o %e-%S) ))");
    assert_eq!(span, "172800");

    let start = sh(&cluster, "export SLURM_TIME_FORMAT=%s; echo $(( $(squeue -hj 2_1 -o %S) - $(squeue -hj1 -o %e) ))");
    assert!(start.parse::<i64>().unwrap().abs() < 120, "it is expected {start} s after the job in its way");

    sh(&cluster, "scancel 7");
    assert_eq!([sh(&cluster, "squeue -hj 7"), sh(&cluster, "squeue -hj 7 -t all -o %T")], ["", "CANCELLED"]);
    for (line, complaint) in [
        ("squeue -j 99", "Invalid job id specified"),
        ("squeue -t asleep", "Invalid job state specified: asleep"),
        ("squeue -O size", "specification: size"),
        ("squeue --json", "--json is not supported"),
        ("sacct -T", "--truncate is not supported"),
    ] {
        assert_fails(shell(&cluster, line).output().unwrap(), 1, &[complaint]);
    }
}

/// A site that archives each job as soon as it has ended.
fn forgetful_lab(nodes: u32) -> Site {
    let site = Site::running(nodes, "archive_after = '0s'");
    site.neap("slurm link bin");
    site
}

fn await_archived(cluster: &Cluster) {
    eventually(|| Some(sh(cluster, "squeue -h -t cd,ca,f,to")).filter(|left| !left.is_empty()).map_or(Ok(()), Err));
}

fn pages_read(site: &Site) -> u64 {
    let (mut socket, mut reply) = (UnixStream::connect(site.path("c1.sock")).unwrap(), String::new());
    socket.write_all(b"GET /metrics HTTP/1.1\r\nHost: neap\r\nConnection: close\r\n\r\n").unwrap();
    socket.read_to_string(&mut reply).unwrap();
    reply.lines().find_map(|line| line.strip_prefix("neap_archive_pages_read_total ")).unwrap().parse().unwrap()
}

#[test]
fn sacct_says_how_each_job_and_step_ended_after_it_is_archived() {
    let cluster = forgetful_lab(2);
    cluster.script(
        "submit --name steps -N 2 --run-on first",
        &format!("{0} step -- true; {0} step -N 1 -- false; exit 3", NEAP),
    );
    cluster.script("submit --name late --time 1s --grace 1s", "exec sleep 600");
    sh(&cluster, "sbatch -J shot --wrap 'kill -9 $$'; sbatch -J unwanted -H -a 1-4 --wrap true; scancel 4");
    assert_fails(cluster.attempt("wait 1 2 3 4"), 1, &["time limit"]);
    await_archived(&cluster);
    let uid = nix::unistd::getuid();
    assert_eq!(
        sh(&cluster, "sacct -nXP -S now-1hour -o JobID,JobName,State,ExitCode"),
        format!("1|steps|FAILED|3:0\n2|late|TIMEOUT|0:0\n3|shot|FAILED|0:9\n4_[1-4]|unwanted|CANCELLED by {uid}|0:0")
    );
    assert_eq!(
        sh(&cluster, "sacct -nP -j 1 -o jobid,state,nnodes,derived"),
        "1|FAILED|2|1:0\n1.batch|FAILED|1|\n1.0|COMPLETED|2|\n1.1|FAILED|1|"
    );
    assert_eq!(
        sh(&cluster, "SACCT_FORMAT=jobid%-5,state sacct -j 1.1 -j 4_2"),
        "JobID      State \n----- ---------- \n1.1       FAILED \n4_2   CANCELLED+"
    );
    assert_eq!(sh(&cluster, "sacct -nXp --delimiter=, -s to -S now-1hour -E now -o jobname"), "late,");
    assert_eq!(sh(&cluster, "sacct -nX -S now-2hours -E now-1hour"), "");
    assert_eq!(sh(&cluster, "sacct -nXP -j 4_2 -o workdir"), cluster.folder.path().display().to_string());
    cluster.expect("1", json!({"nodes": ["n1", "n2"], "end_reason": "exited"}));
}

#[test]
fn polling_for_a_job_reads_only_its_own_part_of_the_archive() {
    let cluster = forgetful_lab(1);
    sh(&cluster, "sbatch -H -a 1-5000 --wrap true; scancel 1; sbatch -W --wrap true; sbatch -H --wrap true");
    await_archived(&cluster);
    let pages_read_by = |line: &str, printed: &str| {
        let before = pages_read(&cluster);
        assert_eq!(sh(&cluster, line), printed);
        pages_read(&cluster) - before
    };
    let whole = pages_read_by("sacct -nX --array -S 2020-01-01 -o jobid | wc -l", "5001");
    assert_eq!(pages_read_by("sacct -nP -j 5003 -o state", "PENDING"), 0);
    let one = pages_read_by("sacct -nXP -j 5002 -o state", "COMPLETED");
    // The archive has twenty buckets, of which one is read twice.
    assert!(one > 0 && one * 2 < whole, "{one} of {whole} pages");
    let later = pages_read_by("sacct -nX -S now+2hours", "");
    assert!(later * 2 < whole, "{later} of {whole} pages");
}

#[test]
fn a_run_of_like_jobs_takes_one_row_and_loses_nothing() {
    let cluster = lab("nodes=1,gpus=1");
    sh(
        &cluster,
        "for options in -Ja -Ja -Ja '-Ja -t5' -Jb '-Jb -a3,9' '-Jb -a4'; do sbatch -H $options --wrap true; done",
    );
    let (_, batches) = cluster.http("GET /v1/job-rows", "");
    let rows = batches[0]["jobs"].as_array().unwrap();
    assert_eq!(Vec::from_iter(rows.iter().map(|row| row["id"].clone())), [1, 4, 5, 7, 10]);
    assert_eq!(
        sh(&cluster, "squeue -hr -o %i,%j,%l | sed s/,UNLIMITED// | xargs"),
        "1,a 2,a 3,a 4,a,5:00 5,b 6_3,b 6_9,b 9_4,b"
    );
}

#[test]
fn sinfo_groups_nodes_by_what_it_prints() {
    let cluster = lab("nodes=3,gpus=2,cores=4,memory=8G");
    sh(
        &cluster,
        "sbatch -p default -w sim-1 --gres gpu:1 -c 1 --wrap 'sleep 600'; scontrol update NodeName=sim-3 State=DRAIN",
    );
    cluster.expect("1", json!({"state": "running"}));
    for (options, lines) in [
        ("-o '%P %t %N'", "default* drain sim-3\ndefault* mix sim-1\ndefault* idle sim-2"),
        ("-o '%D %m %C %F'", "3 8192 1/7/4/12 1/1/1/3"),
        (
            "-N -t mix,idle -O 'nodehost: ,gresused:'",
            "sim-1 gpu:h100:1(IDX:0)\nsim-2 gpu:h100:0(IDX:N/A)\nsim-3 gpu:h100:0(IDX:N/A)",
        ),
        ("-t down", "default*     up   infinite      0    n/a"),
        ("-R -o '%N %E'", "sim-3 Drained"),
    ] {
        assert_eq!(sh(&cluster, &format!("sinfo -h {options}")), lines, "{options}");
    }
    let policy = "[[queue]]\nname = 'short'\ndefault = true\nmax_time = '2h'\n[[queue]]\nname = 'long'";
    cluster.apply_policy(policy);
    sh(&cluster, "scontrol update nodename=sim-3 state=resume; sbatch -H --wrap true");
    assert_eq!(sh(&cluster, "sinfo -h -o '%P %l %A'"), "long infinite 1/2\nshort* 2:00:00 1/2");
    assert_eq!(sh(&cluster, "sinfo -h -o %D"), "3");
    assert!(sh(&cluster, "scontrol -o show partition short").contains(" MaxTime=02:00:00 "));
    assert!(sh(&cluster, "scontrol show node sim-1").contains("   AllocTRES=cpu=1,gres/gpu=1"));
    let queues = cluster.neap("queues");
    let short: Vec<&str> = queues.lines().last().unwrap().split_whitespace().collect();
    assert_eq!(short, ["short", "0", "-", "2h", "3", "0", "1", "the", "default"]);
}
