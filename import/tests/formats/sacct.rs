use neap_import::trace::{self, TraceJob};

use crate::{assert_refused, each, jobs};

const SAMPLE: &str = include_str!("../../../fuzz/seeds/trace/sacct");

fn left_out(text: &str) -> Vec<String> {
    trace::parse(text).unwrap().left_out.iter().map(|each| format!("{}: {}", each.id, each.reason)).collect()
}

#[test]
fn jobs_are_read_and_steps_are_not() {
    let first = TraceJob {
        id: "7".into(),
        user: Some("alice".into()),
        bank: Some("ml".into()),
        queue: Some("gpu".into()),
        submit: 1_709_287_200,
        duration: 90_000,
        time_limit: Some(172_800),
        gpus: 4,
        cores: Some(16),
        nodes: Some(2),
        preemptible: false,
    };
    let [one, other] = jobs(SAMPLE).try_into().unwrap();
    assert_eq!(one, first);
    assert_eq!((&*other.id, other.duration, other.time_limit), ("8_10", 330, None));
    assert_eq!(left_out(SAMPLE), ["9: it never started"]);
}

#[test]
fn a_job_name_may_hold_anything() {
    let odd = SAMPLE.replace("train", "\"a|b").replace("sweep", "c\"").replace("wait", "x||y");
    for text in [odd.replace('\n', "|\n"), odd, SAMPLE.replace("7.batch", "7")] {
        assert_eq!(trace::parse(&text), trace::parse(SAMPLE), "{text}");
    }
    let unclear =
        "JobID|JobName|User|Comment|Submit|Elapsed|State|AllocTRES\n1|a|b|c|d|0|5|FAILED|\n2|e|f|g|0|5|FAILED|";
    assert_refused(unclear, 2, "9 cells for 8");
}

#[test]
fn gpus_are_counted_once_from_the_best_column() {
    let text = "JobIDRaw|Submit|ElapsedRaw|TimelimitRaw|State|NNodes|NCPUS|AllocTRES|ReqTRES|AllocGRES|ReqGRES
        1|0|9|90|COMPLETED|1|2|gres/gpu:a100=2,gres/gpu:v100=1,gres/gpumem=8G|gres/gpu=1||
        2|0|9|90|COMPLETED|1K|1.50K||gres/gpu=2K||
        3|0|9|90|COMPLETED|2|2|cpu=4||gpu:v100:8|gpu:1
        4|0|9|90|COMPLETED|2|2||||PER_NODE:gpu:3
        5|0|9|90|COMPLETED|1|2|cpu=2,gres/gpuutil=50|||";
    let expected = [(3, 1, 2), (2048, 1024, 1536), (8, 2, 4), (6, 2, 2), (0, 1, 2)];
    assert_eq!(each(text, |job| (job.gpus, job.nodes.unwrap(), job.cores.unwrap())), expected);
    assert_eq!(jobs(text)[0].time_limit, Some(5400));
    assert_refused(&text.replace("PER_NODE", "PER_TASK"), 5, "the job's total");
}

#[test]
fn each_run_is_a_job_and_the_rest_is_accounted_for() {
    let text = "JobID|Submit|Start|End|State|AllocTRES
        1|50|60|90|COMPLETED|gres/gpu=1
        1|0|10|50|REQUEUED|gres/gpu=1
        1|50|60|90|COMPLETED|gres/gpu=1
        2+0|0|0|5|TIMEOUT|gres/gpu=1
        3|0|10|Unknown|RUNNING|gres/gpu=1
        4|0|None|10|CANCELLED by 0|
        5|0|10|10|CANCELLED by 0|
        6|0|10|9|FAILED|gres/gpu=1";
    assert_eq!(each(text, |job| format!("{} {}", job.id, job.duration)), ["1 40", "2+0 5", "1#2 30"]);
    let expected = [
        "1: it repeats another row",
        "3: it has not ended",
        "4: it never started",
        "5: it never started",
        "6: its run time is not valid",
    ];
    assert_eq!(left_out(text), expected);
}

#[test]
fn too_few_columns_get_the_command_to_run() {
    let usual = "JobID|JobName|Partition|Account|AllocCPUS|State|ExitCode\n1|a|gpu|ml|1|COMPLETED|0:0";
    assert_refused(usual, 1, "lacks Submit, ElapsedRaw, AllocTRES; run: TZ=UTC sacct --allusers");
    assert_refused(&usual.replace('|', "   "), 1, "--parsable2");
}

#[test]
fn a_command_may_have_pipes_and_line_breaks_wherever_its_column_is() {
    let columns = ["JobID", "User", "JobName", "Submit", "End", "Elapsed", "State", "AllocTRES", "End"];
    let history = |at: usize, command: &str| {
        let row = |id: u32, command: &str| {
            let end = format!("2026-03-0{id}T10:00:00");
            let cells = format!("{id}|al|fit|2026-03-0{id}T09:00:00|{end}|01:00:00|COMPLETED|gres/gpu={id}|{end}");
            let mut cells: Vec<&str> = cells.split('|').collect();
            cells.insert(at, command);
            cells.join("|")
        };
        let header = [&columns[..at], &["SubmitLine"], &columns[at..]].concat().join("|");
        [header, row(1, command), row(2, "sbatch a.sh"), row(3, command)].join("\n")
    };
    let expected = jobs(&history(5, "sbatch a.sh"));
    assert_eq!(
        expected.iter().map(|job| (job.gpus, job.duration)).collect::<Vec<_>>(),
        [(1, 3600), (2, 3600), (3, 3600)]
    );
    for command in ["sh -c cd x\n\npython a.py\n", "a 2>&1 | tee b", "a || b\nc | d", "a \\\n2>&1 | b"] {
        for at in 2..=columns.len() {
            let read = trace::parse(&history(at, command)).map(|trace| trace.jobs);
            assert_eq!(read.as_ref(), Ok(&expected), "{}", history(at, command));
        }
    }
}

#[test]
fn a_row_that_was_cut_short_takes_no_other_with_it() {
    let header = "JobID|Submit|Elapsed|State|SubmitLine|AllocTRES";
    assert_refused(&format!("{header}\n1|0|5|FAILED|sbatch\n2|0|5|FAILED|sbatch|gres/gpu=2"), 2, "5 cells for 6");
    assert_refused(&format!("{header}\n1|0|5|FAILED|sbatch\n2|0"), 2, "5 cells for 6");
    assert_refused(
        "JobID|Submit|Elapsed|State|AllocTRES|SubmitLine\n1|0|5|FAILED|cpu=1|sbatch\n2|0",
        3,
        "2 cells for 6",
    );
}
