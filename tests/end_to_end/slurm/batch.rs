//! `sbatch`, and what a script for Slurm finds in its job.

use std::fs;

use serde_json::json;

use super::{lab, sh, shell};
use crate::cluster::{assert_fails, text};

#[test]
fn a_script_runs_once_with_variables_that_describe_the_whole_job() {
    let cluster = lab("nodes=3,gpus=2,cores=8");
    let script = "#!/bin/bash\n#SBATCH -N 3 -n 5 -J lost\n#SBATCH -c 2 --gres=gpu:1 --mem=1G\n\
                  echo $1 $SLURM_JOB_NAME $SLURM_JOB_NODELIST $SLURM_NTASKS $SLURM_TASKS_PER_NODE $SLURM_JOB_CPUS_PER_NODE\n\
                  echo $SLURM_GPUS_ON_NODE $SLURM_MEM_PER_NODE $SLURMD_NODENAME ${NODE_RANK-none} ${PET_NNODES-none}\nexit 7\n";
    fs::write(cluster.path("job.sh"), script).unwrap();
    let printed = sh(&cluster, "SBATCH_JOB_NAME=kept sbatch --wait job.sh --word; echo $?; cat slurm-1.out");
    assert_eq!(printed, "Submitted batch job 1\n7\n--word kept sim-[1-3] 5 2(x2),1 4(x3)\n1 1024 sim-1 none none");
}

#[test]
fn files_are_named_opened_and_read_as_in_slurm() {
    let cluster = lab("nodes=1,gpus=0");
    let script = "mkdir in; echo fed >in/food; echo old | tee in/a in/b >/dev/null
        sbatch -QW -D in -i food -o a -e %x.%s.%3j --wrap 'cat; echo $SLURM_SUBMIT_DIR >&2'
        printf '#!/bin/sh\\necho new' | sbatch -QW -o in/b --open-mode append
        cat in/a in/b; [ $(cat in/wrap.batch.001) -ef . ]";
    assert_eq!(sh(&cluster, script), "fed\nold\nnew");
    let array = "sbatch -QW -a 1-5:2 --wrap 'echo $SLURM_ARRAY_TASK_STEP; exit $((SLURM_ARRAY_TASK_ID % 5))'; echo $?; cat slurm-3_5.out";
    assert_eq!(sh(&cluster, array), "3\n2");
    assert_eq!(sh(&cluster, "sbatch -QW --wrap 'kill -9 $$'; echo $?"), "1");
}

#[test]
fn the_commands_stay_first_on_path_whatever_a_script_does_to_it() {
    let cluster = lab("nodes=1,gpus=0");
    let setup = "mkdir real; printf '#!/bin/sh\\necho real' >real/sbatch; chmod +x real/sbatch
        echo \"export PATH=$PWD/real:/usr/bin:/bin FROM=profile\" >.bash_profile; echo 'MINE=read' >mine";
    sh(&cluster, setup);
    for (flags, script, expected) in [
        ("--export=NIL", "#!/bin/sh\necho ${SECRET-hidden}; sbatch -V", "hidden"),
        ("--export=NONE", "#!/bin/bash -eu\necho ${SECRET-hidden} $FROM; sbatch -V", "hidden profile"),
        ("--export=SECRET,ABSENT,FROM=flag", "#!/bin/bash\necho $SECRET $FROM; sbatch -V", "1 flag"),
        ("", "#!/bin/bash -l\necho $FROM $MINE; sbatch -V", "profile read"),
        ("", "#!/bin/bash\n. ~/.bash_profile; echo $FROM; sbatch -V", "profile"),
        ("", "#!/bin/bash\nPATH=/absent; nothing 2>&-; echo $?; sbatch -V", "127"),
    ] {
        fs::write(cluster.path("job.sh"), script).unwrap();
        let printed = sh(&cluster, &format!("SECRET=1 BASH_ENV=$PWD/mine sbatch -QW -o out {flags} job.sh && cat out"));
        assert_eq!(printed, format!("{expected}\nslurm 22.05.8"), "{script}");
    }
}

#[test]
fn a_long_name_an_export_before_all_and_gpus_for_each_task_mean_what_they_do_to_slurm() {
    let cluster = lab("nodes=2,gpus=2");
    let script = "A=caller C=caller sbatch -QW -o out -J $(printf %0200d 0) --export=A=1,B=2,ALL,C=3 -N 2 --gpus-per-task 2 \
        --wrap 'echo ${#SLURM_JOB_NAME} $A $B $C $SLURM_NTASKS $SLURM_GPUS_ON_NODE'; cat out";
    assert_eq!(sh(&cluster, script), "128 caller 2 3 2 2");
}

#[test]
fn a_job_is_listed_with_what_it_asked_for() {
    let cluster = lab("nodes=2,gpus=0,cores=8");
    let script = "sbatch -QH -N 2 -n 4 -c 2 --mem 0 --wrap true
        sbatch -QH -N 2 --ntasks-per-node 2 -c 2 --mem 1G <<<'#!/bin/sh'; squeue -h -S i -o '%c %m %o'";
    assert_eq!(sh(&cluster, script), "2 0 (null)\n4 1G (null)");
}

#[test]
fn a_job_that_a_job_submits_inherits_nothing_of_its_size() {
    let cluster = lab("nodes=2,gpus=1,cores=8");
    let inner = "#!/bin/sh\necho $SLURM_JOB_ID $SLURM_NNODES ${SLURM_NTASKS-no} ${SLURM_CPUS_PER_TASK-no} ${SLURM_GPUS_ON_NODE-no}";
    fs::write(cluster.path("inner.sh"), inner).unwrap();
    let script = "sbatch -QW -N 2 -n 2 -c 2 --gres gpu --wrap 'sbatch -QW -o out inner.sh'; cat out";
    assert_eq!(sh(&cluster, script), "2 1 no no no");
}

#[test]
fn an_option_is_honoured_noted_or_refused_and_a_refusal_submits_nothing() {
    let cluster = lab("nodes=2,gpus=2");
    for (words, code, phrase) in [
        ("--gres gpu:3 --wrap true", 1, "Batch job submission failed"),
        ("--licenses a --wrap true", 1, "--licenses: not supported"),
        ("-N 1 : -N 1 --wrap true", 1, "heterogeneous"),
        ("--time soon --wrap true", 255, "--time"),
        ("--nodez 1 --wrap true", 255, "unrecognized option"),
        ("<<<true", 1, "does not look like a batch script"),
        ("<<<$'#!/bin/sh\\n#PBS -l nodes=2\\ntrue'", 1, "#PBS"),
        ("--test-only -N 2 --wrap true", 0, "on nodes sim-[1-2]"),
    ] {
        assert_fails(shell(&cluster, &format!("sbatch {words}")).output().unwrap(), code, &[phrase]);
    }
    let trial = shell(&cluster, "srun --test-only -p default true").output().unwrap();
    assert_fails(trial, 0, &["in partition default"]);
    let held = shell(&cluster, "sbatch --parsable -H --reservation a --exclusive -x sim-1 -d singleton --wrap true")
        .output()
        .unwrap();
    assert_eq!(
        (text(&held.stdout).trim(), text(&held.stderr).trim()),
        ("1", "sbatch: --reservation changes nothing: a reservation's users get its nodes without asking")
    );
    let request = &cluster.expect("1", json!({ "state": "paused" }))["request"];
    assert_eq!(
        json!([request["exclusive"], request["exclude_nodes"], request["singleton"]]),
        json!([true, ["sim-1"], true])
    );
}

#[test]
fn neap_submit_runs_a_script_on_each_node_unless_it_starts_its_own_tasks() {
    let cluster = lab("nodes=2,gpus=0");
    let report = "#SBATCH -N 2 --ntasks-per-node 1\necho $SLURM_NODEID $SLURM_JOB_NODELIST $(printenv | grep -c ^SLURM_NTASK.=) >>$1\n";
    fs::write(cluster.path("each.sh"), report).unwrap();
    fs::write(cluster.path("first.sh"), format!("{report}command -v srun")).unwrap();
    cluster.neap("run each.sh each");
    cluster.neap("run first.sh first");
    assert_eq!(sh(&cluster, "sort each; cat first"), "0 sim-[1-2] 0\n1 sim-[1-2] 0\n0 sim-[1-2] 1");

    // This is the form in which release 3afa9a4 stored a script.
    let stored = json!({ "command": ["old.sh"], "nodes": 2, "cores": 2, "directory": cluster.folder.path(),
        "script": "echo $SLURM_NODEID $SLURM_NNODES $SLURM_CPUS_PER_TASK $NODE_RANK >>$SLURM_SUBMIT_DIR/old # srun" });
    assert_eq!(cluster.http("POST /v1/jobs", &stored.to_string()).1["id"], 3);
    cluster.neap("wait 3");
    assert_eq!(sh(&cluster, "sort old"), "0 2 2 0\n1 2 2 1");
}

#[test]
fn each_rank_empties_a_file_of_its_own() {
    let cluster = lab("nodes=2,gpus=0");
    sh(&cluster, "echo old | tee own-0 own-1");
    cluster.script("run -N 2 --truncate --output own-%r", "echo new");
    assert_eq!(sh(&cluster, "cat own-*"), "new\nnew");
}

#[test]
fn a_stopped_job_is_told_why_in_its_error_file_before_it_gets_sigterm() {
    let cluster = lab("nodes=2,gpus=0");
    let script = "#!/bin/bash\n#SBATCH -N 2 -o out -e err --open-mode append\n\
                  trap 'echo caught >&2; exit' TERM; echo >>ready; sleep 600 & wait\n";
    fs::write(cluster.path("job.sh"), script).unwrap();
    sh(&cluster, "sbatch job.sh; sbatch -H job.sh");
    for (runs, command) in [(1, "scontrol requeue 1"), (2, "scancel 1; scontrol release 2")] {
        cluster.lines("ready", runs);
        cluster.expect("1", json!({"state": "running"}));
        sh(&cluster, command);
    }
    cluster.expect("1", json!({"state": "cancelled"}));
    cluster.lines("ready", 3);
    cluster.neap("update 2 --time 1s");
    cluster.expect("2", json!({"state": "failed"}));
    let lines = sh(&cluster, "sed -E 's/AT [0-9-]{10}T[0-9:]{8}/AT -/; s/^slurmstepd: error: //' out err | sort");
    let expected = "*** JOB 1 ON sim-1 CANCELLED AT - ***\n*** JOB 1 ON sim-1 CANCELLED AT - DUE TO JOB REQUEUE ***\n\
                    *** JOB 2 ON sim-1 CANCELLED AT - DUE TO TIME LIMIT ***\ncaught\ncaught\ncaught";
    assert_eq!(lines, expected);
    assert_eq!(sh(&cluster, "head -2 err | cut -c1-6"), "slurms\ncaught");
}

#[test]
fn no_requeue_keeps_a_script_from_running_twice() {
    let cluster = lab("nodes=1,gpus=1");
    sh(&cluster, "printf '#!/bin/sh\\n#SBATCH --no-requeue -G 1\\necho >>runs; exec sleep 600' >job.sh; sbatch job.sh");
    cluster.lines("runs", 1);
    assert_fails(shell(&cluster, "scontrol requeue 1").output().unwrap(), 1, &["may run only once"]);
    cluster.neap("submit --retries 1 job.sh");
    let request = &cluster.expect("2", json!({}))["request"];
    assert_eq!((&request["run_once"], &request["retries"]), (&json!(false), &json!(1)));
}
