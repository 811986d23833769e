//! Tables, as people and spreadsheets save them.

mod dates;
mod free_text;
mod numbers;
mod records;
mod row;

use std::borrow::Cow;
use std::cell::OnceCell;
use std::collections::BTreeSet;

use neap_spec::problem::Problem;
use records::{Record, records};
pub(crate) use row::Row;

use crate::problems::{all_or_problems, excerpt, problem};

const DELIMITERS: [char; 4] = [',', ';', '\t', '|'];
/// How far down the header may be.
const MOST_TITLE_LINES: usize = 200;

/// CSV in which no cell is a formula to a spreadsheet.
pub fn write(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    write_rows(std::iter::once(headings.iter().map(|&heading| heading.to_owned()).collect()).chain(rows))
}

/// More of the same, with no header.
pub fn write_rows(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut writer = csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
    for row in rows {
        let cells = row.into_iter().map(|cell| if needs_formula_guard(&cell) { format!("'{cell}") } else { cell });
        writer.write_record(cells).expect("memory takes every write");
    }
    String::from_utf8(writer.into_inner().expect("memory takes every write")).expect("the cells are UTF-8")
}

/// A cell that only looks guarded is guarded too, so that it reads back the same.
fn needs_formula_guard(cell: &str) -> bool {
    cell.trim_start_matches('\'').starts_with(['=', '+', '-', '@', '\t', '\r'])
}

fn without_formula_guard(cell: Cow<'_, str>) -> Cow<'_, str> {
    match cell.strip_prefix('\'') {
        Some(guarded) if needs_formula_guard(guarded) => guarded.to_owned().into(),
        _ => cell,
    }
}

/// `Time Limit`, `time_limit` and `Timelimit` are one heading.
fn same_heading(one: &str, other: &str) -> bool {
    fn letters(heading: &str) -> impl Iterator<Item = char> {
        heading.chars().filter(|each| each.is_alphanumeric()).map(|each| each.to_ascii_lowercase())
    }
    letters(one).eq(letters(other))
}

/// Each of the first lines, with its offset, as each delimiter cuts it.
fn first_lines(text: &str) -> impl Iterator<Item = (usize, char, Record<'_>)> {
    let starts = std::iter::once(0).chain(text.match_indices('\n').map(|(end, _)| end + 1));
    starts.zip(text.split('\n')).zip(1..=MOST_TITLE_LINES).flat_map(|((start, written), line)| {
        DELIMITERS.into_iter().filter_map(move |each| Some((start, each, records(written, each, line).next()?)))
    })
}

pub(crate) struct Sheet<'a> {
    pub header_line: usize,
    delimiter: char,
    headings: Vec<Cow<'a, str>>,
    columns: Vec<Column>,
    titles: Vec<Record<'a>>,
    records: Vec<Record<'a>>,
}

#[derive(Default)]
struct Column {
    name: &'static str,
    index: usize,
    /// What the column's other cells say about one that can be read in two ways.
    decimal_mark: OnceCell<Option<char>>,
    day_is_first: OnceCell<Option<bool>>,
    shapes: OnceCell<BTreeSet<free_text::Shape>>,
}

impl<'a> Sheet<'a> {
    /// The header is the first line with three of the `known` headings, or failing that, with two.
    pub fn find(text: &'a str, known: &[&'static str]) -> Option<Self> {
        let score = |record: &Record| {
            let found = record.filled().filter_map(|cell| known.iter().position(|name| same_heading(cell, name)));
            found.collect::<BTreeSet<_>>().len()
        };
        let (start, delimiter, _) = first_lines(text)
            .find(|(_, _, record)| score(record) >= 3)
            .or_else(|| first_lines(text).find(|(_, _, record)| score(record) == 2 && record.numbers() == 0))?;
        let mut sheet = Self::starting_at(text, start, delimiter);
        sheet.headings = (!sheet.records.is_empty()).then(|| sheet.records.remove(0))?.cells;
        sheet.join_broken_rows();
        Some(sheet.with_columns(known))
    }

    /// A table with no header, which starts at the first line that has a cell for each heading, and that `fits`.
    pub fn headless(text: &'a str, headings: &[&'static str], fits: fn(&[Cow<str>]) -> bool) -> Option<Self> {
        let (start, delimiter, _) = first_lines(text).find(|(_, _, record)| {
            let cut = record.cells.split_at_checked(headings.len());
            cut.is_some_and(|(cells, rest)| fits(cells) && rest.iter().all(|cell| cell.is_empty()))
        })?;
        let mut sheet = Self::starting_at(text, start, delimiter);
        // With no header to mark the start, a broken first row must not pass for a title.
        let rows_above = sheet.titles.extract_if(.., |title| title.filled().count() > 1);
        sheet.records.splice(..0, rows_above);
        sheet.headings = headings.iter().map(|&heading| heading.into()).collect();
        Some(sheet.with_columns(headings))
    }

    fn starting_at(text: &'a str, start: usize, delimiter: char) -> Self {
        let (above, table) = text.split_at(start);
        let header_line = 1 + above.matches('\n').count();
        let titles = records(above, delimiter, 1).collect();
        let records = records(table, delimiter, header_line).collect();
        Self { header_line, delimiter, headings: Vec::new(), columns: Vec::new(), titles, records }
    }

    /// From here on, only these columns are read.
    pub fn with_columns(mut self, known: &[&'static str]) -> Self {
        let column = |(index, heading): (usize, &Cow<str>)| {
            let name = known.iter().find(|name| same_heading(name, heading))?;
            Some(Column { name, index, ..Column::default() })
        };
        self.columns = self.headings.iter().enumerate().filter_map(column).collect();
        self
    }

    /// Reads a column that the sheet lacks from the first of its other headings that it has, and returns that.
    pub fn substitute(&mut self, name: &'static str, others: &[&str]) -> Option<&str> {
        let find = |other: &&str| self.headings.iter().position(|heading| same_heading(heading, other));
        let index = others.iter().find_map(find).filter(|_| !self.has(name))?;
        self.columns.push(Column { name, index, ..Column::default() });
        Some(&self.headings[index])
    }

    fn column(&self, name: &str) -> Option<&Column> {
        self.columns.iter().find(|column| column.name == name)
    }

    pub fn has(&self, name: &str) -> bool {
        self.column(name).is_some()
    }

    pub fn other_headings(&self) -> impl Iterator<Item = &str> {
        let is_other = |heading: &&str| !self.columns.iter().any(|column| same_heading(column.name, heading));
        self.headings.iter().map(|heading| &**heading).filter(|heading| !heading.is_empty()).filter(is_other)
    }

    pub fn read<T>(&self, mut read: impl FnMut(&Row) -> Result<T, String>) -> Result<Vec<T>, Vec<Problem>> {
        self.check_header().map_err(|problem| vec![problem])?;
        let rows = self.records.iter().filter(|record| !self.repeats_the_top(record));
        // A spare empty cell on only some rows may come from a stray delimiter that shifted the others.
        let are_padded = rows.clone().all(|record| record.cells.len() > self.headings.len());
        all_or_problems(rows.map(|record| {
            self.row(record, are_padded).and_then(|row| read(&row)).map_err(|message| problem(record.line, message))
        }))
    }

    fn check_header(&self) -> Result<(), Problem> {
        let differs_from_first = |column: &&Column| {
            let first = self.column(column.name).map_or(column.index, |first| first.index);
            // A cell too many would shift one of the two.
            let mut plain =
                self.records.iter().filter(|row| self.delimiter != '|' || row.cells.len() <= self.headings.len());
            first != column.index
                && plain.any(|row| row.cells.get(first) != row.cells.get(column.index) && !self.repeats_the_top(row))
        };
        if let Some(Column { name, .. }) = self.columns.iter().find(differs_from_first) {
            let message = format!("two columns are headed `{name}`, and they differ; remove or rename one");
            return Err(problem(self.header_line, message));
        }
        match self.titles.iter().find(|title| title.cells.len() >= self.width() && title.numbers() >= 2) {
            Some(row) => Err(problem(row.line, "this row is above the header; move the header to the top")),
            None => Ok(()),
        }
    }

    /// Files that were joined end to end each bring their titles and their header.
    fn repeats_the_top(&self, record: &Record) -> bool {
        let is_heading = |(cell, heading): (&Cow<str>, &Cow<str>)| same_heading(cell, heading);
        record.cells.len() >= self.width() && record.cells.iter().zip(&self.headings).all(is_heading)
            || self.titles.iter().any(|title| title.cells == record.cells)
    }

    fn width(&self) -> usize {
        self.headings.iter().rposition(|heading| !heading.is_empty()).map_or(0, |last| last + 1)
    }

    fn row<'s>(&'s self, record: &'s Record<'a>, are_padded: bool) -> Result<Row<'s>, String> {
        let (length, width) = (record.cells.len(), self.width());
        let refuse =
            |cause: &str| Err(format!("the row {} {cause}", excerpt(&record.cells.join(&self.delimiter.to_string()))));
        if record.has_open_quote {
            return refuse("opens a quote that does not close at the end of a cell; close it, or remove it");
        }
        if length < width {
            return refuse(&format!("has {length} of the {width} cells; fill it in, or remove it"));
        }
        let row = Row { sheet: self, record, overflow_at: usize::MAX };
        if length <= self.headings.len() {
            return Ok(row);
        }
        if let Some(overflow_at) = self.overflow_of(record) {
            return Ok(Row { overflow_at, ..row });
        }
        if are_padded && record.cells[width..].iter().all(|cell| cell.is_empty()) {
            return Ok(row);
        }
        refuse(&format!("has {length} cells for {width} columns; put quotes around a cell with {:?}", self.delimiter))
    }

    /// What the cells of a column agree on, among those that give a `sign`.
    fn consensus<T: PartialEq>(&self, column: &Column, sign: fn(&str) -> Option<T>) -> Option<T> {
        let mut signs = self.records.iter().filter_map(|record| sign(record.cells.get(column.index)?));
        signs.next().filter(|first| signs.all(|other| other == *first))
    }
}
