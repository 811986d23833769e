//! Builds error messages that are short and safe to print.

use neap_spec::problem::Problem;
use neap_spec::text::printable;

const MAX_EXCERPT_CHARS: usize = 60;

pub fn problem(line: usize, message: impl AsRef<str>) -> Problem {
    Problem { line, message: printable(message.as_ref()) }
}

/// A value in quotes, cut short if it is long.
pub fn excerpt(value: &str) -> String {
    match value.char_indices().nth(MAX_EXCERPT_CHARS) {
        Some((end, _)) => format!("\"{}...\"", &value[..end]),
        None => format!("\"{value}\""),
    }
}

/// Collects all the values, or all the errors if there is any.
pub fn all_or_problems<T, E>(results: impl IntoIterator<Item = Result<T, E>>) -> Result<Vec<T>, Vec<E>> {
    let mut values = Vec::new();
    let failures = results.into_iter().filter_map(|result| result.map(|value| values.push(value)).err());
    let problems: Vec<E> = failures.collect();
    if problems.is_empty() { Ok(values) } else { Err(problems) }
}
