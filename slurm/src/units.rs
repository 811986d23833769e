//! Durations, sizes, dates and signals as Slurm writes them. A bare duration is minutes, and a bare size megabytes.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, Zoned, civil};
use neap_spec::units::{self, Time};
use nix::sys::signal::Signal;

pub const MEGABYTE: u64 = 1 << 20;

/// Reads a count. Slurm allows `2k` for 2048.
pub fn parse_count(text: &str) -> Result<u32> {
    let (digits, factor) = text.strip_suffix(['k', 'K']).map_or((text, 1), |digits| (digits, 1024));
    let count = digits.parse().ok().and_then(|count: u32| count.checked_mul(factor));
    count.with_context(|| format!("\"{text:.40}\" is not a whole number"))
}

/// Reads `M`, `M:S`, `H:M:S`, `D-H`, `D-H:M` or `D-H:M:S`. `None` is no limit, which 0 also means.
pub fn parse_time_limit(text: &str) -> Result<Option<Duration>> {
    if ["unlimited", "infinite", "-1"].iter().any(|word| text.eq_ignore_ascii_case(word)) {
        return Ok(None);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let numbers: Option<Vec<u32>> = days.into_iter().chain(clock.split(':')).map(|part| part.parse().ok()).collect();
    let units: &[u64] = match (days, numbers.as_ref().map(Vec::len)) {
        (Some(_), Some(2..=4)) => &[86_400, 3600, 60, 1],
        (None, Some(1 | 2)) => &[60, 1],
        (None, Some(3)) => &[3600, 60, 1],
        _ => bail!("\"{text:.40}\" is not a time; write minutes, or a time like 6:00:00 or 2-00:00:00"),
    };
    let seconds: u64 = numbers.into_iter().flatten().zip(units).map(|(count, unit)| u64::from(count) * unit).sum();
    Ok((seconds > 0).then_some(Duration::from_secs(seconds)))
}

fn split_duration(duration: Duration) -> (u64, u64, u64, u64) {
    let seconds = duration.as_secs();
    (seconds / 86_400, seconds / 3600 % 24, seconds / 60 % 60, seconds % 60)
}

/// Writes a duration as `squeue` and `sinfo` do: `0:05`, `1:30:00` or `1-12:00:00`.
pub fn format_short_duration(duration: Duration) -> String {
    match split_duration(duration) {
        (0, 0, minutes, seconds) => format!("{minutes}:{seconds:02}"),
        (0, hours, minutes, seconds) => format!("{hours}:{minutes:02}:{seconds:02}"),
        _ => format_duration(duration),
    }
}

/// Writes a duration as `sacct` and `scontrol` do: `00:00:05` or `1-12:00:00`.
pub fn format_duration(duration: Duration) -> String {
    let (days, hours, minutes, seconds) = split_duration(duration);
    let clock = format!("{hours:02}:{minutes:02}:{seconds:02}");
    if days == 0 { clock } else { format!("{days}-{clock}") }
}

/// Reads `500`, `500M` or `16GB` as bytes.
pub fn parse_size(text: &str) -> Result<u64> {
    let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "M" } else { "" };
    units::parse_size(&format!("{text}{unit}"))
        .map_err(|_| anyhow!("\"{text:.40}\" is not a size; write megabytes, or a size like 16G"))
}

/// Rounds up to whole megabytes.
pub fn megabytes(bytes: u64) -> u64 {
    bytes.div_ceil(MEGABYTE)
}

/// Writes a size in the largest unit that divides it: `1500M` or `16G`.
pub fn format_size(bytes: u64) -> String {
    let (mut count, mut unit) = (megabytes(bytes), "M");
    for larger in ["G", "T", "P"] {
        if count > 0 && count % 1024 == 0 {
            (count, unit) = (count / 1024, larger);
        }
    }
    if count == 0 { "0".to_owned() } else { format!("{count}{unit}") }
}

/// Reads `USR1`, `SIGUSR1` or `10`.
pub fn parse_signal(text: &str) -> Result<Signal> {
    let name = text.to_ascii_uppercase();
    let signal = match text.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", name.strip_prefix("SIG").unwrap_or(&name)).parse(),
    };
    signal.map_err(|_| anyhow!("\"{text:.40}\" is not a signal; write a name like USR1, or a number"))
}

/// Returns an instant in the local time zone.
pub fn local(time: Time) -> Zoned {
    let instant = i64::try_from(time.0).ok().and_then(|count| Timestamp::from_millisecond(count).ok());
    instant.unwrap_or(Timestamp::MAX).to_zoned(TimeZone::system())
}

/// Writes an instant in the local time zone: `2025-03-01T14:30:00`.
pub fn format_date(time: Time) -> String {
    local(time).strftime("%Y-%m-%dT%H:%M:%S").to_string()
}

/// Whether a date that leaves out its day or year means the next such time or the last.
#[derive(Clone, Copy, PartialEq)]
pub enum Tense {
    Past,
    Future,
}

/// Reads a local date or time in any of Slurm's forms, such as `now+1hour`, `16:00`, `03/01` or `2025-03-01T14:30`.
pub fn parse_date(text: &str, tense: Tense) -> Result<Time> {
    let date = date_relative_to(&local(Time::now()), &text.trim().to_ascii_lowercase(), tense);
    let date = date.with_context(|| {
        format!("\"{text:.40}\" is not a date or time; write it like 2025-03-01T14:30, 16:00 or now+2hours")
    })?;
    Ok(Time(date.as_millisecond().try_into().unwrap_or(0)))
}

fn date_relative_to(now: &Zoned, text: &str, tense: Tense) -> Option<Timestamp> {
    if let Some(offset) = text.strip_prefix("now") {
        return now.timestamp().checked_add(parse_offset(offset)?).ok();
    }
    if let Some(seconds) = text.strip_prefix("uts") {
        return Timestamp::from_second(seconds.parse().ok()?).ok();
    }
    let today = now.date();
    let moment = if let Some(clock) = parse_clock(text) {
        let day = match tense {
            Tense::Future if clock < now.time() => today.tomorrow().ok()?,
            _ => today,
        };
        day.to_datetime(clock)
    } else if let Some(day) = parse_day(text, today, tense) {
        day.into()
    } else {
        text.match_indices(['t', '-', ' ']).take(8).find_map(|(at, _)| {
            Some(parse_day(&text[..at], today, tense)?.to_datetime(parse_clock(&text[at + 1..])?))
        })?
    };
    Some(moment.to_zoned(now.time_zone().clone()).ok()?.timestamp())
}

/// Reads what follows `now`: nothing, or a sign, a count and a unit, which is seconds if it is left out.
fn parse_offset(text: &str) -> Option<SignedDuration> {
    const UNITS: [(&str, i64); 5] =
        [("seconds", 1), ("minutes", 60), ("hours", 3600), ("days", 86_400), ("weeks", 604_800)];
    let text = text.replace(' ', "");
    if text.is_empty() {
        return Some(SignedDuration::ZERO);
    }
    let (count, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let (_, seconds) = UNITS.iter().find(|(name, _)| name.starts_with(unit))?;
    let count: i64 = count.parse().ok().filter(|_| count.starts_with(['+', '-']))?;
    count.checked_mul(*seconds).map(SignedDuration::from_secs)
}

fn parse_clock(text: &str) -> Option<civil::Time> {
    const NAMED: [(&str, i8); 5] = [("midnight", 0), ("elevenses", 11), ("noon", 12), ("fika", 15), ("teatime", 16)];
    if let Some(&(_, hour)) = NAMED.iter().find(|(name, _)| *name == text) {
        return Some(civil::time(hour, 0, 0, 0));
    }
    let half_day = [("am", 0), ("pm", 12)].into_iter().find(|(ending, _)| text.ends_with(ending));
    let digits = half_day.map_or(text, |(ending, _)| text[..text.len() - ending.len()].trim_end());
    let (hour, minute, second) = match digits.split(':').map(|part| part.parse().ok()).collect::<Option<Vec<i8>>>()?[..]
    {
        [hour] if half_day.is_some() => (hour, 0, 0),
        [hour, minute] => (hour, minute, 0),
        [hour, minute, second] => (hour, minute, second),
        _ => return None,
    };
    civil::Time::new(half_day.map_or(hour, |(_, start)| hour % 12 + start), minute, second, 0).ok()
}

/// Reads `today`, `tomorrow`, `YYYY-MM-DD`, or a month, a day and perhaps a year: `MM/DD/YY`, `MM.DD` or `MMDDYY`.
fn parse_day(text: &str, today: civil::Date, tense: Tense) -> Option<civil::Date> {
    let parts: Vec<&str> = match text {
        "today" => return Some(today),
        "tomorrow" => return today.tomorrow().ok(),
        _ if text.contains(['-', '/', '.']) => text.split(['-', '/', '.']).collect(),
        _ => (0..text.len()).step_by(2).map(|at| text.get(at..at + 2)).collect::<Option<_>>()?,
    };
    let date =
        |year: i16, month: i16, day: i16| civil::Date::new(year, month.try_into().ok()?, day.try_into().ok()?).ok();
    match parts.iter().map(|part| part.parse().ok()).collect::<Option<Vec<i16>>>()?[..] {
        [year, month, day] if parts[0].len() == 4 => date(year, month, day),
        [month, day, year] => date(if year < 100 { 2000 + year } else { year }, month, day),
        [month, day] => match (date(today.year(), month, day)?, tense) {
            (found, Tense::Future) if found < today => date(today.year() + 1, month, day),
            (found, Tense::Past) if found > today => date(today.year() - 1, month, day),
            (found, _) => Some(found),
        },
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_time_limit_has_six_forms() {
        for (text, short) in [
            ("90", "1:30:00"),
            ("2:05", "2:05"),
            ("100:00:00", "4-04:00:00"),
            ("3-00", "3-00:00:00"),
            ("1-2:3", "1-02:03:00"),
            ("0-00:02:01", "2:01"),
        ] {
            assert_eq!(format_short_duration(parse_time_limit(text).unwrap().unwrap()), short);
        }
        assert_eq!(["0", "UNLIMITED"].map(|text| parse_time_limit(text).unwrap()), [None; 2]);
        assert!(["soon", "", "1:2:3:4", "1h"].iter().all(|text| parse_time_limit(text).is_err()));
    }

    #[test]
    fn a_bare_size_is_megabytes() {
        assert_eq!(
            ["1500", "2048", "60GB", "0"].map(|text| format_size(parse_size(text).unwrap())),
            ["1500M", "2G", "60G", "0"]
        );
    }

    #[test]
    fn a_date_is_read_in_each_of_slurms_forms() {
        let now = civil::date(2025, 3, 10).at(14, 30, 0, 0).to_zoned(TimeZone::UTC).unwrap();
        for (text, tense, expected) in [
            ("now+1hour", Tense::Future, "2025-03-10T15:30:00Z"),
            ("now-90", Tense::Past, "2025-03-10T14:28:30Z"),
            ("noon", Tense::Future, "2025-03-11T12:00:00Z"),
            ("9:15", Tense::Past, "2025-03-10T09:15:00Z"),
            ("4:00 pm", Tense::Future, "2025-03-10T16:00:00Z"),
            ("tomorrow", Tense::Future, "2025-03-11T00:00:00Z"),
            ("0201", Tense::Future, "2026-02-01T00:00:00Z"),
            ("12/24-08:00", Tense::Past, "2024-12-24T08:00:00Z"),
            ("2025-04-01t06:07:08", Tense::Past, "2025-04-01T06:07:08Z"),
        ] {
            assert_eq!(date_relative_to(&now, text, tense).unwrap().to_string(), expected, "{text}");
        }
        for text in ["", "soon", "now+", "now+99999999999999999weeks", "13/01", "25:00", "é1"] {
            assert!(date_relative_to(&now, text, Tense::Past).is_none(), "{text}");
        }
    }
}
