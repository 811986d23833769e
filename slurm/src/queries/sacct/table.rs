//! `sacct`'s columns: reading `--format`, and writing aligned or parsable lines.

use anyhow::{Context, Result, ensure};

use super::fields::{FIELDS, Field, Record};
use crate::queries::columns::{MAX_WIDTH, cut, pad};

pub enum Style {
    Aligned,
    Parsable { delimiter: String, ends_with_delimiter: bool },
}

pub struct Table {
    columns: Vec<(&'static Field, i32)>,
    style: Style,
}

impl Table {
    /// Reads names like `jobid`, `JobName%30` or `state%-12`, separated by commas.
    pub fn new(format: &str, style: Style) -> Result<Self> {
        let mut columns = Vec::new();
        for item in format.split([',', ' ']).filter(|item| !item.is_empty()) {
            let (name, width) = item.split_once('%').map_or((item, None), |(name, width)| (name, Some(width)));
            let invalid = || format!("Invalid field requested: \"{item:.40}\"; `sacct --helpformat` lists the fields");
            let width: Option<i32> = width.map(str::parse).transpose().ok().with_context(invalid)?;
            ensure!(
                width.is_none_or(|width| width.unsigned_abs() as usize <= MAX_WIDTH),
                "a column may be {MAX_WIDTH} characters wide at most"
            );
            let fields = match name.eq_ignore_ascii_case("all") {
                true => FIELDS,
                false => std::slice::from_ref(find(name).with_context(invalid)?),
            };
            columns.extend(fields.iter().map(|field| (field, width.unwrap_or(field.width))));
        }
        ensure!(!columns.is_empty(), "the format is empty; write it like JobID,State");
        Ok(Self { columns, style })
    }

    pub fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|(field, _)| field.name == name)
    }

    pub fn heading(&self) -> String {
        let mut lines = String::new();
        self.write(&mut lines, |field, width| self.fit(field.name, width, ""));
        if matches!(self.style, Style::Aligned) {
            self.write(&mut lines, |_, width| "-".repeat(width));
        }
        lines
    }

    pub fn add(&self, lines: &mut String, record: &Record) {
        self.write(lines, |field, width| self.fit(&(field.get)(record), width, "+"));
    }

    /// Cuts text that is too long for an aligned column, and ends it with `mark`.
    fn fit(&self, text: &str, width: usize, mark: &str) -> String {
        match self.style {
            Style::Aligned if width > 0 && cut(text, width) != text => [cut(text, width - mark.len()), mark].concat(),
            _ => text.to_owned(),
        }
    }

    fn write(&self, lines: &mut String, cell: impl Fn(&Field, usize) -> String) {
        for (at, &(field, signed_width)) in self.columns.iter().enumerate() {
            let width = signed_width.unsigned_abs() as usize;
            let text = cell(field, width);
            match &self.style {
                Style::Aligned => {
                    pad(lines, &text, width, signed_width > 0);
                    lines.push(' ');
                }
                Style::Parsable { delimiter, ends_with_delimiter } => {
                    lines.push_str(&text);
                    lines.push_str(if *ends_with_delimiter || at + 1 < self.columns.len() { delimiter } else { "" });
                }
            }
        }
        lines.push('\n');
    }
}

fn find(name: &str) -> Option<&'static Field> {
    let starts = |field: &&Field| field.name.get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    FIELDS.iter().find(starts).filter(|_| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_may_be_abbreviated_and_given_a_width() {
        let table = Table::new("jobid,JOBN%4, stat%-6", Style::Aligned).unwrap();
        assert_eq!(table.heading(), "JobID        JobN State  \n------------ ---- ------ \n");
        assert_eq!(table.fit("CANCELLED by 0", 10, "+"), "CANCELLED+");
        for format in ["bogus", "%5", "state%x", "state%-2147483648", ""] {
            assert!(Table::new(format, Style::Aligned).is_err(), "{format}");
        }
    }

    #[test]
    fn every_field_is_found_by_its_whole_name() {
        assert!(FIELDS.iter().all(|field| find(field.name).unwrap().name == field.name));
    }
}
