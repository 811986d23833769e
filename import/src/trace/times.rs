//! Instants and lengths of time, in whole seconds and far from overflow.

use std::time::Duration;

use neap_spec::problem::Problem;
use neap_spec::units::parse_duration;

use crate::problems::problem;
use crate::sheet::Row;

const START_OF_YEAR_9999: f64 = 253_370_764_800.0;
const CENTURY: f64 = 100.0 * 365.0 * 86_400.0;
/// From 2000 to 2050, in days since 1900.
const SPREADSHEET_DATES: std::ops::Range<f64> = 36_526.0..54_789.0;

/// Reads the instants of one file, which are all dates or all numbers.
#[derive(Default)]
pub struct Instants {
    /// Whether the first was a date, and its line.
    first: Option<(bool, usize)>,
    first_fraction: Option<usize>,
    has_other_than_spreadsheet_dates: bool,
}

impl Instants {
    /// Once every row is read.
    pub fn are_dates(&self) -> Result<bool, Vec<Problem>> {
        if let Some(line) = self.first_fraction.filter(|_| !self.has_other_than_spreadsheet_dates) {
            let message = "the times could be seconds, or a spreadsheet's dates in days; \
                format the column like 2020-09-01 12:00:00, or give whole seconds";
            return Err(vec![problem(line, message)]);
        }
        Ok(self.first.is_some_and(|(is_date, _)| is_date))
    }

    pub fn read(&mut self, row: &Row, column: &str) -> Result<u64, String> {
        let date = row.date(column)?;
        let seconds = match date {
            Some(seconds) => seconds as f64,
            None => row.required(column, Row::number).map_err(|refusal| {
                let is_words = row.text(column).contains([':', '/', ' ']);
                let remedy = "which is neither seconds nor a date; write it like 2020-09-01 12:00:00";
                if is_words { row.refusal(column, remedy) } else { refusal }
            })?,
        };
        let (is_date, line) = *self.first.get_or_insert((date.is_some(), row.line()));
        if is_date != date.is_some() {
            let kind = if is_date { "a date" } else { "seconds" };
            return Err(row.refusal(column, &format!("but line {line} has {kind}; write every row the same way")));
        }
        if !(0.0..START_OF_YEAR_9999).contains(&seconds) {
            return Err(row.refusal(column, "which is not from 1970 to 9998; give a date, or seconds from 0"));
        }
        self.first_fraction = self.first_fraction.or((seconds.fract() != 0.0).then(|| row.line()));
        self.has_other_than_spreadsheet_dates |= !SPREADSHEET_DATES.contains(&seconds);
        Ok(seconds as u64)
    }
}

/// A bare number counts `unit` seconds. A part of a second counts as one, so that a short time is not taken for none.
pub fn length(row: &Row, column: &str, unit: f64) -> Result<Option<u64>, String> {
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
    checked_length(row, column, seconds).map(Some)
}

pub fn checked_length(row: &Row, column: &str, seconds: f64) -> Result<u64, String> {
    let refusal = || row.refusal(column, "which makes a time below 0 or of 100 years or more; correct it");
    (0.0..CENTURY).contains(&seconds.ceil()).then(|| seconds.ceil() as u64).ok_or_else(refusal)
}
