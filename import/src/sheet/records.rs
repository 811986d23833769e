//! Cuts text into rows of cells.
//!
//! The `csv` crate reads an unclosed quote to the end of the file without complaint, which would lose rows.

use std::borrow::Cow;

use super::without_formula_guard;

pub struct Record<'a> {
    /// Where the row starts.
    pub line: usize,
    pub cells: Vec<Cow<'a, str>>,
    pub has_open_quote: bool,
}

impl Record<'_> {
    pub fn filled(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().map(|cell| &**cell).filter(|cell| !cell.is_empty())
    }

    pub fn numbers(&self) -> usize {
        self.filled().filter(|cell| cell.starts_with(|first: char| first.is_ascii_digit())).count()
    }
}

/// The rows that are not empty. `text` starts at `line`.
pub fn records(text: &str, delimiter: char, line: usize) -> impl Iterator<Item = Record<'_>> {
    let mut cursor = Cursor { rest: text, delimiter, line };
    std::iter::from_fn(move || cursor.record()).filter(|record| record.filled().next().is_some())
}

struct Cursor<'a> {
    rest: &'a str,
    delimiter: char,
    line: usize,
}

impl<'a> Cursor<'a> {
    fn record(&mut self) -> Option<Record<'a>> {
        if self.rest.is_empty() {
            return None;
        }
        let mut record = Record { line: self.line, cells: Vec::new(), has_open_quote: false };
        loop {
            let cell = self.quoted_cell().unwrap_or_else(|| {
                let cell = self.plain_cell();
                // sacct never quotes, so a job's name there may start with anything.
                record.has_open_quote |=
                    self.delimiter != '|' && cell.starts_with('"') && cell.matches('"').count() % 2 == 1;
                cell.into()
            });
            record.cells.push(without_formula_guard(cell));
            let Some(rest) = self.rest.strip_prefix(self.delimiter) else { break };
            self.rest = rest;
        }
        self.rest = self.rest.strip_prefix('\n').unwrap_or(self.rest);
        self.line += 1;
        Some(record)
    }

    fn plain_cell(&mut self) -> &'a str {
        let (cell, rest) = self.rest.split_at(self.rest.find([self.delimiter, '\n']).unwrap_or(self.rest.len()));
        self.rest = rest;
        cell.trim()
    }

    /// Moves on only if the quote closes where a cell ends.
    fn quoted_cell(&mut self) -> Option<Cow<'a, str>> {
        let inside = self.rest.trim_start_matches(' ').strip_prefix('"')?;
        let mut end = inside.find('"')?;
        while inside[end..].starts_with("\"\"") {
            end += 2 + inside[end + 2..].find('"')?;
        }
        let (cell, rest) = (&inside[..end], inside[end + 1..].trim_start_matches(' '));
        let line_ends = cell.matches('\n').count();
        if !(rest.is_empty() || rest.starts_with([self.delimiter, '\n'])) || self.delimiter == '|' && line_ends > 0 {
            return None;
        }
        (self.rest, self.line) = (rest, self.line + line_ends);
        Some(cell.trim().replace("\"\"", "\"").into())
    }
}
