//! CSV tables, as programs and spreadsheets save them.

mod dates;
mod formulas;
mod free_text;
mod header;
mod numbers;
mod records;
mod row;
mod write;

use std::cell::OnceCell;

use csv::StringRecord;
use neap_spec::problem::Problem;
use neap_spec::text::counted;
use records::{PIPE, Record};
pub(crate) use row::Row;
pub use write::{write, write_rows};

use crate::problems::{all_or_problems, excerpt, problem};

#[derive(Default)]
pub(crate) struct Sheet {
    pub header_line: usize,
    delimiter: u8,
    headings: StringRecord,
    /// The columns that are read.
    columns: Vec<Column>,
    /// The lines above the header.
    titles: Vec<Record>,
    /// The header, if there is one, and all that follows it.
    records: Vec<Record>,
}

#[derive(Default)]
struct Column {
    name: &'static str,
    index: usize,
    /// These two are worked out from the whole column, when a cell that is ambiguous by itself needs them.
    decimal_mark: OnceCell<Option<char>>,
    is_day_first: OnceCell<Option<bool>>,
}

/// `Time Limit`, `time_limit` and `Timelimit` are the same heading.
fn same_heading(one: &str, other: &str) -> bool {
    fn letters(heading: &str) -> impl Iterator<Item = char> {
        heading.chars().filter(|each| each.is_alphanumeric()).map(|each| each.to_ascii_lowercase())
    }
    letters(one).eq(letters(other))
}

impl Sheet {
    /// Chooses the columns to read, in place of any earlier choice.
    pub fn with_columns(mut self, known: &[&'static str]) -> Self {
        let column = |(index, heading)| {
            let name = known.iter().find(|name| same_heading(name, heading))?;
            Some(Column { name, index, ..Column::default() })
        };
        self.columns = self.headings.iter().enumerate().filter_map(column).collect();
        self
    }

    /// Reads a missing column from the first of its `aliases` that the sheet has, and returns that heading.
    pub fn use_alias(&mut self, name: &'static str, aliases: &[&str]) -> Option<&str> {
        let find = |alias: &&str| self.headings.iter().position(|heading| same_heading(heading, alias));
        let index = aliases.iter().find_map(find).filter(|_| !self.has(name))?;
        self.columns.push(Column { name, index, ..Column::default() });
        Some(&self.headings[index])
    }

    fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.column(name).is_some()
    }

    pub fn unread_headings(&self) -> impl Iterator<Item = &str> {
        let is_read = |heading| self.columns.iter().any(|column| same_heading(column.name, heading));
        self.headings.iter().filter(move |heading| !heading.is_empty() && !is_read(heading))
    }

    /// Calls `read` for every row, and returns all its values or all the problems.
    pub fn read<T>(&self, mut read: impl FnMut(&Row) -> Result<T, String>) -> Result<Vec<T>, Vec<Problem>> {
        self.check_header().map_err(|problem| vec![problem])?;
        // If only some rows end in an extra empty cell, a stray delimiter may have shifted their other cells.
        let is_padded = self.data_records().all(|record| record.cells.len() > self.headings.len());
        all_or_problems(self.data_records().map(|record| {
            let value = self.check_cells(record, is_padded).and_then(|()| read(&Row { sheet: self, record }));
            value.map_err(|message| problem(record.line, message))
        }))
    }

    /// Leaves out the header, and the repeated titles and headers of files that were concatenated.
    fn data_records(&self) -> impl Iterator<Item = &Record> {
        self.records.iter().filter(|Record { cells, has_stray_quote, .. }| {
            let is_header = cells.len() >= self.width()
                && cells.iter().zip(&self.headings).all(|(cell, heading)| same_heading(cell, heading));
            let is_title = self.titles.iter().any(|title| title.cells == *cells);
            *has_stray_quote || !(is_header || is_title)
        })
    }

    /// The number of columns, without empty headings at the end.
    fn width(&self) -> usize {
        self.headings.len() - self.headings.iter().rev().take_while(|heading| heading.is_empty()).count()
    }

    fn check_header(&self) -> Result<(), Problem> {
        for column in &self.columns {
            if let Some(first) = self.column(column.name).filter(|first| first.index != column.index)
                && self.data_records().any(|record| record.cell(first.index) != record.cell(column.index))
            {
                let message =
                    format!("two columns are headed `{}`, and they differ; remove or rename one", column.name);
                return Err(problem(self.header_line, message));
            }
        }
        match self.titles.iter().find(|title| title.cells.len() >= self.width() && title.count_numbers() >= 2) {
            Some(row) => Err(problem(row.line, "this row is above the header; move the header to the top")),
            None => Ok(()),
        }
    }

    fn check_cells(&self, record: &Record, is_padded: bool) -> Result<(), String> {
        let (length, width, delimiter) = (record.cells.len(), self.width(), char::from(self.delimiter));
        let allows_extra = is_padded && record.cells.iter().skip(width).all(str::is_empty);
        let cause = if record.has_stray_quote {
            "has a quote that does not enclose a whole cell; close or remove it, and put no space before it".to_owned()
        } else if length >= width && (length <= self.headings.len() || allows_extra) {
            return Ok(());
        } else if self.delimiter == PIPE {
            let remedy = "correct it, or export it without free text such as JobName and SubmitLine, \
                          which may hold a `|` or a line break";
            format!("has {} for {width} columns; {remedy}", counted(length as u64, "cell"))
        } else if length < width {
            format!("has {length} of the {width} cells; fill it in, or remove it")
        } else {
            format!("has {length} cells for {width} columns; put quotes around a cell with {delimiter:?}")
        };
        let cells: Vec<&str> = record.cells.iter().collect();
        Err(format!("the row {} {cause}", excerpt(&cells.join(&delimiter.to_string()))))
    }

    /// The value that `evidence` gives for a column's cells, if it gives one for some and never a different one.
    fn consensus<T: PartialEq>(&self, column: &Column, evidence: fn(&str) -> Option<T>) -> Option<T> {
        let mut values = self.records.iter().filter_map(|record| evidence(record.cell(column.index)));
        values.next().filter(|first| values.all(|other| other == *first))
    }
}
