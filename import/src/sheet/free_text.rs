//! Repairs the rows of `sacct --parsable2`. It quotes nothing, so a `|` in a job's name or command adds a cell, and a
//! line break cuts the row in two. A row that cannot be repaired beyond doubt is left as it is, and is then refused.

use std::collections::BTreeSet;

use super::records::{PIPE, Record};
use super::{Sheet, same_heading};

/// What a cell looks like. This varies little down a column that sacct fills in itself.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum CellKind {
    Empty,
    /// An id, a count or a length of time.
    Number,
    Date,
    /// Like `cpu=4`.
    Amounts,
    Words,
}

fn kind(cell: &str) -> CellKind {
    let is_of_a_number = |each: char| each.is_ascii_alphanumeric() || "_[]+-.,%:".contains(each);
    match cell.as_bytes() {
        [] => CellKind::Empty,
        [b'0'..=b'9', _, _, _, b'-', _, _, b'-', ..] => CellKind::Date,
        [b'0'..=b'9', ..] if cell.chars().all(is_of_a_number) => CellKind::Number,
        _ if cell.contains('=') && !cell.contains(' ') => CellKind::Amounts,
        _ => CellKind::Words,
    }
}

impl Sheet {
    /// Allows a `|` or a line break in the cells of these columns, which must not be among those that are read.
    pub fn with_free_text(mut self, names: &[&str]) -> Self {
        let is_free = |&index: &usize| names.iter().any(|name| same_heading(name, &self.headings[index]));
        let free: Vec<usize> = (0..self.headings.len()).filter(is_free).collect();
        if self.delimiter == PIPE && !free.is_empty() {
            // The first record is the header.
            let mut rows = self.records.split_off(1);
            join_broken_rows(&mut rows, &free, self.width());
            self.drop_extra_cells(&mut rows, free);
            self.records.append(&mut rows);
        }
        self
    }

    /// Removes each row's extra cells from the free column that best explains the kinds of the cells that are read.
    fn drop_extra_cells(&self, rows: &mut [Record], mut free: Vec<usize>) {
        let (length, read) = (self.headings.len(), || self.columns.iter().map(|column| column.index));
        // If no column that is read lies between two free ones, it does not matter which of them has the `|`.
        free.dedup_by(|later, earlier| !read().any(|index| (*earlier..*later).contains(&index)));
        let usual_kinds = |index: usize| -> BTreeSet<CellKind> {
            rows.iter().filter(|row| row.cells.len() == length).map(|row| kind(&row.cells[index])).collect()
        };
        let in_doubt = read().filter(|index| (free[0]..free[free.len() - 1]).contains(index));
        let in_doubt: Vec<_> = in_doubt.map(|index| (index, usual_kinds(index))).collect();
        for row in rows.iter_mut().filter(|row| row.cells.len() > length) {
            let extra = row.cells.len() - length;
            let cell = |index: usize, overflow: usize| &row.cells[index + if index > overflow { extra } else { 0 }];
            let misfits = |overflow| {
                in_doubt.iter().filter(|(index, usual)| !usual.contains(&kind(cell(*index, overflow)))).count()
            };
            let mut choices: Vec<(usize, usize)> = free.iter().map(|&overflow| (misfits(overflow), overflow)).collect();
            choices.sort();
            if let [(_, overflow)] | [(0, overflow), (1.., _), ..] | [(1, overflow), (3.., _), ..] = choices[..] {
                row.cells = (0..length).map(|index| cell(index, overflow)).collect();
            }
        }
    }
}

/// A line that could start a row is never joined to the one before, so that a truncated row swallows no other.
fn join_broken_rows(rows: &mut Vec<Record>, free: &[usize], width: usize) {
    let starts_like = |line: &Record, row: &Record| {
        let mut pairs = line.cells.iter().zip(&row.cells).take(free[0]).map(|(one, other)| (kind(one), kind(other)));
        let is_telling = |kind| matches!(kind, CellKind::Number | CellKind::Date);
        line.cells.len() >= width && (free[0] > 0 || row.cells.len() >= width)
            || pairs.find(|&(_, usual)| is_telling(usual)).is_some_and(|(own, usual)| own == usual)
    };
    // Pipes can make the first line of a broken row as wide as a whole row, but it rarely ends like one.
    let ending = |row: &Record| row.cells.iter().next_back().map(kind);
    let is_whole = |(row, next): &(&Record, Option<&Record>)| {
        row.cells.len() >= width && next.is_none_or(|next| starts_like(next, row))
    };
    let nexts = rows.iter().skip(1).map(Some).chain([None]);
    let endings: BTreeSet<_> = rows.iter().zip(nexts).filter(is_whole).map(|(row, _)| ending(row)).collect();
    let is_unfinished = |row: &Record| {
        let has_room = row.cells.len() < width || free.contains(&(width - 1));
        row.cells.len() > free[0] && (has_room || !endings.is_empty() && !endings.contains(&ending(row)))
    };
    rows.dedup_by(|line, row| {
        let continues = is_unfinished(row) && !starts_like(line, row);
        if continues {
            // The line's first cell is the rest of the free text, which is never read.
            row.cells.extend(line.cells.iter().skip(1));
        }
        continues
    });
}
