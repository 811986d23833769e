//! Reads timestamps and durations as whole seconds, within bounds that keep their sums from overflowing.

use std::time::Duration;

use neap_spec::problem::Problem;
use neap_spec::units::parse_duration;

use crate::problems::problem;
use crate::sheet::Row;

const START_OF_YEAR_9999: f64 = 253_370_764_800.0;
const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
/// The years 2000 to 2050 as a spreadsheet stores dates: in days since 1900.
const SPREADSHEET_DATES: std::ops::Range<f64> = 36_526.0..54_789.0;

/// Reads the timestamps of one file, which are all dates or all numbers.
#[derive(Default)]
pub struct Timestamps {
    /// Whether the first timestamp was a date, and its line.
    first: Option<(bool, usize)>,
    first_line_with_fraction: Option<usize>,
    /// Whether any timestamp is outside [`SPREADSHEET_DATES`].
    has_other_values: bool,
}

impl Timestamps {
    /// Call this after the last row. It refuses numbers that may be dates which a spreadsheet saved as days.
    pub fn are_dates(&self) -> Result<bool, Vec<Problem>> {
        if let Some(line) = self.first_line_with_fraction.filter(|_| !self.has_other_values) {
            let message = "the times could be seconds, or a spreadsheet's dates in days; \
                format the column like 2020-09-01 12:00:00, or give whole seconds";
            return Err(vec![problem(line, message)]);
        }
        Ok(self.first.is_some_and(|(is_date, _)| is_date))
    }

    pub fn read(&mut self, row: &Row, column: &str) -> Result<u64, String> {
        let text = row.text(column);
        let may_be_date = text.contains([':', '/', ' ']) || text.matches(['-', '.']).count() >= 2;
        let (seconds, is_date) = match row.required(column, Row::number) {
            Err(_) if may_be_date => (row.date(column)? as f64, true),
            number => (number?, false),
        };
        let (first_is_date, line) = *self.first.get_or_insert((is_date, row.line()));
        if is_date != first_is_date {
            let kind = if first_is_date { "a date" } else { "seconds" };
            return Err(row.refusal(column, &format!("but line {line} has {kind}; write every row the same way")));
        }
        if !(0.0..START_OF_YEAR_9999).contains(&seconds) {
            return Err(row.refusal(column, "which is not from 1970 to 9998; give a date, or seconds from 0"));
        }
        self.first_line_with_fraction = self.first_line_with_fraction.or((seconds.fract() != 0.0).then(|| row.line()));
        self.has_other_values |= !SPREADSHEET_DATES.contains(&seconds);
        Ok(seconds as u64)
    }
}

/// Reads a duration, where a bare number is in units of `unit` seconds. It rounds up, so a short time is never 0.
pub fn read_duration(row: &Row, column: &str, unit: f64) -> Result<Option<u64>, String> {
    let text = row.text(column);
    let seconds = match row.number(column) {
        Ok(None) => return Ok(None),
        Ok(Some(number)) => number * unit,
        Err(refusal) if !text.contains(|each: char| each == ':' || each.is_alphabetic()) => return Err(refusal),
        Err(refusal) if text.parse::<f64>().is_ok() => return Err(refusal),
        Err(_) => parse_duration(text).as_ref().map(Duration::as_secs_f64).map_err(|_| {
            row.refusal(column, "which is no clear time below 100 years; write it like 5400, 1:30:00 or 1h30m")
        })?,
    };
    checked_duration(row, column, seconds).map(Some)
}

pub fn checked_duration(row: &Row, column: &str, seconds: f64) -> Result<u64, String> {
    let refusal = || row.refusal(column, "which makes a time below 0 or of 100 years or more; correct it");
    (0.0..CENTURY).contains(&seconds.ceil()).then(|| seconds.ceil() as u64).ok_or_else(refusal)
}
