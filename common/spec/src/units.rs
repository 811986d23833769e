//! Instants, durations and sizes, and how people write them.

use std::fmt::Write;
use std::ops::Add;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// Milliseconds since 1970.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Time(pub u64);

/// The end of the year 9999, after which RFC 3339 has no digits.
const LAST_WRITABLE: Time = Time(253_402_300_799_999);

crate::shared_default!(Vec<Time>);

impl Time {
    pub fn now() -> Self {
        Self(milliseconds(SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default()))
    }

    pub fn since(self, earlier: Self) -> Duration {
        Duration::from_millis(self.0.saturating_sub(earlier.0))
    }

    pub fn rfc3339(self) -> String {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_millis(self.0.min(LAST_WRITABLE.0))).to_string()
    }

    pub fn from_rfc3339(text: &str) -> Option<Self> {
        Some(Self(milliseconds(humantime::parse_rfc3339(text).ok()?.duration_since(UNIX_EPOCH).ok()?)))
    }
}

impl Add<Duration> for Time {
    type Output = Self;

    fn add(self, duration: Duration) -> Self {
        Self(self.0.saturating_add(milliseconds(duration)))
    }
}

fn milliseconds(duration: Duration) -> u64 {
    u64::try_from(duration.as_millis()).unwrap_or(u64::MAX)
}

/// Keeps every sum of a clock reading and a duration far from overflow.
const MAX_DURATION: Duration = Duration::from_secs(100 * 365 * 86_400);

/// Reads `90s`, `1h30m`, `6:00:00` or `2-00:00:00`.
///
/// A bare `90` and `6:00` are refused: Slurm reads both as minutes, and most other programs do not.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let trimmed = text.trim();
    let parsed = if trimmed.contains(':') { parse_clock(trimmed) } else { parse_with_units(trimmed) };
    match parsed {
        // humantime reads `5M` as five months.
        Some(_) if trimmed.contains('M') => Err(format!("{text:?} is ambiguous; write minutes with a small m")),
        // Durations are stored in milliseconds. Rounding down could give 0, which often means "never".
        Some(duration) if duration <= MAX_DURATION => {
            Ok(Duration::from_millis(duration.as_nanos().div_ceil(1_000_000) as u64))
        }
        Some(_) => Err(format!("{text:?} is more than 100 years; give a shorter time")),
        None => Err(format!("{text:?} is not a duration; write it like 90s, 6h, 1h30m, 6:00:00 or 2-00:00:00")),
    }
}

fn parse_with_units(text: &str) -> Option<Duration> {
    // humantime panics if the total is exactly 2^64 seconds, which this many years fall short of.
    const MAX_SUM: f64 = 5e11;
    let unspaced: String = text.split_whitespace().collect();
    let numbers = unspaced.split(char::is_alphabetic).filter_map(|number| number.parse::<f64>().ok());
    if numbers.sum::<f64>() > MAX_SUM {
        return None;
    }
    humantime::parse_duration(text).ok()
}

fn parse_clock(text: &str) -> Option<Duration> {
    let (days, clock) = text.split_once('-').unwrap_or(("0", text));
    let number = |digits: &str| digits.parse::<u32>().ok().map(u64::from);
    let [hours, minutes, seconds] = clock.split(':').map(number).collect::<Option<Vec<_>>>()?[..] else {
        return None;
    };
    let total = ((number(days)? * 24 + hours) * 60 + minutes) * 60 + seconds;
    (minutes < 60 && seconds < 60).then_some(Duration::from_secs(total))
}

/// Writes a duration so that [`parse_duration`] reads it back.
pub fn format_duration(duration: Duration) -> String {
    let mut rest = milliseconds(duration);
    let mut text = String::new();
    for (unit, length) in [("d", 86_400_000), ("h", 3_600_000), ("m", 60_000), ("s", 1000), ("ms", 1)] {
        if rest >= length {
            let _ = write!(text, "{}{unit}", rest / length);
            rest %= length;
        }
    }
    if text.is_empty() { "0s".to_owned() } else { text }
}

/// Writes a duration without its fraction of a second.
pub fn format_seconds(duration: Duration) -> String {
    format_duration(Duration::from_secs(duration.as_secs()))
}

const SIZE_UNITS: [&str; 5] = ["K", "M", "G", "T", "P"];
pub const MAX_SIZE: u64 = 1 << 52;

/// Reads `512M`, `16G`, `16GB`, `16Gi` or `1.5GiB` as bytes. Every unit is a power of 1024.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let invalid = || format!("{text:?} is not a size; write it with a unit, like 512M, 16G or 16GiB");
    let upper = text.trim().to_ascii_uppercase();
    let digits = upper.find(|each: char| !each.is_ascii_digit() && each != '.').unwrap_or(upper.len());
    let (number, unit) = upper.split_at(digits);
    let number: f64 = number.parse().map_err(|_| invalid())?;
    let power = match unit.trim_start() {
        "B" => 0,
        "" if number == 0.0 => 0,
        unit => {
            let is_named = |name: &&str| matches!(unit.strip_prefix(name), Some("" | "B" | "I" | "IB"));
            1 + SIZE_UNITS.iter().position(is_named).ok_or_else(invalid)?
        }
    };
    let bytes = (number * (1u64 << (10 * power)) as f64).ceil();
    if bytes > MAX_SIZE as f64 {
        return Err(format!("{text:?} is more than {}; give a smaller size", format_size(MAX_SIZE)));
    }
    Ok(bytes as u64)
}

/// Writes a size for people, to one decimal place.
pub fn format_size(bytes: u64) -> String {
    let Some(index) = (0..SIZE_UNITS.len()).rfind(|index| bytes >> (10 * (index + 1)) > 0) else {
        return format!("{bytes}B");
    };
    let number = format!("{:.1}", bytes as f64 / (1u64 << (10 * (index + 1))) as f64);
    format!("{}{}", number.trim_end_matches(".0"), SIZE_UNITS[index])
}

/// For `#[serde(with)]`: a duration stored as text such as `"1h30m"`.
pub mod duration_text {
    use std::time::Duration;

    use serde::{Deserialize, Deserializer, Serializer, de};

    pub fn serialize<S: Serializer>(duration: &Duration, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&super::format_duration(*duration))
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Duration, D::Error> {
        let unquoted = |_| de::Error::custom("write a duration in quotes, like \"90s\" or \"6h\"");
        super::parse_duration(&String::deserialize(deserializer).map_err(unquoted)?).map_err(de::Error::custom)
    }
}

pub mod optional_duration {
    use std::time::Duration;

    use serde::{Deserializer, Serialize, Serializer};

    pub fn serialize<S: Serializer>(duration: &Option<Duration>, serializer: S) -> Result<S::Ok, S::Error> {
        duration.map(super::format_duration).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Duration>, D::Error> {
        super::duration_text::deserialize(deserializer).map(Some)
    }
}

pub mod optional_size {
    use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

    pub fn serialize<S: Serializer>(bytes: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
        bytes.map(|bytes| format!("{bytes}B")).serialize(serializer)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
        super::parse_size(&String::deserialize(deserializer)?).map(Some).map_err(de::Error::custom)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn durations_read_as_people_write_them() {
        for (text, seconds) in
            [("90s", 90), ("6h", 21_600), ("1h30m", 5400), ("6:00:00", 21_600), ("2-00:00:01", 172_801), ("0", 0)]
        {
            let duration = Duration::from_secs(seconds);
            assert_eq!(parse_duration(text), Ok(duration), "{text}");
            assert_eq!(parse_duration(&format_duration(duration)), Ok(duration), "{text}");
        }
        for text in ["90", "6:00", "1:99:00", "-5s", "5M", "", "200years", "99999999999999999999s"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_duration_on_the_edge_of_overflow_is_refused() {
        for text in ["18446744073709551615s 1000000000ns", "1844674407 3709551615s500ms500ms"] {
            assert!(parse_duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_fraction_of_a_millisecond_rounds_up() {
        for (text, milliseconds) in [("0767324.03250s", 767_324_033), ("1ns", 1)] {
            assert_eq!(parse_duration(text), Ok(Duration::from_millis(milliseconds)), "{text}");
        }
    }

    #[test]
    fn an_instant_after_the_year_9999_is_written_as_its_end() {
        assert_eq!([LAST_WRITABLE, Time(u64::MAX)].map(Time::rfc3339), ["9999-12-31T23:59:59Z"; 2]);
    }

    #[test]
    fn sizes_are_powers_of_1024() {
        for (text, bytes) in [("512M", 512 << 20), ("16G", 16 << 30), ("16GiB", 16 << 30), ("1.5 gb", 3 << 29)] {
            assert_eq!(parse_size(text), Ok(bytes), "{text}");
        }
        for text in ["16", "-1G", "1X", "G", "99999999P", "1,5G"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
        assert_eq!([0, 3 << 29, 10 << 30].map(format_size), ["0B", "1.5G", "10G"]);
    }
}
