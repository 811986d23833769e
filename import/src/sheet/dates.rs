//! Dates in digits, with or without a time. No offset means UTC, so that the machine's time zone never counts.

use jiff::civil::{Date, Time, date};

const NO_DATE: &str = "which is not a valid date; write it like 2020-09-01 12:00:00";
const TWO_WAYS: &str = "and the column does not settle whether day or month is first; write dates like 2020-09-01";

/// Seconds since 1970, or a cause and a remedy. `None` if the text does not start like a date.
pub fn parse(text: &str, day_is_first: impl FnOnce() -> Option<bool>) -> Option<Result<i64, &'static str>> {
    let (fields, time) = split(text)?;
    let fields = match fields {
        [year, _, _] if year.len() == 4 => fields,
        [one, other, year] if one == other => [year, one, other],
        [one, other, year] => match day_is_first() {
            Some(true) => [year, other, one],
            Some(false) => [year, one, other],
            None => return Some(Err(TWO_WAYS)),
        },
    };
    Some(seconds(fields, time).ok_or(NO_DATE))
}

/// What this date shows about the order of day and month.
pub fn day_is_first(text: &str) -> Option<bool> {
    let ([one, other, _], _) = split(text)?;
    let is_no_month = |field: &str| field.parse().is_ok_and(|number: u8| number > 12);
    (one.len() <= 2 && is_no_month(one) != is_no_month(other)).then(|| is_no_month(one))
}

fn split(text: &str) -> Option<([&str; 3], &str)> {
    let (date, time) = text.split_once([' ', 'T', 't']).unwrap_or((text, ""));
    let (first, rest) = date.trim_end_matches(',').split_once(['-', '/', '.'])?;
    let (second, third) = rest.split_once(['-', '/', '.'])?;
    // The lengths tell a date from 1.234.567.
    let is_date = matches!([first, second, third].map(str::len), [4, 1 | 2, 1 | 2] | [1 | 2, 1 | 2, 2 | 4]);
    is_date.then_some(([first, second, third], time))
}

fn seconds([year, month, day]: [&str; 3], time: &str) -> Option<i64> {
    let year = year.parse().ok().filter(|_| year.len() == 4)?;
    let day = Date::new(year, month.parse().ok()?, day.parse().ok()?).ok()?;
    let time = time.to_ascii_uppercase();
    let (clock, zone) = time.split_at(time.find(['Z', 'U', 'G', '+', '-']).unwrap_or(time.len()));
    let local = day.to_datetime(time_of_day(clock.trim())?).duration_since(date(1970, 1, 1).into());
    Some(local.as_secs() - offset(zone)?)
}

fn time_of_day(clock: &str) -> Option<Time> {
    if clock.is_empty() {
        return Some(Time::midnight());
    }
    let (clock, half) = clock.split_at(clock.find(['A', 'P']).unwrap_or(clock.len()));
    let (hour, rest) = clock.trim().split_once(':')?;
    let (minute, second) = rest.split_once(':').unwrap_or((rest, "0"));
    let (second, fraction) = second.split_once(['.', ',']).unwrap_or((second, ""));
    let hour = match (hour.parse().ok()?, half) {
        (hour, "") => hour,
        (hour @ 1..=12, "AM") => hour % 12,
        (hour @ 1..=12, "PM") => hour % 12 + 12,
        _ => return None,
    };
    let time = Time::new(hour, minute.parse().ok()?, second.parse().ok()?, 0).ok()?;
    fraction.bytes().all(|byte| byte.is_ascii_digit()).then_some(time)
}

fn offset(zone: &str) -> Option<i64> {
    let zone = ["Z", "UTC", "GMT"].iter().find_map(|name| zone.strip_prefix(name)).unwrap_or(zone);
    let (sign, digits) = match zone.split_at_checked(1) {
        Some(("+", digits)) => (1, digits),
        Some(("-", digits)) => (-1, digits),
        _ => return zone.is_empty().then_some(0),
    };
    let (hours, minutes) = digits.split_once(':').or(digits.split_at_checked(2))?;
    let minutes = if minutes.is_empty() { 0 } else { minutes.parse::<u8>().ok()? };
    let hours = hours.parse::<u8>().ok()?;
    (hours < 24 && minutes < 60).then(|| sign * (i64::from(hours) * 3600 + i64::from(minutes) * 60))
}
