use neap_import::job::{sbatch, script};
use neap_spec::request::JobRequest;

fn script_of(options: &str) -> String {
    options.lines().map(|line| format!("#SBATCH {line}\n")).collect()
}

#[track_caller]
fn honoured(options: &str) -> JobRequest {
    let read = sbatch::parse(&script_of(options), &JobRequest::default()).unwrap();
    assert_eq!(read.remarks, []);
    read.request
}

#[test]
fn the_common_options_are_honoured_in_every_spelling() {
    let long = "--job-name=\"my job\"  # why not\n--account ml\n--partition=gpu\n--nodes=2\n--gres=gpu:A100:4\n\
                --cpus-per-task=8\n--mem=16 GiB\n--time=1-12\n--array=0-9%2\n--dependency=afterok:1:2_3,afterany:4\n\
                --output=%x-%j.out\n--chdir=/data";
    let short = "-J 'my job' -Aml -p gpu\n-N2 -G a100:8 -c 8\n--mem 16384\n-t 36:00:00 -a 0-9%2\n\
                 -d AfterOK:1:2_3,afterany:4 -o %x-%j.out -D /data";
    for job in [long, short].map(honoured) {
        let texts = [job.name, job.bank, job.queue, job.gpu_model, job.time, job.array].map(Option::unwrap);
        assert_eq!(texts, ["my job", "ml", "gpu", "a100", "1d12h", "0-9%2"]);
        assert_eq!((job.nodes, job.gpus, job.cores, job.memory_bytes), (Some(2), Some(4), Some(8), Some(16 << 30)));
        assert_eq!((job.after[1].to_string(), job.after_any.len()), ("2_3".to_owned(), 1));
        assert_eq!((job.output, job.directory), (Some("%x-%j.out".into()), Some("/data".into())));
    }
    assert_eq!(honoured("--depend=afterok:1 --part gpu").after.len(), 1);
    assert_eq!(honoured("--gpus-per-node=2\n--mem-per-gpu=10G").memory_bytes, Some(20 << 30));
    assert_eq!(honoured("--gres=gpu\n--ntasks=1\n--signal=B:USR1@90").signal.unwrap(), "USR1@1m30s");
}

#[test]
fn a_time_means_what_it_does_to_slurm() {
    for (written, meant) in
        [("90", "1h30m"), ("6:30", "6m30s"), ("2:00:00", "2h"), ("1-2:30", "1d2h30m"), ("2-0", "2d")]
    {
        assert_eq!(honoured(&format!("--time={written}")).time.unwrap(), meant);
    }
    assert_eq!([honoured("-t UNLIMITED").time, honoured("-t 0").time], [None, None]);
}

#[test]
fn each_line_that_is_not_honoured_is_named() {
    let options = "--mail-type=END\n--exclusive\n--partiton=gpu\n--gres=gpu:1,scratch:9\n--ntasks-per-node=4\n-c 2";
    let text = script_of(options)
        + "##SBATCH --off\nsrun train $SLURM_PROCID $SLURM_JOB_ID\n#SBATCH --time=5\n#SBTACH -N 2\n# batch -x\n";
    let read = sbatch::parse(&text, &JobRequest::default()).unwrap();
    let wanted = [(1, "--mail-type"), (2, "--exclusive"), (3, "mean --partition"), (4, "scratch"), (5, "script once")];
    let wanted =
        wanted.into_iter().chain([(8, "no srun"), (8, "SLURM_PROCID"), (9, "after the first command"), (10, "SBTACH")]);
    assert_eq!(read.remarks.len(), 9, "{:?}", read.remarks);
    for (remark, (line, words)) in read.remarks.iter().zip(wanted) {
        assert!(remark.line == line && remark.message.contains(words), "{remark}");
    }
    assert_eq!((read.request.cores, read.request.time), (Some(8), None));
    assert_eq!(read.request.env, [("SLURM_CPUS_PER_TASK".into(), Some("2".into()))]);
}

#[test]
fn what_is_ambiguous_or_unsafe_to_ignore_is_refused() {
    for (options, line, words) in [
        ("-N 2\n--gpus=3", 2, "come out even"),
        ("--dependency=singleton", 1, "only afterok"),
        ("--dependency=afterok:$JOB", 1, "only afterok"),
        ("--dependancy=afterok:1", 1, "mean --dependency"),
        ("--begin=now+1hour", 1, "too soon"),
        ("-J my job", 1, "in quotes"),
        ("-J “job”", 1, "plain quote"),
        ("--mem=lots", 1, "not a size"),
        ("--time", 1, "no value"),
    ] {
        let problem = sbatch::parse(&script_of(options), &JobRequest::default()).err().unwrap().remove(0);
        assert!(problem.line == line && problem.message.contains(words), "{options}: {problem}");
    }
}

#[test]
fn only_the_marks_of_an_editor_are_removed_from_a_script() {
    for saved in [&b"\xef\xbb\xbfa\r\nb\r\n"[..], b"a\rb\r", b"\xff\xfea\0\r\0\n\0b\0\n\0"] {
        assert_eq!(script::normalise(saved).unwrap(), b"a\nb\n");
    }
    assert_eq!(script::normalise(b"# caf\xe9\nprintf '1\r2'\n").unwrap(), b"# caf\xe9\nprintf '1\r2'\n");
}
