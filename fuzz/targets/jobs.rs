//! A job file or a script is read or refused, with lines that it has and messages that are safe to print.
#![no_main]

use neap_files::script;
use neap_import::job::file;
use neap_slurm::script::for_submit;
use neap_spec::array::Array;
use neap_spec::job::JobKind;
use neap_spec::request::JobRequest;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let text = String::from_utf8_lossy(&script::normalise(bytes).unwrap_or_default()).into_owned();
    if neap_slurm::script::read(&text).is_ok_and(|read| neap_fuzz::names_something_on_the_host(&read.options)) {
        return;
    }
    let remarks = for_submit(&text, &JobRequest::default()).map_or_else(|problems| problems, |read| read.remarks);
    let files = [JobKind::Training, JobKind::Inference].map(|kind| file::parse(&text, kind).err().unwrap_or_default());
    for problem in files.into_iter().flatten().chain(remarks) {
        assert!((1..=text.split('\n').count()).contains(&problem.line), "{problem}");
        assert!(!problem.message.contains(char::is_control), "{problem:?}");
    }
    if let Ok(array) = text.parse::<Array>() {
        assert_eq!(array.indices.iter().count(), array.indices.count() as usize);
        assert_eq!(array.to_string().parse(), Ok(array));
    }
});
