//! The values of `#SBATCH` options, which differ from neap's own: a bare time is minutes, and a bare size megabytes.

use std::time::Duration;

use neap_spec::units::{format_duration, parse_duration, parse_size};
use neap_spec::warning::Warning;

use crate::problems::excerpt;

pub fn number(text: &str) -> Result<u32, String> {
    text.parse().map_err(|_| format!("{} is not a whole number", excerpt(text)))
}

/// Reads a time limit. `None` is no limit.
pub fn time(text: &str) -> Result<Option<String>, String> {
    if ["unlimited", "infinite", "-1"].contains(&&*text.to_lowercase()) {
        return Ok(None);
    }
    let (days, clock) = text.split_once('-').map_or((None, text), |(days, clock)| (Some(days), clock));
    let numbers: Option<Vec<u32>> = days.into_iter().chain(clock.split(':')).map(|part| part.parse().ok()).collect();
    let units: &[u64] = match (days, numbers.as_ref().map(Vec::len)) {
        (Some(_), Some(2..=4)) => &[86_400, 3600, 60, 1],
        (None, Some(1 | 2)) => &[60, 1],
        (None, Some(3)) => &[3600, 60, 1],
        _ => return parse_duration(text).map(|_| Some(text.to_owned())),
    };
    let seconds: u64 = numbers.into_iter().flatten().zip(units).map(|(count, unit)| u64::from(count) * unit).sum();
    Ok((seconds > 0).then(|| format_duration(Duration::from_secs(seconds))))
}

pub fn size(text: &str) -> Result<u64, String> {
    if text.ends_with(|last: char| last.is_ascii_digit()) { parse_size(&format!("{text}M")) } else { parse_size(text) }
}

/// `2`, `a100:2`, or a model alone for one.
pub fn gpus(text: &str) -> Result<(Option<String>, u32), String> {
    match text.rsplit_once(':') {
        Some((model, count)) => Ok((Some(model.to_owned()), number(count)?)),
        None if text.starts_with(char::is_alphabetic) => Ok((Some(text.to_owned()), 1)),
        None => Ok((None, number(text)?)),
    }
}

/// `B:USR1@120`, in seconds.
pub fn signal(text: &str) -> Result<String, String> {
    let text = text.rsplit(':').next().unwrap_or_default();
    let unit = if text.contains('@') && text.ends_with(|last: char| last.is_ascii_digit()) { "s" } else { "" };
    format!("{text}{unit}").parse::<Warning>().map(|warning| warning.to_string())
}

/// Splits a line into words as a shell would, up to a comment.
pub fn words(line: &str) -> Result<Vec<String>, String> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    for letter in line.chars() {
        match (quote, letter) {
            (Some(open), _) if letter == open => quote = None,
            (None, '"' | '\'') => (quote, word) = (Some(letter), word.or(Some(String::new()))),
            (None, '#') => break,
            (None, '“' | '”' | '‘' | '’' | '–' | '—') => {
                return Err(format!("retype the {letter} as a plain quote or hyphen"));
            }
            (None, _) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    match quote {
        Some(open) => Err(format!("the quote {open} is never closed")),
        None => Ok(words.into_iter().chain(word).collect()),
    }
}
