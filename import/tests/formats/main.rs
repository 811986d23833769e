//! Each format, read through the crate's public functions.

mod flux;
mod job_files;
mod sacct;
mod sheets;
mod slurm;
mod traces;

use neap_import::accounts::{self, Imported};
use neap_import::trace::{self, TraceJob};
use neap_policy::Policy;

fn jobs(text: &str) -> Vec<TraceJob> {
    trace::parse(text).unwrap().jobs
}

fn each<T>(text: &str, field: fn(TraceJob) -> T) -> Vec<T> {
    jobs(text).into_iter().map(field).collect()
}

#[track_caller]
fn assert_refused(text: &str, line: usize, words: &str) {
    let problem = trace::parse(text).unwrap_err().remove(0);
    assert!(problem.line == line && problem.message.contains(words), "{problem}: wanted line {line}, {words}");
}

/// The files are named a, b, c and so on.
fn named<'a>(texts: &[&'a str]) -> Vec<(&'a str, &'a str)> {
    ["a", "b", "c", "d", "e"].into_iter().zip(texts.iter().copied()).collect()
}

fn import(texts: &[&str]) -> Imported {
    accounts::parse(&named(texts)).unwrap()
}

#[track_caller]
fn assert_not_imported(texts: &[&str], place: (&str, usize), words: &str) {
    let (file, problem) = accounts::parse(&named(texts)).unwrap_err().remove(0);
    assert!((&*file, problem.line) == place && problem.message.contains(words), "{file}: {problem}");
}

#[track_caller]
fn assert_policy(imported: &Imported, tables: &str) {
    let expected = Policy::parse(&format!("scheduling.unlisted_users = 'refuse'\n{tables}")).unwrap();
    assert_eq!(imported.policy, expected);
}

#[track_caller]
fn assert_noted(imported: &Imported, notes: &[(&str, &str)]) {
    for (start, end) in notes {
        let found = imported.not_carried.iter().any(|note| note.starts_with(start) && note.ends_with(end));
        assert!(found, "no {start} ... {end} in {:#?}", imported.not_carried);
    }
}
