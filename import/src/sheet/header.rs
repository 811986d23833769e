//! Finds where a table starts, below any title, and which delimiter it has.

use std::collections::BTreeSet;

use csv::StringRecord;

use super::records::{self, PIPE, Record};
use super::{Sheet, same_heading};

const DELIMITERS: [u8; 4] = [b',', b';', b'\t', PIPE];
const MAX_TITLE_LINES: usize = 200;

impl Sheet {
    /// The header is the first line with three of the `known` headings, or else the first with two and no number.
    pub fn find(text: &str, known: &[&'static str]) -> Option<Self> {
        let count_known = |record: &Record| {
            let position = |cell| known.iter().position(|name| same_heading(cell, name));
            record.filled_cells().filter_map(position).collect::<BTreeSet<_>>().len()
        };
        let mut sheet = Self::starting_where(text, |line| count_known(line) >= 3)
            .or_else(|| Self::starting_where(text, |line| count_known(line) == 2 && line.count_numbers() == 0))?;
        sheet.headings = sheet.records.first()?.cells.clone();
        Some(sheet.with_columns(known))
    }

    /// Finds a table that has no header. It starts at the first line with a cell for each heading that `is_row` accepts.
    pub fn without_header(text: &str, headings: &[&'static str], is_row: fn(&StringRecord) -> bool) -> Option<Self> {
        let mut sheet = Self::starting_where(text, |Record { cells, .. }| {
            cells.len() >= headings.len() && cells.iter().skip(headings.len()).all(str::is_empty) && is_row(cells)
        })?;
        // A broken first row must be refused, and not skipped as a title.
        let rows_above = sheet.titles.extract_if(.., |title| title.filled_cells().count() > 1);
        sheet.records.splice(..0, rows_above);
        sheet.headings = headings.iter().collect();
        Some(sheet.with_columns(headings))
    }

    fn starting_where(text: &str, is_start: impl Fn(&Record) -> bool) -> Option<Self> {
        let mut offset = 0;
        for (header_line, line) in (1..=MAX_TITLE_LINES).zip(text.split_inclusive('\n')) {
            let starts_with = |&delimiter: &u8| records::read(line, delimiter, header_line).iter().any(&is_start);
            if let Some(delimiter) = DELIMITERS.into_iter().find(starts_with) {
                let titles = records::read(&text[..offset], delimiter, 1);
                let records = records::read(&text[offset..], delimiter, header_line);
                return Some(Self { header_line, delimiter, titles, records, ..Self::default() });
            }
            offset += line.len();
        }
        None
    }
}
