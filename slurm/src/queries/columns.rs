//! The format strings of `squeue` and `sinfo`: `-o '%.10i %j'` and `-O jobid:10,name`.

use std::borrow::Cow;
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use neap_spec::units::Time;

use super::dates;
use crate::getopt::Parsed;
use crate::units::format_short_duration;

const LONG_FORMAT_WIDTH: usize = 20;
pub const MAX_WIDTH: usize = 10_000;
const MAX_LINE_WIDTH: usize = 1_000_000;

/// One value. Cells sort by their number, and then by their text.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub struct Cell<'a> {
    number: u64,
    pub text: Cow<'a, str>,
    /// It is printed whole in a right-aligned column that is too narrow.
    overflows: bool,
}

pub fn text<'a>(text: impl Into<Cow<'a, str>>) -> Cell<'a> {
    ranked(0, text)
}

pub fn ranked<'a>(number: u64, text: impl Into<Cow<'a, str>>) -> Cell<'a> {
    Cell { number, text: text.into(), overflows: false }
}

pub fn number(number: impl Into<u64>) -> Cell<'static> {
    let number = number.into();
    // Most cells of a long queue are a digit or no time, and these need no memory of their own.
    match usize::try_from(number).ok().filter(|&digit| digit < 10) {
        Some(digit) => ranked(number, &"0123456789"[digit..=digit]),
        None => ranked(number, number.to_string()),
    }
}

/// Slurm prints `(null)` for text that is not set.
pub fn or_null(value: Option<String>) -> Cell<'static> {
    value.filter(|value| !value.is_empty()).map_or(text("(null)"), text)
}

pub fn duration(duration: Option<Duration>, otherwise: &'static str) -> Cell<'static> {
    let cell = match duration {
        None => ranked(u64::MAX, otherwise),
        Some(Duration::ZERO) => text("0:00"),
        Some(time) => ranked(time.as_secs(), format_short_duration(time)),
    };
    Cell { overflows: true, ..cell }
}

pub fn date(time: Option<Time>) -> Cell<'static> {
    time.map_or(ranked(u64::MAX, "N/A"), |time| ranked(time.0 / 1000, dates::format(time)))
}

/// Something that can be printed about a `T`.
pub struct Field<T> {
    /// Its letter in `--format`, or a space if it has none.
    pub letter: char,
    /// Its names in `--Format`, in lower case, separated by spaces.
    names: &'static str,
    heading: &'static str,
    pub get: fn(&T) -> Cell<'_>,
}

pub const fn field<T>(letter: char, names: &'static str, heading: &'static str, get: fn(&T) -> Cell<'_>) -> Field<T> {
    Field { letter, names, heading, get }
}

impl<T> Field<T> {
    pub fn has_name(&self, name: &str) -> bool {
        self.names.split_whitespace().any(|each| each.eq_ignore_ascii_case(name))
    }
}

/// All the fields of one kind of thing.
pub struct Fields<T: 'static> {
    /// What the errors call a `T`.
    pub noun: &'static str,
    pub all: &'static [Field<T>],
    /// The letters that `%all` stands for.
    pub letters_of_all: &'static str,
}

impl<T> Fields<T> {
    fn by_letter(&self, letter: char) -> Option<&'static Field<T>> {
        self.all.iter().find(|field| field.letter == letter && letter != ' ')
    }

    fn by_name(&self, name: &str) -> Option<&'static Field<T>> {
        self.all.iter().find(|field| field.has_name(name))
    }

    /// Reads `--sort`: letters, each perhaps after a sign. Returns each field, and whether it sorts downwards.
    pub fn sort_keys(&self, text: &str) -> Result<Vec<(&'static Field<T>, bool)>> {
        let (mut keys, mut is_descending) = (Vec::new(), false);
        for letter in text.chars().filter(|letter| !matches!(letter, ',' | '+' | ' ')) {
            if letter != '-' {
                let field = self.by_letter(letter).with_context(|| format!("Invalid sort specification: {letter}"))?;
                keys.push((field, is_descending));
            }
            is_descending = letter == '-';
        }
        Ok(keys)
    }
}

/// Sorts by the keys, and keeps the present order among equals.
pub fn sort<T>(items: &mut [&T], keys: &[(&Field<T>, bool)]) {
    for &(field, is_descending) in keys.iter().rev() {
        match is_descending {
            true => items.sort_by_cached_key(|&item| std::cmp::Reverse((field.get)(item))),
            false => items.sort_by_cached_key(|&item| (field.get)(item)),
        }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Width {
    /// 0 is as wide as each value.
    Fixed(usize),
    /// As wide as the longest value, and no narrower than `PARTITION`.
    Fitted,
}

struct Column<T: 'static> {
    field: &'static Field<T>,
    width: Width,
    is_right_aligned: bool,
    suffix: String,
}

pub struct Format<T: 'static> {
    prefix: String,
    columns: Vec<Column<T>>,
}

impl<T> Format<T> {
    /// Takes the first that is given of: `-o` or `-O`, a format that another option chose, their two input variables,
    /// and the default.
    pub fn chosen(
        parsed: &Parsed,
        fields: &Fields<T>,
        preset: Option<&str>,
        variables: [&str; 2],
        default: &str,
    ) -> Result<Self> {
        let [short, long] = variables.map(|name| std::env::var(name).ok().filter(|value| !value.is_empty()));
        match (parsed.text("format"), parsed.text("Format"), preset.or(short.as_deref()), long) {
            (Some(_), Some(_), ..) => bail!("--format and --Format cannot be used together; give one"),
            (Some(text), ..) => Self::short(&text, fields),
            (_, Some(text), ..) | (.., None, Some(text)) => Self::long(&text, fields),
            (.., text, _) => Self::short(text.unwrap_or(default), fields),
        }
    }

    /// Reads `%[.][WIDTH]LETTER[SUFFIX]...`.
    pub fn short(text: &str, fields: &Fields<T>) -> Result<Self> {
        ensure!(!text.is_empty(), "the format is empty; write it like '%i %j'");
        if text.eq_ignore_ascii_case("%all") {
            let all: Vec<String> = fields.letters_of_all.chars().map(|letter| format!("%{letter}")).collect();
            return Self::short(&all.join("|"), fields);
        }
        let mut parts = text.split('%');
        let prefix = parts.next().unwrap_or_default().to_owned();
        let column = |part: &str| {
            let (is_right_aligned, width, rest) = split_width(part)?;
            let mut rest = rest.chars();
            let field = rest.next().and_then(|letter| fields.by_letter(letter));
            let field = field.with_context(|| format!("Invalid {} format specification: %{part:.20}", fields.noun))?;
            Ok(Column { field, width, is_right_aligned, suffix: rest.collect() })
        };
        Self::new(prefix, parts.filter(|part| !part.is_empty()).map(column).collect::<Result<_>>()?)
    }

    /// Reads `NAME[:[.][WIDTH][SUFFIX]],...`.
    pub fn long(text: &str, fields: &Fields<T>) -> Result<Self> {
        if text.eq_ignore_ascii_case("all") {
            return Self::short("%all", fields);
        }
        let column = |part: &str| {
            let (name, (is_right_aligned, width, suffix)) = match part.split_once(':') {
                Some((name, rest)) => (name, split_width(rest)?),
                None => (part, (false, Width::Fixed(LONG_FORMAT_WIDTH), "")),
            };
            let field = fields.by_name(name.trim());
            let field = field.with_context(|| format!("Invalid {} format specification: {name:.40}", fields.noun))?;
            Ok(Column { field, width, is_right_aligned, suffix: suffix.to_owned() })
        };
        let columns: Vec<_> = text.split(',').filter(|part| !part.is_empty()).map(column).collect::<Result<_>>()?;
        ensure!(!columns.is_empty(), "the format is empty; write it like jobid,name");
        Self::new(String::new(), columns)
    }

    fn new(prefix: String, columns: Vec<Column<T>>) -> Result<Self> {
        let width = |column: &Column<T>| if let Width::Fixed(width) = column.width { width } else { 0 };
        columns.iter().map(width).try_fold(0, widen)?;
        Ok(Self { prefix, columns })
    }

    pub fn fields(&self) -> impl Iterator<Item = &'static Field<T>> {
        self.columns.iter().map(|column| column.field)
    }

    pub fn render(&self, items: &[&T], has_heading: bool) -> String {
        let width = |column: &Column<T>| match column.width {
            Width::Fixed(width) => width,
            Width::Fitted => items.iter().map(|item| (column.field.get)(item).text.len()).fold(9, usize::max),
        };
        let widths: Vec<usize> = self.columns.iter().map(width).collect();
        let mut lines = String::with_capacity(128 * items.len());
        for item in has_heading.then_some(None).into_iter().chain(items.iter().map(Some)) {
            lines.push_str(&self.prefix);
            for (column, &width) in self.columns.iter().zip(&widths) {
                let cell = item.map_or(text(column.field.heading), |item| (column.field.get)(item));
                let is_whole = width == 0 || cell.overflows && column.is_right_aligned;
                pad(
                    &mut lines,
                    if is_whole { &cell.text } else { cut(&cell.text, width) },
                    width,
                    column.is_right_aligned,
                );
                lines.push_str(&column.suffix);
            }
            lines.push('\n');
        }
        lines
    }
}

/// Adds a column's width to its line's, which every job repeats. Even a column with no width takes room.
pub fn widen(line: usize, column: usize) -> Result<usize> {
    let line = line + column.max(LONG_FORMAT_WIDTH);
    ensure!(
        line <= MAX_LINE_WIDTH,
        "a line may be {MAX_LINE_WIDTH} characters wide at most; use fewer or narrower columns"
    );
    Ok(line)
}

/// Splits `.10rest` into whether it is right-aligned, its width, and the rest.
fn split_width(text: &str) -> Result<(bool, Width, &str)> {
    let (is_right_aligned, text) = text.strip_prefix('.').map_or((false, text), |rest| (true, rest));
    if let Some(rest) = text.strip_prefix('#') {
        return Ok((is_right_aligned, Width::Fitted, rest));
    }
    let (digits, rest) = text.split_at(text.find(|each: char| !each.is_ascii_digit()).unwrap_or(text.len()));
    let width = if digits.is_empty() { 0 } else { digits.parse().unwrap_or(usize::MAX) };
    ensure!(width <= MAX_WIDTH, "a column may be {MAX_WIDTH} characters wide at most");
    Ok((is_right_aligned, Width::Fixed(width), rest))
}

/// The first `width` characters.
pub fn cut(text: &str, width: usize) -> &str {
    if text.len() <= width { text } else { text.char_indices().nth(width).map_or(text, |(end, _)| &text[..end]) }
}

pub fn pad(line: &mut String, text: &str, width: usize, is_right_aligned: bool) {
    const SPACES: &str = "                                ";
    let mut missing = width.saturating_sub(if text.is_ascii() { text.len() } else { text.chars().count() });
    if !is_right_aligned {
        line.push_str(text);
    }
    while missing > 0 {
        line.push_str(&SPACES[..missing.min(SPACES.len())]);
        missing = missing.saturating_sub(SPACES.len());
    }
    if is_right_aligned {
        line.push_str(text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    type Pair = (&'static str, u64);

    const FIELDS: Fields<Pair> = Fields {
        noun: "pair",
        all: &[
            field('j', "name", "NAME", |pair| text(pair.0)),
            field('M', "time used", "TIME", |pair| duration(Some(Duration::from_secs(pair.1)), "")),
        ],
        letters_of_all: "Mj",
    };
    const PAIRS: [&Pair; 2] = [&("été-long", 36_000), &("b", 120)];

    #[test]
    fn text_is_cut_to_its_column_and_a_duration_is_not() {
        let short = |format| Format::short(format, &FIELDS).unwrap().render(&PAIRS, true);
        assert_eq!(short("<%3j|%.5M>"), "<NAM| TIME>\n<été|10:00:00>\n<b  | 2:00>\n");
        assert_eq!(short("%all"), "TIME|NAME\n10:00:00|été-long\n2:00|b\n");
        let long = Format::long("NAME:.2|,used:,name", &FIELDS).unwrap().render(&PAIRS[1..], false);
        assert_eq!(long, format!(" b|2:00{:20}\n", "b"));
    }

    #[test]
    fn a_bad_format_is_refused_by_name() {
        for (format, complaint) in [("%q", "specification: %q"), ("%5", "%5"), ("%99999999999999999999j", "at most")] {
            assert!(Format::short(format, &FIELDS).err().unwrap().to_string().contains(complaint), "{format}");
        }
        assert!(Format::long("name,size", &FIELDS).err().unwrap().to_string().ends_with("specification: size"));
    }

    #[test]
    fn numbers_sort_as_numbers() {
        let sorted = |keys| {
            let mut pairs = PAIRS;
            sort(&mut pairs, &FIELDS.sort_keys(keys).unwrap());
            pairs.map(|pair| pair.1)
        };
        assert_eq!(["M", "-M,j", "-j"].map(sorted), [[120, 36_000], [36_000, 120], [36_000, 120]]);
    }

    #[test]
    fn the_columns_together_have_a_greatest_width() {
        assert_eq!(Format::short(&"%10000j".repeat(100), &FIELDS).unwrap().render(&[], true).len(), 1_000_001);
        for format in
            [Format::short(&"%10000j".repeat(101), &FIELDS), Format::long(&"name:10000,".repeat(101), &FIELDS)]
        {
            assert!(format.err().unwrap().to_string().ends_with("use fewer or narrower columns"));
        }
    }
}
