//! The date formats that programs and spreadsheets write. A date with no offset is UTC, whatever this machine's zone.

use jiff::SignedDuration;
use jiff::civil::{Time, date};
use jiff::fmt::strtime::BrokenDownTime;

const INVALID: &str = "which is not a valid date or a number of seconds; write it like 2020-09-01 12:00:00";
const AMBIGUOUS: &str = "and the column does not settle whether day or month is first; write dates like 2020-09-01";

#[rustfmt::skip]
const UNAMBIGUOUS: &[&str] = &[
    "%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%Y/%b/%d",
    "%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%a, %d %b %Y", "%A, %d %B %Y",
    "%b %d, %Y", "%B %d, %Y", "%A, %B %d, %Y", "%a %b %d %T UTC %Y",
];
const DAY_FIRST: &[&str] = &["%d/%m/%Y", "%d.%m.%Y", "%d-%m-%Y"];
const MONTH_FIRST: &[&str] = &["%m/%d/%Y", "%m.%d.%Y", "%m-%d-%Y"];
const TIMES: &[&str] = &["%H:%M:%S%.f", "%H:%M:%S,%f", "%H:%M", "%I:%M:%S%.f %p", "%I:%M %p"];
const OFFSETS: &[&str] = &["%z", "%:::z"];

/// Returns seconds since 1970, or a cause and a remedy. `is_day_first` is called only for a date like `03/04/2020`.
pub fn parse(text: &str, is_day_first: impl FnOnce() -> Option<bool>) -> Result<i64, &'static str> {
    if let Some(seconds) = parse_as(UNAMBIGUOUS, text) {
        return Ok(seconds);
    }
    let (day_first, month_first) = (parse_as(DAY_FIRST, text), parse_as(MONTH_FIRST, text));
    let use_day_first = day_first == month_first || is_day_first().ok_or(AMBIGUOUS)?;
    if use_day_first { day_first } else { month_first }.ok_or(INVALID)
}

/// Whether the day comes before the month, if the date is valid in only one of the two orders.
pub fn is_day_first(text: &str) -> Option<bool> {
    let (day_first, month_first) = (parse_as(DAY_FIRST, text).is_some(), parse_as(MONTH_FIRST, text).is_some());
    (day_first != month_first).then_some(day_first)
}

/// Reads a date in one of `formats`, with an optional time and offset.
fn parse_as(formats: &[&str], text: &str) -> Option<i64> {
    // Some spreadsheets put a no-break space before AM and PM.
    let text = text.to_ascii_uppercase().replace(char::is_whitespace, " ");
    prefixes(formats, &text).find_map(|(fields, rest)| {
        // `%Y` also takes the 26 of `14-Mar-26`, which does not say its century.
        let day = fields.to_datetime().ok().filter(|day| day.year() >= 1000)?;
        let since_1970 = day.duration_since(date(1970, 1, 1).into());
        Some((since_1970 + since_midnight_utc(rest.trim_start_matches([',', ' ', 'T']))?).as_secs())
    })
}

fn since_midnight_utc(text: &str) -> Option<SignedDuration> {
    let times = prefixes(TIMES, text).filter_map(|(fields, rest)| Some((fields.to_time().ok()?, rest)));
    let mut readings = times.chain([(Time::midnight(), text)]);
    readings.find_map(|(time, rest)| Some(time.duration_since(Time::midnight()) - utc_offset(rest.trim())?))
}

fn utc_offset(text: &str) -> Option<SignedDuration> {
    match ["Z", "UTC", "GMT"].iter().find_map(|name| text.strip_prefix(name)).unwrap_or(text) {
        "" => Some(SignedDuration::ZERO),
        digits => {
            let offset = OFFSETS.iter().find_map(|format| BrokenDownTime::parse(format, digits).ok()?.offset())?;
            Some(SignedDuration::from_secs(offset.seconds().into()))
        }
    }
}

/// Each way to read the start of `text` with one of `formats`, and the text that is left.
fn prefixes<'a>(formats: &[&str], text: &'a str) -> impl Iterator<Item = (BrokenDownTime, &'a str)> {
    formats.iter().filter_map(move |format| {
        let (fields, length) = BrokenDownTime::parse_prefix(format, text).ok()?;
        Some((fields, text.get(length..)?))
    })
}
