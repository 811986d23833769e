//! Writing to the terminal: data on standard output, and everything else on standard error.

use std::fmt::Display;
use std::io::{self, IsTerminal, Write};
use std::os::fd::AsFd;
use std::path::Path;
use std::time::Duration;

use anyhow::Result;
use neap_spec::text::{counted, printable, printable_json};
use neap_spec::units::format_duration;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use serde::Serialize;

use crate::table::{self, Row};

const MAX_PROBLEMS: usize = 50;

/// The reader of the output, such as `head`, has closed the pipe.
#[derive(Debug, thiserror::Error)]
#[error("the output was closed")]
pub struct ClosedPipe;

pub fn is_closed_pipe(error: &anyhow::Error) -> bool {
    error.is::<ClosedPipe>()
}

/// Returns once standard output is a pipe whose reader has closed it, even if nothing is being written.
pub async fn reader_gone() {
    let (gone, told) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || {
        // With no events requested, `poll` returns only on an error or a hang-up.
        while poll(&mut [PollFd::new(io::stdout().as_fd(), PollFlags::empty())], PollTimeout::NONE).is_err() {}
        gone.send(())
    });
    let _ = told.await;
}

pub fn bytes_to(mut stream: impl Write, bytes: &[u8]) -> Result<()> {
    stream.write_all(bytes).and_then(|()| stream.flush()).map_err(cannot_write)
}

fn cannot_write(error: io::Error) -> anyhow::Error {
    match error.kind() {
        io::ErrorKind::BrokenPipe => ClosedPipe.into(),
        _ => anyhow::Error::new(error).context("cannot write the output"),
    }
}

/// Prints a line. The caller must have escaped any control characters.
pub fn line(text: impl Display) -> Result<()> {
    bytes_to(io::stdout(), format!("{text}\n").as_bytes())
}

pub fn json(value: &impl Serialize) -> Result<()> {
    line(to_json(value)?)
}

fn to_json(value: &impl Serialize) -> Result<String> {
    let write = if io::stdout().is_terminal() { serde_json::to_string_pretty } else { serde_json::to_string };
    Ok(printable_json(&write(value)?))
}

/// Prints what [`json`] would print for an array, whose items come in batches.
#[derive(Default)]
pub struct JsonArray {
    has_items: bool,
}

impl JsonArray {
    pub fn extend(&mut self, items: &[impl Serialize]) -> Result<()> {
        if items.is_empty() {
            return Ok(());
        }
        let array = to_json(&items)?;
        let before = if std::mem::replace(&mut self.has_items, true) { "," } else { "[" };
        bytes_to(io::stdout(), [before, array[1..array.len() - 1].trim_end()].concat().as_bytes())
    }

    pub fn finish(self) -> Result<()> {
        line(match (self.has_items, io::stdout().is_terminal()) {
            (false, _) => "[]",
            (true, true) => "\n]",
            (true, false) => "]",
        })
    }
}

/// Prints a table. With no headings, only the rows are printed.
pub fn table(headings: &[&str], rows: impl IntoIterator<Item = Vec<String>>) -> Result<()> {
    table_to(io::stdout(), headings, rows.into_iter().map(Row::of))
}

/// Prints a table after an empty line, unless it has no rows.
pub fn section(headings: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    let rows: Vec<_> = rows.collect();
    if rows.is_empty() { Ok(()) } else { line("").and_then(|()| table(headings, rows)) }
}

pub fn table_to<'a>(out: impl Write, headings: &[&str], rows: impl Iterator<Item = Row<'a>>) -> Result<()> {
    Table::new(headings).write(out, rows)
}

/// A table whose rows come in batches. A column widens when a later batch needs it.
pub struct Table {
    unwritten_headings: Option<Row<'static>>,
    coloured: Option<usize>,
    widths: Vec<usize>,
}

impl Table {
    pub fn new(headings: &[&str]) -> Self {
        let coloured = headings.iter().position(|&heading| heading == "STATE").filter(|_| uses_colour(io::stdout()));
        Self { unwritten_headings: (!headings.is_empty()).then(|| Row::of(headings)), coloured, widths: Vec::new() }
    }

    pub fn write<'a>(&mut self, mut out: impl Write, rows: impl Iterator<Item = Row<'a>>) -> Result<()> {
        let rows: Vec<Row> = self.unwritten_headings.take().into_iter().chain(rows).collect();
        let coloured = self.coloured;
        let colour =
            |column, cell: &[u8]| (Some(column) == coloured).then(|| colour_of(&String::from_utf8_lossy(cell)));
        table::write(&mut out, &rows, &mut self.widths, colour).map_err(cannot_write)
    }
}

fn uses_colour(stream: impl IsTerminal) -> bool {
    supports_escape_codes(stream) && std::env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
}

/// Whether the stream is a terminal that supports escape codes.
pub fn supports_escape_codes(stream: impl IsTerminal) -> bool {
    stream.is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb")
}

fn colour_of(state: &str) -> u8 {
    match state {
        "running" | "ready" | "succeeded" | "busy" => 32,
        "held" | "paused" | "stopping" | "drained" | "draining" | "unready" | "foreign" | "idle" => 33,
        "queued" | "starting" | "planned" | "loading" => 36,
        "failed" | "silent" | "unfit" | "lost" | "stuck" | "faulty" | "dirty" => 31,
        _ => 39,
    }
}

/// Formats a cell, with a dash for an empty one so that columns can still be split at spaces.
pub fn or_dash(value: Option<impl ToString>) -> String {
    value.map(|value| value.to_string()).filter(|text| !text.is_empty()).unwrap_or_else(|| "-".to_owned())
}

pub fn joined(items: impl IntoIterator<Item = impl ToString>, separator: &str) -> String {
    items.into_iter().map(|item| item.to_string()).collect::<Vec<_>>().join(separator)
}

/// Seconds in the two largest units, as `2d5h` or `4m10s`.
pub fn roughly(seconds: u64) -> String {
    let step = [(86_400, 3600), (3600, 60)].into_iter().find(|&(from, _)| seconds >= from).map_or(1, |each| each.1);
    format_duration(Duration::from_secs(seconds / step * step))
}

/// Formats the number of problems, and then each on its own line.
pub fn problems<T: Display>(problems: &[T], consequence: &str) -> String {
    let lines = joined(problems.iter().take(MAX_PROBLEMS), "\n  ");
    let more = if problems.len() > MAX_PROBLEMS { "\n  and more" } else { "" };
    format!("{}, so {consequence}:\n  {lines}{more}", counted(problems.len() as u64, "problem"))
}

pub fn refusal<T: Display>(file: &Path, found: &[T], consequence: &str) -> anyhow::Error {
    anyhow::anyhow!("{} has {}", file.display(), problems(found, consequence))
}

/// Quotes a word as a shell needs it, so that what is shown can be pasted.
pub fn shell_word(word: &str) -> String {
    let is_plain = !word.is_empty() && word.chars().all(|each| each.is_alphanumeric() || "-_./=:,+@%".contains(each));
    if is_plain { word.to_owned() } else { format!("'{}'", word.replace('\'', r"'\''")) }
}

/// Prints progress or advice on standard error.
pub fn note(text: impl Display) {
    let text = joined(text.to_string().lines().map(printable), "\n");
    // A failure to write to standard error cannot be reported anywhere.
    let _ = io::stderr().write_all(format!("neap: {text}\n").as_bytes());
}

pub fn error(error: &anyhow::Error) {
    note(format_args!("{error:#}"));
}
