//! Durations, sizes and timestamps read back from what neap writes.
#![no_main]

use neap_spec::units::{MAX_SIZE, Time, format_duration, format_size, parse_duration, parse_size};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(duration) = parse_duration(text) {
        assert_eq!(parse_duration(&format_duration(duration)), Ok(duration));
    }
    if let Ok(bytes) = parse_size(text) {
        assert!(bytes <= MAX_SIZE);
        assert_eq!(parse_size(&format!("{bytes}B")), Ok(bytes));
        assert!(parse_size(&format_size(bytes)).unwrap().abs_diff(bytes) <= bytes / 16);
    }
    if let Some(time) = Time::from_rfc3339(text) {
        assert_eq!(Time::from_rfc3339(&time.rfc3339()), Some(Time(time.0 / 1000 * 1000)));
    }
    // Timestamps also come as numbers, in messages and backups.
    if let Ok(milliseconds) = text.parse() {
        assert!(Time::from_rfc3339(&Time(milliseconds).rfc3339()).is_some());
    }
});
