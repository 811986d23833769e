//! Checks that the manual stays true: its commands work, its links resolve, and its samples are complete.

mod commands;
mod links;
mod samples;

use std::fs;
use std::path::Path;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// Reads a file of the repository.
fn read(path: impl AsRef<Path>) -> String {
    let path = Path::new(SOURCE).join(path);
    fs::read_to_string(&path).unwrap_or_else(|error| panic!("{}: {error}", path.display()))
}

/// The contents of a page's fenced code blocks in one language.
fn code_blocks(page: &str, language: &str) -> Vec<String> {
    let (text, fence) = (read(page), format!("```{language}\n"));
    text.split(&fence).skip(1).map(|rest| rest.split_once("```").unwrap().0.to_owned()).collect()
}
