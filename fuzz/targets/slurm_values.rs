//! Slurm's hostlists, times, sizes, dates and file patterns read back from what neap writes.
#![no_main]

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use neap_slurm::export::Export;
use neap_slurm::units::{self, Tense};
use neap_slurm::{hostlist, pattern};
use neap_spec::output_file;

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    let (word, text) = (OsStr::from_bytes(bytes), &*String::from_utf8_lossy(bytes));
    if let Ok(hosts) = hostlist::expand(text) {
        assert!(hosts.len() <= 65_536 && hosts.iter().all(|host| host.len() <= 255));
        assert_eq!(hostlist::expand(&hostlist::compress(&hosts)).unwrap(), hosts);
    }
    // Hours can add up to more days than can be written.
    if let Ok(Some(limit)) = units::parse_time_limit(text)
        && limit.as_secs() / 86_400 <= u32::MAX.into()
    {
        for written in [units::format_duration(limit), units::format_short_duration(limit)] {
            assert_eq!(units::parse_time_limit(&written).unwrap(), Some(limit));
        }
    }
    if let Ok(size) = units::parse_size(text) {
        assert_eq!(units::parse_size(&units::format_size(size)).unwrap(), size.next_multiple_of(units::MEGABYTE));
    }
    for time in [Tense::Past, Tense::Future].into_iter().flat_map(|tense| units::parse_date(text, tense)) {
        let written = units::format_date(time);
        assert_eq!(units::format_date(units::parse_date(&written, Tense::Past).unwrap()), written);
    }
    let _ = (units::parse_count(text), units::parse_signal(text));

    let path = pattern::expand(word, &pattern::Names { name: "../a", user: "b/c", ..Default::default() });
    assert_eq!(path.to_string_lossy().matches('/').count(), text.matches('/').count());
    if let Ok(own) = pattern::for_script(word, false) {
        output_file::expand(&own, &output_file::Names::default()).unwrap();
    }
    let variables = Export::parse(word).apply(vec![("A".into(), "a".into())]);
    assert!(variables.iter().all(|(name, _)| !name.0.is_empty() && !name.0.contains(&b'=')));
});
