//! Reads a script's `#SBATCH` lines.

use std::ffi::OsString;

use anyhow::{Result, bail, ensure};
use neap_spec::problem::Problem;
use neap_spec::text::{closest, printable};

use crate::options::{Command, Culprit, HETEROGENEOUS, Options, Source};

const MARK: &str = "#SBATCH";

pub struct Directives {
    pub options: Options,
    /// Lines that look like options, and that Slurm would skip too.
    pub remarks: Vec<Problem>,
}

pub fn has_directives(script: &str) -> bool {
    script.lines().any(|line| line.starts_with(MARK))
}

pub fn read(script: &str) -> Result<Directives, Vec<Problem>> {
    let mut options = Options::new(Command::Sbatch);
    let (mut remarks, mut problems, mut has_begun) = (Vec::new(), Vec::new(), false);
    for (number, line) in (1..).zip(script.lines()) {
        let trimmed = line.trim();
        has_begun |= !trimmed.is_empty() && !trimmed.starts_with('#');
        let (mark, rest) = trimmed
            .split_at(trimmed.find(|letter: char| letter.is_whitespace() || letter == '-').unwrap_or(trimmed.len()));
        let cause = match mark {
            MARK if has_begun => "it comes after the first command",
            MARK if line.starts_with(MARK) => {
                problems.extend(add_line(&mut options, number, rest).err().map(|error| problem_of(&error, number)));
                continue;
            }
            MARK => "it is indented",
            _ if is_mistyped(mark, rest) => "it must start with #SBATCH",
            _ => continue,
        };
        let message = printable(&format!("\"{trimmed:.60}\" is ignored, as Slurm would ignore it: {cause}"));
        remarks.push(Problem { line: number, message });
    }
    if problems.is_empty() { Ok(Directives { options, remarks }) } else { Err(problems) }
}

/// Turns an error into a problem of the line that it names, or else of the line `otherwise`.
pub(super) fn problem_of(error: &anyhow::Error, otherwise: usize) -> Problem {
    let (line, message) = match error.downcast_ref() {
        Some(&Culprit { name, source: Source::Script(line) }) => {
            let causes = error.chain().skip(1).map(ToString::to_string);
            (line, format!("--{name}: {}", Vec::from_iter(causes).join(": ")))
        }
        _ => (otherwise, format!("{error:#}")),
    };
    Problem { line, message: printable(&message) }
}

/// `##SBATCH` is not a typo: it is how a line is switched off.
fn is_mistyped(mark: &str, rest: &str) -> bool {
    let is_comment = mark.starts_with('#') && !mark.starts_with("##") && mark.len() < 2 * MARK.len();
    is_comment && rest.trim().starts_with('-') && closest(mark, &["#sbatch"]).is_some()
}

fn add_line(options: &mut Options, number: usize, line: &str) -> Result<()> {
    let flags = Command::Sbatch.flags();
    let parsed = Command::Sbatch.syntax(&flags).parse(as_meant(words(line)?))?;
    if let Some(word) = parsed.operands.first().map(|word| word.to_string_lossy()) {
        ensure!(!["hetjob", "packjob", ":"].contains(&&*word.to_lowercase()), HETEROGENEOUS);
        bail!("\"{word:.40}\" is not an option; put a value with spaces in quotes, and no spaces around =");
    }
    for given in parsed.options {
        ensure!(given.name != "wrap", "--wrap takes the place of a script; remove it");
        options.add(Source::Script(number), given)?;
    }
    Ok(())
}

/// Rewrites three slips whose meaning is plain: `-p=gpu`, `--mem=16 GB` and `--nice 5`.
fn as_meant(words: Vec<String>) -> Vec<OsString> {
    let (mut meant, mut is_memory) = (Vec::<String>::new(), false);
    for mut word in words {
        if matches!(word.as_bytes(), [b'-', letter, b'=', _, ..] if letter.is_ascii_alphabetic()) {
            word.remove(2);
        }
        let is_unit = word.len() <= 3 && word.starts_with(['K', 'M', 'G', 'T', 'k', 'm', 'g', 't']);
        if word.starts_with('-') {
            is_memory = word.starts_with("--mem");
        }
        match meant.last_mut() {
            Some(size) if is_memory && is_unit && size.ends_with(|last: char| last.is_ascii_digit()) => *size += &word,
            Some(nice) if nice == "--nice" && word.parse::<u32>().is_ok() => *nice += &format!("={word}"),
            _ => meant.push(word),
        }
    }
    meant.into_iter().map(Into::into).collect()
}

/// Splits a line into words, up to a comment. Quotes and backslashes group, and nothing is expanded.
fn words(line: &str) -> Result<Vec<String>> {
    let (mut words, mut word, mut quote) = (Vec::new(), None::<String>, None);
    let mut letters = line.chars();
    while let Some(letter) = letters.next() {
        match (quote, letter) {
            (_, char::REPLACEMENT_CHARACTER) => bail!("this line is not UTF-8; save the script as UTF-8"),
            (_, '\\') => word.get_or_insert_default().extend(letters.next()),
            (Some(open), _) if letter == open => quote = None,
            (None, '"' | '\'') => (quote, word) = (Some(letter), word.or(Some(String::new()))),
            (None, '#') => break,
            (None, '“' | '”' | '‘' | '’' | '–' | '—') => {
                bail!("retype the {letter} as a plain quote or hyphen")
            }
            (None, _) if letter.is_whitespace() => words.extend(word.take()),
            _ => word.get_or_insert_default().push(letter),
        }
    }
    match quote {
        Some(open) => bail!("the quote {open} is never closed"),
        None => Ok(words.into_iter().chain(word).collect()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_are_read_as_people_write_them() {
        let script = "#!/bin/sh\n\n# about\n#SBATCH -J 'my job' -p=gpu # why\n#SBATCH--mem=16 GiB\n#SBATCH\u{a0}-o a\\ b#c\n\
                      #SBATCH --nice 5\t-t 1\n#SBATCH -t 2\n#SBATCH\n";
        let Directives { options, remarks } = read(script).unwrap();
        let values = ["job-name", "partition", "mem", "output", "nice", "time"].map(|name| options.text(name).unwrap());
        assert_eq!(values, ["my job", "gpu", "16GiB", "a b", "5", "2"]);
        assert_eq!(remarks, []);
    }

    #[test]
    fn a_line_that_slurm_skips_is_skipped_and_pointed_out() {
        let Directives { options, remarks } =
            read("##SBATCH -N1\n #SBATCH -N2\n#SBTACH -N3\n# batch -x\ntrue\n#SBATCH -N4").unwrap();
        assert!(!options.has("nodes"));
        assert_eq!(Vec::from_iter(remarks.iter().map(|remark| remark.line)), [2, 3, 6]);
    }

    #[test]
    fn each_bad_line_is_named() {
        let cases = [
            ("--dependancy=afterok:1", "mean --dependency"),
            ("-J my job", "in quotes"),
            ("-J “job”", "plain quote"),
            ("--time", "requires an argument"),
            ("hetjob", "heterogeneous"),
            ("--mem=1 --mem-per-cpu=1", "--mem-per-cpu: it and --mem"),
        ];
        let problems = read(&cases.map(|(line, _)| format!("#SBATCH {line}\n")).concat()).err().unwrap();
        assert_eq!(problems.len(), cases.len());
        for (problem, (line, (_, words))) in problems.iter().zip((1..).zip(cases)) {
            assert!(problem.line == line && problem.message.contains(words), "{problem}");
        }
    }

    #[test]
    fn a_line_of_very_many_words_is_refused_at_once() {
        let problems = read(&format!("#SBATCH {}", "k ".repeat(500_000))).err().unwrap();
        assert!(problems[0].message.starts_with("\"k\" is not an option"), "{problems:?}");
    }
}
