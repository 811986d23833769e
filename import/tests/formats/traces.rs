use neap_import::trace::{self, TraceJob};

use crate::{assert_refused, each, jobs};

const SAMPLE: &str = include_str!("../../../fuzz/seeds/trace/plain");

fn submitted(times: &[&str]) -> String {
    format!("submit;duration;gpus\n{};1;1", times.join(";1;1\n"))
}

#[test]
fn every_column_is_read() {
    let trace = trace::parse(SAMPLE).unwrap();
    let first = TraceJob {
        id: "1".into(),
        user: Some("alice".into()),
        bank: Some("ml".into()),
        queue: Some("short".into()),
        submit: 1_598_961_600,
        duration: 3600,
        time_limit: Some(7200),
        gpus: 8,
        cores: Some(64),
        nodes: Some(1),
        preemptible: false,
    };
    assert_eq!(trace.jobs[0], first);
    assert!(trace.has_dates && trace.jobs[1].preemptible);
}

#[test]
fn dates_are_utc_unless_they_say_otherwise() {
    let noon = [
        "2020-09-01T12:00:00Z",
        "2020-09-01T14:00:00.25+02:00",
        "2020-09-01 06:30:00 -0530",
        "2020-09-01T12:00",
        "2020-09-01 13:00:00,5+01",
        "2020/9/1 12:00 PM",
        "2020-09-01 12:00:00 UTC",
    ];
    assert_eq!(each(&submitted(&noon), |job| job.submit), [1_598_961_600; 7]);
    for days in [["1970-01-02", "1970-01-13"], ["02.01.1970", "13.01.1970"], ["1/2/1970", "1/13/1970 12:00 AM"]] {
        assert_eq!(each(&submitted(&days), |job| job.submit), [86_400, 12 * 86_400]);
    }
    assert_refused(&submitted(&["01/02/2024"]), 2, "day or month");
    assert_refused(&submitted(&["13/02/2024", "02/13/2024"]), 2, "day or month");
    assert_refused(&submitted(&["5", "2020-09-01"]), 3, "line 2 has seconds");
    assert_refused(&submitted(&["2021-02-29"]), 2, "not a valid date");
    for outside in ["-1", "1969-12-31", "9999-12-31", "1598961600000"] {
        assert_refused(&submitted(&[outside]), 2, "1970 to 9998");
    }
}

#[test]
fn durations_are_seconds_clocks_or_units() {
    let text = "submit,duration,gpus,time_limit\n0,1h30m,1,UNLIMITED\n1,1-00:00:01,1,0\n2,0.5,1,\n3,0,1,1:00:00";
    let expected = [(5400, None), (86_401, None), (1, None), (0, Some(3600))];
    assert_eq!(each(text, |job| (job.duration, job.time_limit)), expected);
    for duration in ["6:00", "-1", "3153600000", "200years"] {
        assert_refused(&format!("submit,duration,gpus\n0,{duration},1"), 2, duration);
    }
}

#[test]
fn the_order_of_rows_does_not_matter() {
    let rows = ["10,5,1,1", "9,5,2,1", "a,5,2,1", "11,4,3,1"];
    for (header, expected) in [("id", ["11", "9", "10", "a"]), ("note", ["1", "2", "3", "4"])] {
        let [forward, backward] = [rows.to_vec(), rows.into_iter().rev().collect()]
            .map(|rows| format!("{header},submit,duration,gpus\n{}", rows.join("\n")));
        assert_eq!(trace::parse(&forward), trace::parse(&backward));
        assert_eq!(each(&forward, |job| job.id), expected);
    }
}

#[test]
fn a_repeated_row_is_reported_and_a_conflict_is_refused() {
    let trace = trace::parse("id,submit,duration,gpus\n1,0,1,1\n1,0,1,1").unwrap();
    assert_eq!((trace.jobs.len(), &*trace.left_out[0].reason), (1, "it repeats another row"));
    assert_refused("id,submit,duration,gpus\n1,0,1,1\n2,0,1,1\n1,0,1,8", 4, "line 2 gives the id \"1\"");
}

#[test]
fn a_file_that_is_not_a_trace_says_what_it_lacks() {
    assert_refused("", 1, "no jobs");
    assert_refused("submit,duration,gpus\n", 1, "no jobs");
    assert_refused("0,1,1\n", 1, "no header");
    assert_refused("submit,duration,gpu\n0,1,1", 1, "lacks `gpus`");
    assert_refused("submit,duration,gpus,user\n0,1,1,a\x07b", 2, "control character");
}

#[test]
fn what_a_spreadsheet_adds_or_changes_is_not_misread() {
    assert_refused(&submitted(&["46095", "46095.375"]), 3, "spreadsheet's dates");
    assert_eq!(each(&submitted(&["0", "46095.375"]), |job| job.submit), [0, 46_095]);
    assert_refused("id,submit,duration,gpus\na,0,5,1\nb,9,5,1\nTotal,9,10,2", 4, "row of totals");

    let trace = trace::parse("user,bank,submit,duration,gpus\nAda,ML,0,1,1\nada,ML,1,1,1\nbo,ml,2,1,1").unwrap();
    let names: Vec<_> = trace.jobs.into_iter().map(|job| job.user.unwrap() + &job.bank.unwrap()).collect();
    assert_eq!(names, ["adaML", "adaML", "boML"]);
    assert_eq!(trace.notes, ["the user \"Ada\" is taken for \"ada\"", "the bank \"ml\" is taken for \"ML\""]);
}

#[test]
fn a_month_may_be_named() {
    let nine = [
        "14 Mar 2026 09:00",
        "14-MAR-2026 9:00:00 AM",
        "\"March 14, 2026 9:00\u{202f}am\"",
        "\"Sat, 14 Mar 2026 10:00:00 +0100\"",
        "Sat Mar 14 09:00:00 UTC 2026",
        "2026/Mar/14 04:00:00 -05:00",
    ];
    assert_eq!(each(&submitted(&nine), |job| job.submit), [1_773_478_800; 6]);
    assert_eq!(
        each(&submitted(&["14 Mar 2026", "1 September 2026"]), |job| job.submit),
        [1_773_446_400, 1_788_220_800]
    );
    for unclear in ["14-Mar-26", "Mar 2026", "30 Feb 2026", "14 Mar 2026 09:00 CET", "14 Mar 2026 9", "13/1/26"] {
        assert_refused(&submitted(&[unclear]), 2, "not a valid date");
    }
}

#[test]
fn a_spreadsheets_exponent_is_read_unless_it_hides_digits_of_a_timestamp() {
    let text = "submit;duration;gpus\n0.0E+00;6.0E+01;1E+00\n1.773478801E+09;7,2E+03;1.6E+01";
    assert_eq!(each(text, |job| (job.submit, job.duration, job.gpus)), [(0, 60, 1), (1_773_478_801, 7200, 16)]);
    assert_refused(&submitted(&["1.77E+09"]), 2, "rounded");
}

#[test]
fn columns_may_have_the_headings_of_published_traces() {
    let expected = jobs("id,user,submit,duration,gpus,cores\nx,al,5,60,2,8");
    for header in
        ["job_id,user,submit_time,duration,num_gpu,cpu_num", "JobID,User Name,submitted_time,runtime,GPU Count,cpus"]
    {
        let trace = trace::parse(&format!("{header},state\nx,al,5,60,2,8,FAILED")).unwrap();
        assert_eq!(trace.jobs, expected);
        assert!(trace.notes.iter().any(|note| note.ends_with("is taken for `gpus`")), "{:?}", trace.notes);
    }
    assert_eq!(each("num_gpus,submit,duration,gpus\n1,0,9,4", |job| job.gpus), [4]);
}
