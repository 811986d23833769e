//! Parsing dates and times as people type them.

use jiff::civil::{Date, DateTime};
use jiff::tz::TimeZone;
use jiff::{Timestamp, Zoned};
use neap_spec::units::parse_duration;

/// Parses a date, or a duration such as `30d`, meaning the day in UTC that long ago.
pub fn parse_day(text: &str) -> Result<Date, String> {
    let text = text.trim();
    let ago = || Some(Timestamp::now().checked_sub(with_unit(text)?).ok()?.to_zoned(TimeZone::UTC).date());
    let day = Date::strptime("%Y-%m-%d", text).ok().or_else(ago).filter(|day| day.year() >= 1970);
    day.ok_or_else(|| "write a day since 1970, like 2026-03-01, or how long ago it was, like 30d".to_owned())
}

pub fn parse_moment(text: &str) -> Result<Timestamp, String> {
    moment(text.trim(), &Zoned::now())
}

/// Parses the end of a period. A time of day or a wait counts from its start.
pub fn parse_end(text: &str, start: Timestamp) -> Result<Timestamp, String> {
    moment(text.trim(), &start.to_zoned(TimeZone::system()))
}

fn moment(text: &str, now: &Zoned) -> Result<Timestamp, String> {
    let invalid =
        || "write a time like 18:00, '2026-03-01 08:00' or 2026-03-01T08:00:00Z, or a wait like +2h".to_owned();
    if let Some(wait) = with_unit(text.strip_prefix('+').unwrap_or(text)) {
        return now.timestamp().checked_add(wait).map_err(|_| invalid());
    }
    if let Ok(exact) = text.parse() {
        return Ok(exact);
    }
    let next_time_of_day = || {
        let time =
            jiff::civil::Time::strptime("%H:%M", text).or_else(|_| jiff::civil::Time::strptime("%T", text)).ok()?;
        Some(if time > now.time() { now.date() } else { now.date().tomorrow().ok()? }.to_datetime(time))
    };
    let local: DateTime = text.parse().ok().or_else(next_time_of_day).ok_or_else(invalid)?;
    let zoned = now.time_zone().to_ambiguous_timestamp(local).unambiguous();
    zoned.map_err(|_| format!("the clocks change around {local}; add the offset from UTC, like {local}+01:00"))
}

/// Parses a duration that ends in a unit, so that `18:00` is left to mean a time of day.
fn with_unit(text: &str) -> Option<std::time::Duration> {
    parse_duration(text).ok().filter(|_| text.ends_with(char::is_alphabetic))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_moment_is_in_local_time_unless_it_says_otherwise() {
        let zone = TimeZone::posix("CET-1CEST,M3.5.0,M10.5.0/3").unwrap();
        let now = "2026-03-01T11:00:00Z".parse::<Timestamp>().unwrap().to_zoned(zone);
        for (text, right) in [
            ("18:00", "2026-03-01T17:00:00Z"),
            ("8:30", "2026-03-02T07:30:00Z"),
            ("2026-07-01 08:00", "2026-07-01T06:00:00Z"),
            ("2026-03-02", "2026-03-01T23:00:00Z"),
            ("2026-03-02T08:00:00Z", "2026-03-02T08:00:00Z"),
            ("+2h", "2026-03-01T13:00:00Z"),
            ("90m", "2026-03-01T12:30:00Z"),
        ] {
            assert_eq!(moment(text, &now).unwrap().to_string(), right, "{text}");
        }
        for text in ["", "18", "25:00", "03/04/2026", "2026-10-25 02:30", "2026-03-29 02:30"] {
            assert!(moment(text, &now).is_err(), "{text}");
        }
    }

    #[test]
    fn a_day_is_a_whole_date() {
        assert_eq!(parse_day("2026-03-04"), Ok(jiff::civil::date(2026, 3, 4)));
        assert!(parse_day("2026-02-30").is_err() && parse_day("30").is_err() && parse_day("26-03-04").is_err());
    }
}
