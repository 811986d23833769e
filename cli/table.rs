//! Aligns cells in columns. A table may have a million rows, so each row is kept as one tab-separated string.

use std::borrow::Cow;
use std::io::{self, Write};

use neap_spec::text::printable;
use unicode_width::UnicodeWidthStr;

const GAP: usize = 2;
const BUFFER_BYTES: usize = 32 << 10;

/// A row of cells separated by tabs. It has no other control characters.
pub struct Row<'a>(Cow<'a, str>);

impl<'a> Row<'a> {
    pub fn of(cells: impl IntoIterator<Item: AsRef<str>>) -> Self {
        Self(cells.into_iter().map(|cell| printable(cell.as_ref())).collect::<Vec<_>>().join("\t").into())
    }

    pub fn from_line(line: &'a str) -> Self {
        let is_plain = line.bytes().all(|byte| matches!(byte, b' '..=b'~' | b'\t'));
        if is_plain { Self(line.into()) } else { Self::of(line.split('\t')) }
    }

    /// Yields each cell with its display width.
    fn cells(&self) -> impl Iterator<Item = (&[u8], usize)> {
        let is_ascii = self.0.is_ascii();
        let width = move |cell: &[u8]| if is_ascii { cell.len() } else { String::from_utf8_lossy(cell).width() };
        self.0.as_bytes().split(|&byte| byte == b'\t').map(move |cell| (cell, width(cell)))
    }
}

/// Writes the rows. `colour` returns a cell's colour code, if any. `widths` carries the column widths between batches.
pub fn write(
    out: &mut impl Write,
    rows: &[Row],
    widths: &mut Vec<usize>,
    colour: impl Fn(usize, &[u8]) -> Option<u8>,
) -> io::Result<()> {
    for row in rows {
        for (column, (_, width)) in row.cells().enumerate() {
            match widths.get_mut(column) {
                Some(widest) => *widest = width.max(*widest),
                None => widths.push(width),
            }
        }
    }
    let (mut text, spaces) = (Vec::new(), vec![b' '; widths.iter().max().unwrap_or(&0) + GAP]);
    for row in rows {
        for (column, (cell, width)) in row.cells().enumerate() {
            match colour(column, cell) {
                Some(code) => text.extend([format!("\x1b[{code}m").as_bytes(), cell, b"\x1b[0m"].concat()),
                None => text.extend_from_slice(cell),
            }
            text.extend_from_slice(&spaces[..widths[column] - width + GAP]);
        }
        while text.pop_if(|byte| *byte == b' ').is_some() {}
        text.push(b'\n');
        if text.len() >= BUFFER_BYTES {
            out.write_all(&text)?;
            text.clear();
        }
    }
    out.write_all(&text).and_then(|()| out.flush())
}

#[cfg(test)]
mod tests {
    use super::Row;

    #[test]
    fn columns_line_up_whatever_is_in_them() {
        let mut rows = Vec::from([["NAME", "B", "C"], ["日本語", "a", ""], ["x\t\n", "", "last"]].map(Row::of));
        rows.extend(["plain\tb", "\x07\tb"].map(Row::from_line));
        let mut text = Vec::new();
        super::write(&mut text, &rows, &mut Vec::new(), |_, _| None).unwrap();
        assert_eq!(
            String::from_utf8(text).unwrap(),
            "NAME    B  C\n日本語  a\nx\\t\\n      last\nplain   b\n\\u{7}   b\n"
        );
    }
}
