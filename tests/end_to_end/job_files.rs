//! Job files, scripts, and where a job runs and writes.

use std::fs;

use serde_json::json;

use crate::cluster::{Cluster, assert_fails, succeed, text};
use crate::programs::write_script;

fn as_windows_saves(text: &str) -> String {
    format!("\u{feff}{}", text.replace('\n', "\r\n"))
}

#[test]
fn flags_override_a_job_file() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    let job = "name = 'filed'\ngpus = 1\nmemory = '16 GiB'\npreemptible = true\ncommand = 'echo $A $B'\n[env]\nA = 1\nB = 2\n";
    fs::write(cluster.path("job.toml"), as_windows_saves(job)).unwrap();
    assert_eq!(cluster.neap("run -f job.toml -g 2 --env B=3 --preemptible=false"), "1 3");
    let request = &cluster.expect("1", json!({"name": "filed"}))["request"];
    assert_eq!(
        [&request["gpus"], &request["memory_bytes"], &request["preemptible"]],
        [&json!(2), &json!(16u64 << 30), &json!(false)]
    );
    assert_eq!(cluster.neap("run -f job.toml -- echo other"), "other");

    fs::write(cluster.path("model.toml"), "name = 'm'\nmin_gpu = 1\nmax_gpu = 4\ncommand = ['sleep', 600]").unwrap();
    cluster.neap("serve -f model.toml --max-replicas 2");
    cluster.expect("m", json!({"replicas": 2}));
    fs::write(cluster.path("bad.toml"), "command = 'true'\ngpsu = 1").unwrap();
    assert_fails(cluster.attempt("submit -f bad.toml"), 1, &["bad.toml has 1 problem", "line 2", "mean `gpus`"]);
    assert_fails(cluster.attempt("submit --retrys 2 -- true"), 2, &["--retries"]);
}

#[test]
fn the_values_of_a_policy_may_be_in_any_letter_case() {
    let policy = neap_policy::Policy::parse("[scheduling]\nrelease = 'ANY'\n[defaults]\nmax_gpus = 'Unlimited'");
    let written = policy.unwrap().to_toml();
    assert!(written.contains("release = \"any\"") && written.contains("max_gpus = \"unlimited\""), "{written}");
}

#[test]
fn a_job_has_the_environment_folder_and_files_that_it_asks_for() {
    let cluster = Cluster::simulated("nodes=2,gpus=0");
    let mut clean =
        cluster.with_script("run --clean-env --env KEPT --env NEW=a=b", "echo $KEPT $NEW ${SECRET-none} $HOME");
    clean.env("KEPT", "mine").env("SECRET", "x").env("HOME", "/home/someone");
    assert_eq!(succeed(clean), "mine a=b none /home/someone");

    fs::create_dir(cluster.path("work")).unwrap();
    let line = "run -N 2 --name ../x --chdir work --output logs/%x-%j.%r --error errors";
    cluster.script(line, "echo out $NEAP_RANK; echo error >&2");
    assert_eq!([0, 1].map(|rank| cluster.read(&format!("work/logs/.._x-2.{rank}"))), ["out 0\n", "out 1\n"]);
    assert_eq!(cluster.read("work/errors"), "error\nerror\n");
    assert!(cluster.neap("logs 2 --rank 1").contains("the output goes to logs/.._x-2.1"));
    assert_fails(cluster.attempt("run --output /proc/none/out -- true"), 126, &["cannot write to /proc/none/out"]);
    assert_fails(cluster.attempt("run --output %q -- true"), 2, &["%j (job)"]);
}

#[test]
fn a_slurm_script_runs_as_it_was_when_submitted() {
    let cluster = Cluster::simulated("nodes=1,gpus=4");
    let script = "#!/bin/bash -e\n#SBATCH --job-name=old\n#SBATCH --gres=GPU:2 --mem=16GB\n#SBATCH --time=90\n\
                  #SBATCH --array=5\n#SBATCH --output=%x_%A_%a.out\n#SBATCH --qos=normal2\n\
                  [[ $0 == \"$BASH_SOURCE\" ]]\necho $1 $SLURM_ARRAY_TASK_ID $CUDA_VISIBLE_DEVICES ${NEAP_SCRIPT##*/}\n";
    fs::write(cluster.path("train.sh"), as_windows_saves(script)).unwrap();
    cluster.neap("drain sim-1");
    let submitted = cluster.attempt("submit --name new train.sh word");
    assert!(text(&submitted.stderr).contains("train.sh: line 7: --qos changes nothing"), "{submitted:?}");
    fs::write(cluster.path("train.sh"), "echo changed").unwrap();
    cluster.neap("undrain sim-1");
    cluster.neap("wait 1");
    assert_eq!(cluster.read("new_1_5.out"), "word 5 0,1 train.sh\n");
    assert_eq!(cluster.json("show 1_5")["request"]["time"], "1h30m");

    write_script(&cluster.path("tools/here.sh"), "echo $0");
    assert_eq!(cluster.neap("run -- tools/here.sh"), "tools/here.sh");
    cluster.touch("empty.sh");
    assert_fails(cluster.attempt("submit empty.sh"), 1, &["empty.sh is empty"]);
    assert_fails(cluster.attempt("submit missing.sh"), 1, &["cannot read the script missing.sh"]);
}

#[test]
fn what_would_be_silently_lost_is_pointed_out() {
    let cluster = Cluster::simulated("nodes=1,gpus=1");
    fs::write(cluster.path("job.sh"), "#SBATCH -c 2\ntrue").unwrap();
    cluster.neap("run -- true");
    for (line, code, words) in [
        ("submit job.sh --dry-run", 0, "--dry-run goes to job.sh"),
        ("submit -- bash job.sh", 0, "#SBATCH lines of job.sh are ignored"),
        ("submit --env MASTER_PORT=1 -- true", 0, "neap sets MASTER_PORT itself"),
        ("submit --after-failure 1 -- true", 0, "was cancelled: it waited for job 1 to fail"),
        ("submit job.toml", 1, "-f job.toml"),
        ("submit --gres=gpu:1 job.sh", 2, "that is Slurm's; use --gpus"),
        ("submit --after afterok:1 job.sh", 2, "give only ids"),
    ] {
        assert_fails(cluster.attempt(line), code, &[words]);
    }

    fs::write(cluster.path("bare.sh"), "echo $SLURM_ARRAY_TASK_ID/$SLURM_ARRAY_TASK_COUNT").unwrap();
    let mut array = cluster.command("run --array 4-5%1 --output ~/log bare.sh");
    array.env("HOME", cluster.path("home"));
    succeed(array);
    assert_eq!(cluster.read("home/log"), "4/2\n5/2\n");
    let mut nested = cluster.command("run bare.sh");
    nested.env("NEAP_JOB_ID", "1").env("SLURM_ARRAY_TASK_ID", "7");
    assert_eq!(succeed(nested), "/");

    fs::write(cluster.path("mpi.sh"), "echo $SLURM_JOBID $OMPI_MCA_ras $OMPI_MCA_plm").unwrap();
    assert!(cluster.neap("run -e OMPI_MCA_plm=rsh mpi.sh").ends_with(" ^slurm rsh"));
}

#[test]
fn a_file_that_is_too_large_is_refused_without_being_read_and_so_is_an_endless_one() {
    let folder = Cluster::unstarted();
    fs::write(folder.path("trace.csv"), "submit,duration,gpus\n0,1,1").unwrap();
    fs::File::create(folder.path("huge")).unwrap().set_len(1 << 40).unwrap();
    for (line, phrase) in [
        ("submit -f FILE", "a job file may take 1M"),
        ("serve -f FILE", "a job file may take 1M"),
        ("policy apply FILE", "a policy may take 4M"),
        ("replay trace.csv --simulate nodes=1 --policy FILE", "a policy may take 4M"),
        ("policy import FILE", "a file of accounts may take 64M"),
        ("replay FILE --simulate nodes=1", "a trace may take 512M"),
    ] {
        for file in ["huge", "/dev/zero", "-"] {
            let mut command = folder.command(&line.replace("FILE", file));
            command.stdin(fs::File::open("/dev/zero").unwrap());
            assert_fails(command.output().unwrap(), 1, &["is too large", phrase]);
        }
    }
    assert_fails(folder.attempt("agent --config /dev/zero"), 1, &["is too large"]);
    // Cut off at one megabyte, this file would decode to a script within the size limit. It must still be refused.
    let script: Vec<u8> =
        format!("\u{feff}{}", "#\r\n".repeat(200_000)).encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(folder.path("long.sh"), script).unwrap();
    assert_fails(folder.attempt("submit long.sh"), 1, &["long.sh is too large"]);
}
