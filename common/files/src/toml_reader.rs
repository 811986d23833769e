//! Reads typed values from TOML and collects every problem, where serde would stop at the first.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::time::Duration;

use neap_spec::ids::check_label;
use neap_spec::problem::Problem;
use neap_spec::text::{printable, suggest};
use neap_spec::units::parse_duration;
use toml::Spanned;
use toml::de::{DeString, DeTable, DeValue};

pub struct Reader<'a> {
    text: &'a str,
    line_ends: Vec<usize>,
    problems: RefCell<Vec<Problem>>,
    /// Lines with a syntax error. The parser only guesses their values, so no further problem is reported for them.
    rejected_lines: RefCell<BTreeSet<usize>>,
}

impl<'a> Reader<'a> {
    pub fn new(text: &'a str) -> Self {
        let line_ends = text.match_indices('\n').map(|(offset, _)| offset).collect();
        Self { text, line_ends, problems: RefCell::default(), rejected_lines: RefCell::default() }
    }

    fn line(&self, offset: usize) -> usize {
        1 + self.line_ends.partition_point(|&end| end < offset)
    }

    pub fn problem(&self, offset: usize, message: String) {
        let line = self.line(offset);
        if !self.rejected_lines.borrow().contains(&line) {
            self.problems.borrow_mut().push(Problem { line, message: printable(&message) });
        }
    }

    fn syntax_error(&self, error: &toml::de::Error) {
        let offset = error.span().map_or(0, |span| span.start);
        let line = self.line(offset);
        let written = self.text.lines().nth(line - 1).unwrap_or_default();
        let remedy = if written.contains(['“', '”', '‘', '’', '\u{a0}']) {
            "; retype the line with straight quotes and plain spaces"
        } else if written.split_once('=').is_some_and(|(_, value)| value.trim_start().starts_with(char::is_alphabetic))
        {
            "; put the value in quotes"
        } else {
            ""
        };
        self.problem(offset, format!("this is not valid TOML: {}{remedy}", error.message()));
        self.rejected_lines.borrow_mut().insert(line);
    }

    pub fn read_document(&self, read: impl FnOnce(&mut Fields)) {
        let (document, errors) = DeTable::parse_recoverable(self.text);
        errors.iter().for_each(|error| self.syntax_error(error));
        self.read_table(document.get_ref(), 0, "the file".to_owned(), read);
    }

    fn read_table(&self, table: &DeTable, start: usize, title: String, read: impl FnOnce(&mut Fields)) {
        let mut fields = Fields { reader: self, table, start, title, known: Vec::new() };
        read(&mut fields);
        let known: Vec<&str> = fields.known.iter().map(String::as_str).collect();
        for key in table.keys().filter(|key| !known.contains(&key.get_ref().as_ref())) {
            let (name, title) = (key.get_ref(), &fields.title);
            self.problem(key.span().start, format!("unknown key `{name}` in {title}; {}", suggest(name, &known)));
        }
    }

    pub fn finish(self) -> Result<(), Vec<Problem>> {
        let mut problems = self.problems.into_inner();
        problems.sort_by_key(|problem| problem.line);
        if problems.is_empty() { Ok(()) } else { Err(problems) }
    }
}

/// The keys of one table. A key that is never read is reported as unknown.
pub struct Fields<'a> {
    reader: &'a Reader<'a>,
    table: &'a DeTable<'a>,
    start: usize,
    title: String,
    known: Vec<String>,
}

impl<'a> Fields<'a> {
    fn get(&mut self, key: &str) -> Option<&'a Spanned<DeValue<'a>>> {
        self.known.push(key.to_owned());
        self.table.get(key)
    }

    pub fn offset(&self, key: &str) -> usize {
        self.table.get(key).map_or(self.start, |value| value.span().start)
    }

    pub fn problem(&self, key: &str, message: String) {
        self.reader.problem(self.offset(key), message);
    }

    /// Reads a key with `convert`. If that fails, the problem says that the value must be `wanted`.
    pub fn value<T>(&mut self, key: &str, wanted: &str, convert: impl FnOnce(&DeValue) -> Option<T>) -> Option<T> {
        let value = self.get(key)?;
        let converted = convert(value.get_ref());
        if converted.is_none() {
            let written = self.reader.text.get(value.span()).and_then(|text| text.lines().next()).unwrap_or_default();
            self.problem(key, format!("`{key}` must be {wanted}, not {written}"));
        }
        converted
    }

    pub fn text(&mut self, key: &str) -> Option<String> {
        self.value(key, "text in quotes", text_or_number)
    }

    /// Reads a list of strings as `Ok`, or a single string as `Err`.
    pub fn texts(&mut self, key: &str) -> Option<Result<Vec<String>, String>> {
        self.value(key, "text in quotes, or a list of such", |value| match value.as_array() {
            Some(items) => items.iter().map(|item| text_or_number(item.get_ref())).collect::<Option<_>>().map(Ok),
            None => text_or_number(value).map(Err),
        })
    }

    /// Reads a table of strings with arbitrary keys.
    pub fn pairs(&mut self, key: &str) -> Vec<(String, String)> {
        let wanted = "a table of text, with each value in quotes";
        let pair = |(name, value): (&Spanned<DeString>, &Spanned<DeValue>)| {
            Some((name.get_ref().to_string(), text_or_number(value.get_ref())?))
        };
        self.value(key, wanted, |value| value.as_table()?.iter().map(pair).collect()).unwrap_or_default()
    }

    pub fn number(&mut self, key: &str) -> Option<u32> {
        self.value(key, &format!("a whole number from 0 to {}, without quotes", u32::MAX), whole_number)
    }

    pub fn weight(&mut self, key: &str) -> Option<f64> {
        self.value(key, "a number from 0 to 1000000, without quotes", |value| {
            let number = whole_number(value).map(f64::from).or_else(|| value.as_float()?.as_str().parse().ok());
            number.filter(|number| (0.0..=1e6).contains(number))
        })
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        self.value(key, "true or false, without quotes", |value| value.as_bool())
    }

    pub fn duration(&mut self, key: &str) -> Option<Duration> {
        self.value(key, "a duration in quotes, like \"10s\" or \"1h30m\"", |value| match whole_number(value) {
            Some(0) => Some(Duration::ZERO),
            _ => parse_duration(value.as_str()?).ok(),
        })
    }

    pub fn choice<T, const N: usize>(&mut self, key: &str, choices: [(&str, T); N]) -> Option<T> {
        self.value(key, &choices.each_ref().map(|(word, _)| format!("{word:?}")).join(" or "), |value| {
            choices.into_iter().find(|(word, _)| is_word(value, word)).map(|(_, choice)| choice)
        })
    }

    pub fn name(&mut self, key: &str) -> Option<String> {
        let name = self.value(key, "a name in quotes", |value| value.as_str().map(str::to_owned))?;
        check_label(&format!("`{key}`"), &name).map_err(|message| self.problem(key, message)).ok()?;
        Some(name)
    }

    pub fn names(&mut self, key: &str) -> Vec<String> {
        let list = |value: &DeValue| -> Option<Vec<String>> {
            value.as_array()?.iter().map(|item| item.get_ref().as_str().map(str::to_owned)).collect()
        };
        let mut names = self.value(key, "a list of names, like [\"alice\", \"bob\"]", list).unwrap_or_default();
        let what = format!("a name in `{key}`");
        names.retain(|name| check_label(&what, name).map_err(|message| self.problem(key, message)).is_ok());
        names
    }

    pub fn required_name(&mut self, key: &str) -> Option<String> {
        if !self.table.contains_key(key) {
            self.problem(key, format!("this {} needs `{key}`", self.title));
        }
        self.name(key)
    }

    pub fn table(&mut self, key: &str, read: impl FnOnce(&mut Fields)) {
        let Some(value) = self.get(key) else { return };
        match value.get_ref().as_table() {
            Some(table) => self.reader.read_table(table, value.span().start, format!("[{key}]"), read),
            None => self.problem(key, format!("`{key}` must be one table; head it [{key}]")),
        }
    }

    pub fn tables(&mut self, key: &str, mut read: impl FnMut(&mut Fields)) {
        let Some(value) = self.get(key) else { return };
        let items = value.get_ref().as_array().filter(|items| items.iter().all(|item| item.get_ref().is_table()));
        let Some(items) = items else {
            return self.problem(key, format!("`{key}` must be a list of tables; head each one [[{key}]]"));
        };
        for item in items.iter() {
            if let Some(table) = item.get_ref().as_table() {
                self.reader.read_table(table, item.span().start, format!("[[{key}]]"), &mut read);
            }
        }
    }
}

/// A string, or the text of a decimal number or a boolean.
fn text_or_number(value: &DeValue) -> Option<String> {
    let integer = value.as_integer().filter(|integer| integer.radix() == 10).map(|integer| integer.as_str());
    let boolean = value.as_bool().map(|is_true| if is_true { "true" } else { "false" });
    value.as_str().or(boolean).or(integer).or(value.as_float().map(|float| float.as_str())).map(str::to_owned)
}

pub fn is_word(value: &DeValue, word: &str) -> bool {
    value.as_str().is_some_and(|text| text.trim().eq_ignore_ascii_case(word))
}

pub fn whole_number(value: &DeValue) -> Option<u32> {
    let integer = value.as_integer()?;
    u32::from_str_radix(integer.as_str(), integer.radix()).ok()
}
