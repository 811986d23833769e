//! Writes CSV that is safe to open in a spreadsheet.

use super::formulas;

pub fn write(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> String {
    write_rows(std::iter::once(headings.iter().map(|&heading| heading.to_owned()).collect()).chain(rows))
}

/// Writes rows with no header, to follow the output of [`write()`].
pub fn write_rows(rows: impl IntoIterator<Item = Vec<String>>) -> String {
    let mut writer = csv::WriterBuilder::new().flexible(true).from_writer(Vec::new());
    for row in rows {
        writer.write_record(row.into_iter().map(formulas::escape)).expect("a write to memory cannot fail");
    }
    String::from_utf8(writer.into_inner().expect("a write to memory cannot fail")).expect("the cells are UTF-8")
}
