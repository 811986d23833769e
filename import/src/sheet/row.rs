//! Reads the cells of one row as typed values. A column that the sheet lacks reads as empty.

use neap_spec::ids::check_label;

use super::records::Record;
use super::{Sheet, dates, numbers};
use crate::problems::excerpt;

/// What R, pandas and databases write for no value.
const NO_VALUE: [&str; 5] = ["", "NA", "N/A", "NaN", "NULL"];

pub struct Row<'a> {
    pub(super) sheet: &'a Sheet,
    pub(super) record: &'a Record,
}

impl Row<'_> {
    pub fn line(&self) -> usize {
        self.record.line
    }

    pub fn has(&self, column: &str) -> bool {
        self.sheet.has(column)
    }

    pub fn text(&self, column: &str) -> &str {
        self.sheet.column(column).map_or("", |column| self.record.cell(column.index))
    }

    /// Whether the cell is one of `words`, in any letter case.
    pub fn is_any(&self, column: &str, words: &[&str]) -> bool {
        let text = self.text(column);
        words.iter().any(|word| word.eq_ignore_ascii_case(text))
    }

    pub fn refusal(&self, column: &str, cause_and_remedy: &str) -> String {
        format!("`{column}` is {}, {cause_and_remedy}", excerpt(self.text(column)))
    }

    pub fn required<T>(&self, column: &str, read: fn(&Self, &str) -> Result<Option<T>, String>) -> Result<T, String> {
        read(self, column)?.ok_or_else(|| self.refusal(column, "but needs a value; fill it in, or remove the row"))
    }

    pub fn name(&self, column: &str) -> Result<Option<String>, String> {
        match self.text(column) {
            "" => Ok(None),
            name if check_label("", name).is_ok() => Ok(Some(name.to_owned())),
            _ => Err(self.refusal(column, "which is too long for a name or has a control character; correct it")),
        }
    }

    pub fn number(&self, name: &str) -> Result<Option<f64>, String> {
        let Some(column) = self.sheet.column(name).filter(|_| !self.is_any(name, &NO_VALUE)) else { return Ok(None) };
        let mark = || *column.decimal_mark.get_or_init(|| self.sheet.consensus(column, numbers::decimal_mark));
        numbers::parse(self.text(name), mark).map(Some).map_err(|cause| self.refusal(name, cause))
    }

    pub fn count(&self, column: &str) -> Result<Option<u32>, String> {
        match self.number(column)? {
            Some(number) if number.fract() != 0.0 || !(0.0..=u32::MAX.into()).contains(&number) => {
                Err(self.refusal(column, &format!("which is no count; give a whole number from 0 to {}", u32::MAX)))
            }
            number => Ok(number.map(|number| number as u32)),
        }
    }

    pub fn flag(&self, column: &str) -> Result<Option<bool>, String> {
        if self.is_any(column, &NO_VALUE) {
            Ok(None)
        } else if self.is_any(column, &["true", "t", "yes", "y", "1", "1.0", "1,0"]) {
            Ok(Some(true))
        } else if self.is_any(column, &["false", "f", "no", "n", "0", "0.0", "0,0"]) {
            Ok(Some(false))
        } else {
            Err(self.refusal(column, "which is neither yes nor no; write true or false"))
        }
    }

    /// Returns seconds since 1970.
    pub fn date(&self, name: &str) -> Result<i64, String> {
        let is_day_first = || {
            let column = self.sheet.column(name)?;
            *column.is_day_first.get_or_init(|| self.sheet.consensus(column, dates::is_day_first))
        };
        dates::parse(self.text(name), is_day_first).map_err(|cause| self.refusal(name, cause))
    }
}
