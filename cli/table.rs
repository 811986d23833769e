//! Lines cells up in columns. There may be a million, so they are kept in one string.

use neap_common::text::printable;
use unicode_width::UnicodeWidthStr;

const GAP: usize = 2;

#[derive(Default)]
pub struct Table {
    /// A tab ends each cell, and a line end each row. No cell has either, since they are made printable.
    cells: String,
    widths: Vec<usize>,
}

fn width(cell: &str) -> usize {
    if cell.is_ascii() { cell.len() } else { cell.width() }
}

impl Table {
    pub fn add_row(&mut self, row: impl IntoIterator<Item: AsRef<str>>) {
        for (column, cell) in row.into_iter().enumerate() {
            let (cell, start) = (cell.as_ref(), self.cells.len());
            match cell.bytes().all(|byte| matches!(byte, b' '..=b'~')) {
                true => self.cells += cell,
                false => self.cells += &printable(cell),
            }
            self.widths.resize(self.widths.len().max(column + 1), 0);
            self.widths[column] = self.widths[column].max(width(&self.cells[start..]));
            self.cells.push('\t');
        }
        self.cells.push('\n');
    }

    /// `colour` gives the code for a cell in a column, if it has one.
    pub fn to_text(&self, colour: impl Fn(usize, &str) -> Option<u8>) -> String {
        let (mut text, spaces) = (String::new(), " ".repeat(self.widths.iter().max().unwrap_or(&0) + GAP));
        for line in self.cells.lines() {
            for (column, cell) in line.split_terminator(['\t']).enumerate() {
                match colour(column, cell) {
                    Some(code) => text += &format!("\x1b[{code}m{cell}\x1b[0m"),
                    None => text += cell,
                }
                text += &spaces[..self.widths[column] - width(cell) + GAP];
            }
            text.truncate(text.trim_end_matches(' ').len());
            text.push('\n');
        }
        text.pop();
        text
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn columns_line_up_whatever_is_in_them() {
        let mut table = super::Table::default();
        [["NAME", "B", "C"], ["日本語", "a", ""], ["x\t\n", "", "last"]].into_iter().for_each(|row| table.add_row(row));
        assert_eq!(table.to_text(|_, _| None), "NAME    B  C\n日本語  a\nx\\t\\n      last");
    }
}
