//! Splits text into records with the `csv` crate, and notes the line of each.

use csv::{ReaderBuilder, StringRecord, Terminator};

use super::formulas;

/// The delimiter of `sacct --parsable2`, which quotes nothing.
pub const PIPE: u8 = b'|';

pub struct Record {
    /// The line on which the record starts.
    pub line: usize,
    pub cells: StringRecord,
    /// `csv` never rejects a quote: it drops a stray one, and one that is not closed swallows the rows below.
    pub has_stray_quote: bool,
}

impl Record {
    /// The cell is empty if the row is too short.
    pub fn cell(&self, index: usize) -> &str {
        self.cells.get(index).unwrap_or_default()
    }

    pub fn filled_cells(&self) -> impl Iterator<Item = &str> {
        self.cells.iter().filter(|cell| !cell.is_empty())
    }

    pub fn count_numbers(&self) -> usize {
        self.cells.iter().filter(|cell| cell.starts_with(|first: char| first.is_ascii_digit())).count()
    }
}

/// The records that are not empty. `text` starts at `first_line` of its file.
pub fn read(text: &str, delimiter: u8, first_line: usize) -> Vec<Record> {
    let quoting = delimiter != PIPE;
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(delimiter).terminator(Terminator::Any(b'\n')).quoting(quoting);
    let mut reader = builder.from_reader(text.as_bytes());
    let (mut records, mut fields, mut start) = (Vec::new(), StringRecord::new(), reader.position().clone());
    while reader.read_record(&mut fields).expect("the text is UTF-8 in memory, and rows may have any length") {
        let source = &text[start.byte() as usize..reader.position().byte() as usize];
        let blank_lines = source.len() - source.trim_start_matches('\n').len();
        records.push(Record {
            line: first_line + start.line() as usize - 1 + blank_lines,
            cells: fields.iter().map(|field| cell(field, quoting)).collect(),
            has_stray_quote: quoting
                && source.contains('"')
                && fields.iter().any(|field| has_stray_quote(field, source)),
        });
        start = reader.position().clone();
    }
    records.retain(|record| record.filled_cells().next().is_some());
    records
}

fn cell(field: &str, quoting: bool) -> &str {
    // `csv` leaves the quotes on a field that starts with a space.
    let may_have_quotes = !quoting || field.starts_with(' ');
    formulas::unescape(unquote(field).filter(|_| may_have_quotes).unwrap_or(field).trim())
}

fn unquote(field: &str) -> Option<&str> {
    field.trim().strip_prefix('"')?.strip_suffix('"').filter(|inside| !inside.contains('"'))
}

fn has_stray_quote(field: &str, source: &str) -> bool {
    if field.starts_with(' ') && field.trim_start().starts_with('"') {
        return unquote(field).is_none();
    }
    let is_quoted = |text: &str| source.contains(&format!("\"{}\"", text.replace('"', "\"\"")));
    let is_plain = !field.contains('\n') && source.contains(field);
    !(is_plain || is_quoted(field) || is_quoted(field.trim_end_matches(' ')))
}
