//! The columns of `sacct` and `sacctmgr`: reading `--format`, and writing aligned or parsable lines.

use anyhow::{Context, Result, ensure};

use super::fields::{FIELDS, Field, Record};
use crate::getopt::Parsed;
use crate::queries::columns::{MAX_WIDTH, cut, pad, widen};

pub enum Style {
    Aligned,
    Parsable { delimiter: String, ends_with_delimiter: bool },
}

impl Style {
    pub fn of(parsed: &Parsed) -> Self {
        let delimiter = parsed.text("delimiter").unwrap_or_else(|| "|".to_owned());
        match parsed.options.iter().rfind(|given| given.name.starts_with("parsable")) {
            Some(given) => Self::Parsable { delimiter, ends_with_delimiter: given.name == "parsable" },
            None => Self::Aligned,
        }
    }
}

pub trait Column: Sized + 'static {
    /// An abbreviation means the first of these that it starts.
    const ALL: &'static [Self];
    /// What to do about a name that is none of them.
    const REMEDY: &'static str;
    fn name(&self) -> &'static str;
    fn width(&self) -> i32;
}

impl Column for Field {
    const ALL: &'static [Self] = FIELDS;
    const REMEDY: &'static str = "`sacct --helpformat` lists the fields";

    fn name(&self) -> &'static str {
        self.name
    }

    fn width(&self) -> i32 {
        self.width
    }
}

pub struct Table<C: Column> {
    columns: Vec<(&'static C, i32)>,
    style: Style,
}

impl Table<Field> {
    pub fn add(&self, lines: &mut String, record: &Record) {
        self.add_line(lines, |field| (field.get)(record));
    }
}

impl<C: Column> Table<C> {
    /// Reads names like `jobid`, `JobName%30` or `state%-12`, separated by commas.
    pub fn new(format: &str, style: Style) -> Result<Self> {
        let (mut columns, mut line) = (Vec::new(), 0);
        for item in format.split([',', ' ']).filter(|item| !item.is_empty()) {
            let (name, width) = item.split_once('%').map_or((item, None), |(name, width)| (name, Some(width)));
            let invalid = || format!("Invalid field requested: \"{item:.40}\"; {}", C::REMEDY);
            let width: Option<i32> = width.map(str::parse).transpose().ok().with_context(invalid)?;
            ensure!(
                width.is_none_or(|width| width.unsigned_abs() as usize <= MAX_WIDTH),
                "a column may be {MAX_WIDTH} characters wide at most"
            );
            let fields = match name.eq_ignore_ascii_case("all") {
                true => C::ALL,
                false => std::slice::from_ref(find(name).with_context(invalid)?),
            };
            for field in fields {
                let width = width.unwrap_or(field.width());
                line = widen(line, width.unsigned_abs() as usize)?;
                columns.push((field, width));
            }
        }
        ensure!(!columns.is_empty(), "the format is empty; write it like JobID,State");
        Ok(Self { columns, style })
    }

    pub fn has(&self, name: &str) -> bool {
        self.columns.iter().any(|(field, _)| field.name() == name)
    }

    pub fn heading(&self) -> String {
        let mut lines = String::new();
        self.write(&mut lines, |field, width| self.fit(field.name(), width, ""));
        if matches!(self.style, Style::Aligned) {
            self.write(&mut lines, |_, width| "-".repeat(width));
        }
        lines
    }

    pub fn add_line(&self, lines: &mut String, text: impl Fn(&C) -> String) {
        self.write(lines, |field, width| self.fit(&text(field), width, "+"));
    }

    /// Cuts text that is too long for an aligned column, and ends it with `mark`.
    fn fit(&self, text: &str, width: usize, mark: &str) -> String {
        match self.style {
            Style::Aligned if width > 0 && cut(text, width) != text => [cut(text, width - mark.len()), mark].concat(),
            _ => text.to_owned(),
        }
    }

    fn write(&self, lines: &mut String, cell: impl Fn(&C, usize) -> String) {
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

fn find<C: Column>(name: &str) -> Option<&'static C> {
    let starts = |field: &&C| field.name().get(..name.len()).is_some_and(|start| start.eq_ignore_ascii_case(name));
    C::ALL.iter().find(starts).filter(|_| !name.is_empty())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_field_may_be_abbreviated_and_given_a_width() {
        let table = Table::<Field>::new("jobid,JOBN%4, stat%-6", Style::Aligned).unwrap();
        assert_eq!(table.heading(), "JobID        JobN State  \n------------ ---- ------ \n");
        assert_eq!(table.fit("CANCELLED by 0", 10, "+"), "CANCELLED+");
        for format in ["bogus", "%5", "state%x", "state%-2147483648", ""] {
            assert!(Table::<Field>::new(format, Style::Aligned).is_err(), "{format}");
        }
    }

    #[test]
    fn every_field_is_found_by_its_whole_name() {
        assert!(FIELDS.iter().all(|field| find::<Field>(field.name).unwrap().name == field.name));
    }

    #[test]
    fn the_columns_together_have_a_greatest_width() {
        assert_eq!(Table::<Field>::new("all%1000", Style::Aligned).unwrap().columns.len(), FIELDS.len());
        for item in ["all%-9999,", "all%0,"] {
            let error = Table::<Field>::new(&item.repeat(2000), Style::Aligned).err().unwrap();
            assert!(error.to_string().ends_with("use fewer or narrower columns"), "{item}");
        }
    }
}
