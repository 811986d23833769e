//! A trace is refused at a line of the file, or has jobs in order whose times are far from overflow.
#![no_main]

use neap_spec::ids::check_label;

libfuzzer_sys::fuzz_target!(|text: &str| {
    match neap_import::trace::parse(text) {
        Ok(trace) => {
            assert!(!trace.jobs.is_empty() && trace.jobs.is_sorted_by_key(|job| job.submit));
            for job in trace.jobs {
                assert!(job.submit < 1 << 38 && job.duration < 1 << 32 && job.time_limit != Some(0), "{job:?}");
                assert!([job.user, job.bank, job.queue].iter().flatten().all(|name| check_label("", name).is_ok()));
            }
        }
        Err(problems) => {
            assert!(!problems.is_empty());
            for problem in problems {
                assert!((1..=text.split('\n').count()).contains(&problem.line), "{problem}");
                assert!(!problem.message.contains(char::is_control), "{problem:?}");
            }
        }
    }
});
