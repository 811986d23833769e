//! `srun`, inside a job and outside one.

use std::fs;

use serde_json::json;

use super::{lab, sh, shell};
use crate::cluster::{Cluster, assert_fails, until_exists};
use crate::terminal::Terminal;

/// Runs a script in a job, and returns its standard output.
#[track_caller]
fn in_job(cluster: &Cluster, flags: &str, script: &str) -> String {
    fs::write(cluster.path("job.sh"), format!("#!/bin/bash\n{script}\n")).unwrap();
    sh(cluster, &format!("sbatch -QW {flags} -o out -e err job.sh || ! cat err >&2 && cat out"))
}

#[test]
fn each_task_finds_its_place_in_its_variables() {
    let cluster = lab("nodes=3,gpus=2,cores=8");
    let script = r#"srun -x sim-1 -N2 -n3 -m cyclic --gpus-per-task 1 bash -c 'for name in PROCID LOCALID NODEID GTIDS NTASKS \
        NNODES JOB_NUM_NODES STEP_ID STEP_NODELIST STEP_TASKS_PER_NODE GPUS_ON_NODE STEP_GPUS; do words+=" $(printenv SLURM_$name)"
        done; echo $words $SLURMD_NODENAME $CUDA_VISIBLE_DEVICES $((SLURM_TASK_PID == $$))' | sort
        srun -N1 -n1 --gres=none sh -c 'echo ${SLURM_GPUS_ON_NODE-no}${CUDA_VISIBLE_DEVICES} $SLURM_STEP_ID'"#;
    let expected = "0 0 0 0,2 3 2 3 0 sim-[2-3] 2,1 2 0 sim-2 0 1\n1 0 1 1 3 2 3 0 sim-[2-3] 2,1 1 0 sim-3 0 1\n\
                    2 1 0 0,2 3 2 3 0 sim-[2-3] 2,1 2 1 sim-2 1 1\nno 1";
    assert_eq!(in_job(&cluster, "-N3 -n6 --gres=gpu:2", script), expected);
}

#[test]
fn a_step_waits_for_the_cores_of_another_unless_it_overlaps() {
    let cluster = lab("nodes=1,gpus=2,cores=8");
    let script = format!(
        "srun -n1 -c1 -G1 sh -c 'touch up; {}' & {}
        srun -n1 --exact -G1 printenv CUDA_VISIBLE_DEVICES; SLURM_EXIT_IMMEDIATE=9 srun -I true; echo $?
        srun --overlap -n1 printenv CUDA_VISIBLE_DEVICES; srun -n1 ls go & touch go; wait",
        until_exists("go"),
        until_exists("up")
    );
    assert_eq!(in_job(&cluster, "-n2 -G2", &script), "1\n9\n0,1\ngo");
}

#[test]
fn streams_go_where_the_options_say() {
    let cluster = lab("nodes=2,gpus=0,cores=4");
    let script = r#"both='echo out $SLURM_PROCID; echo err $SLURM_PROCID >&2'; echo old | tee one task-0 >kept
        srun -l -o one sh -c "$both"; sort one
        srun -o task-%t -e error-%s sh -c "$both"; cat task-0 task-1; sort error-1
        srun -l -o kept --open-mode=append -n1 -e none sh -c "$both"; cat kept
        srun -o 1 -e node-%N sh -c "$both"; cat node-sim-2
        echo in | srun -l -i 1 cat; srun -i task-%t -o 0 cat; srun -i task-1 cat
        srun -n1 -u sh -c 'test -t 1 && echo unbuffered'"#;
    let expected = "0: err 0|0: out 0|1: err 1|1: out 1|out 0|out 1|err 0|err 1|old|0: out 0|out 1|err 1|1: in|out 0|\
                    out 1|out 1|unbuffered";
    assert_eq!(in_job(&cluster, "-N2", script).replace('\n', "|"), expected);
}

#[test]
fn a_task_gets_its_command_folder_and_variables() {
    let cluster = lab("nodes=1,gpus=0,cores=4");
    let script = r#"mkdir in; printf '#!/bin/sh\necho ${A-no} ${B-no} ${PWD##*/} "$@"' >in/probe; chmod +x in/probe
        export A=1; srun -n1 -D in --export=B=2 probe; srun -n1 -D in --export=ALL,B=3 probe
        printf '1 echo one %%o\n* echo rest %%t\n' >programs; srun -l --multi-prog programs last | sort"#;
    assert_eq!(in_job(&cluster, "-n2", script), "no 2 in\n1 3 in\n0: rest 0 last\n1: one 0 last");
}

#[test]
fn a_step_exits_as_its_worst_task_and_can_end_the_others() {
    let cluster = lab("nodes=2,gpus=0,cores=4");
    let script = r#"first='[ $SLURM_PROCID = 0 ] && exit 3; exec sleep 600'
        for flags in -K -W1 -t0:01; do srun $flags sh -c "$first"; echo $?; done
        srun sh -c 'exit $((5 - SLURM_PROCID))'; echo $?; srun absent; echo $?
        srun -o /dev/null/x true; echo $?; srun -I20 echo the room is free"#;
    assert_eq!(in_job(&cluster, "-N2", script), "143\n143\n143\n5\n2\n1\nthe room is free\nthe room is free");
    let said = cluster.read("err");
    for phrase in ["srun: error: sim-1: task 0: Exited with exit code 3", "TIME LIMIT", "cannot write to /dev/null/x"] {
        assert!(said.contains(phrase), "{said}");
    }
}

#[test]
fn outside_a_job_it_makes_one_that_ends_as_the_step_does() {
    let cluster = lab("nodes=2,gpus=2,cores=4");
    let script =
        "echo fed | srun -N2 -G4 -J own sh -c 'echo $(cat) $SLURM_JOB_NAME $SLURM_JOB_NODELIST $SLURM_GPUS_ON_NODE'";
    assert_eq!(sh(&cluster, script), "fed own sim-[1-2] 2\nfed own sim-[1-2] 2");
    cluster.expect("1", json!({"state": "succeeded"}));
    assert_eq!(sh(&cluster, "srun sh -c 'exit 6'; echo $?"), "6");
    cluster.expect("2", json!({"state": "failed", "exit_code": 6, "name": "sh"}));

    let script = format!("srun sh -c 'touch up; exec sleep 600' & {}; kill $!; wait $!; echo $?", until_exists("up"));
    assert_eq!(sh(&cluster, &script), "143");
    cluster.expect("3", json!({"state": "failed"}));

    assert_fails(shell(&cluster, "srun -t 0:04 sleep 600").output().unwrap(), 143, &["job 4", "time limit"]);
    let listed = "srun -m arbitrary -w sim-2,sim-2,sim-2,sim-1 -l printenv SLURMD_NODENAME | sort";
    assert_eq!(sh(&cluster, listed), "0: sim-2\n1: sim-2\n2: sim-2\n3: sim-1");
    assert_eq!(sh(&cluster, "srun -n1 -w sim-2,sim-1 printenv SLURM_JOB_NODELIST"), "sim-1");

    let mut terminal = Terminal::open(&shell(&cluster, "srun --pty sh -c 'tty; read line; echo got $line'"));
    terminal.see("/dev/pts/");
    terminal.press("this\r");
    terminal.see("got this");
    assert_eq!(terminal.exit_code(), Some(0));
}

#[test]
fn a_step_joins_a_running_job_and_is_refused_what_that_job_lacks() {
    let cluster = lab("nodes=2,gpus=2,cores=4");
    sh(&cluster, "sbatch -N2 -J host --gres=gpu:1 --mem=1G --wrap 'sleep 600'; sbatch --hold --wrap true");
    cluster.expect("1", json!({"state": "running"}));
    let from_another_job = "SLURM_JOB_ID=9 SLURM_NTASKS=9 srun --jobid 1 printenv SLURM_JOB_NAME";
    assert_eq!(sh(&cluster, from_another_job), "host\nhost");
    assert_eq!(sh(&cluster, "SLURM_JOB_ID=1 srun -n1 printenv SLURM_JOB_NODELIST"), "sim-[1-2]");
    for (flags, phrase) in [
        ("-N3", "Only allocated 2 nodes"),
        ("--gres=gpu:2", "the job has 1 on a node"),
        ("--gres=gpu:k80:1", "not k80"),
        ("--mem=2G", "the job has 1G"),
        ("-C fast", "--constraint"),
        ("--task-prolog=/bin/true", "--task-prolog"),
        ("--gpu-bind=map_gpu:1", "GPU 1"),
        ("--jobid 2", "no nodes"),
    ] {
        assert_fails(shell(&cluster, &format!("srun --jobid 1 {flags} true")).output().unwrap(), 1, &[phrase]);
    }
}
