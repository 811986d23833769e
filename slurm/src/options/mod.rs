//! The options of `sbatch`, `salloc` and `srun`. Flags override variables, which override a script's lines.

mod image;
mod input_variables;
mod mail;
mod request;
mod table;
mod values;

use std::ffi::{OsStr, OsString};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
pub(crate) use request::{add_dependencies, constraint};
use table::{Effect, HARMLESS, RIVALS};
pub use values::Gpus;
pub(crate) use values::generic_resources;

use crate::getopt::{Flag, Given, Parsed, Syntax};
use crate::print;

pub const HETEROGENEOUS: &str = "neap has no heterogeneous jobs; submit a job for each part";

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Command {
    Sbatch,
    Salloc,
    Srun,
}

impl Command {
    pub fn flags(self) -> Vec<Flag> {
        table::rows(self).map(|(flag, _)| flag).collect()
    }

    pub fn syntax(self, flags: &[Flag]) -> Syntax<'_> {
        let usage = match self {
            Self::Sbatch => "[OPTIONS] [SCRIPT [ARGS]]",
            Self::Salloc => "[OPTIONS] [COMMAND [ARGS]]",
            Self::Srun => "[OPTIONS] COMMAND [ARGS]",
        };
        Syntax { usage, flags, stops_at_operand: true }
    }

    pub fn read(self, words: Vec<OsString>) -> Result<Parsed> {
        self.syntax(&self.flags()).read(words)
    }
}

/// Where an option was given.
#[derive(Clone, Debug, PartialEq)]
pub enum Source {
    /// A `#SBATCH` line, by its number.
    Script(usize),
    Variable(String),
    CommandLine,
}

/// An error's context that says which option is at fault, and where it was given.
#[derive(Clone, Debug)]
pub struct Culprit {
    pub name: &'static str,
    pub source: Source,
}

impl std::fmt::Display for Culprit {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match &self.source {
            Source::Script(line) => write!(formatter, "line {line}: --{}", self.name),
            Source::Variable(variable) => write!(formatter, "{variable} (--{})", self.name),
            Source::CommandLine => write!(formatter, "--{}", self.name),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Options {
    pub command: Command,
    /// The words after the options.
    pub operands: Vec<OsString>,
    /// The winning use of each option, in the order that they were given.
    given: Vec<(Source, Given)>,
}

impl Options {
    pub fn new(command: Command) -> Self {
        Self { command, operands: Vec::new(), given: Vec::new() }
    }

    /// Adds the variables and the command line, refuses what neap cannot honour, and prints the notes.
    pub fn with_invocation(mut self, parsed: Parsed) -> Result<Self> {
        for (variable, given) in
            input_variables::read(self.command, &self.command.flags(), |name| std::env::var_os(name))
        {
            self.add(Source::Variable(variable), given)?;
        }
        parsed.options.into_iter().try_for_each(|given| self.add(Source::CommandLine, given))?;
        self.operands = parsed.operands;
        let parts = if self.command == Command::Srun {
            &self.operands[..]
        } else {
            &self.operands[..self.operands.len().min(1)]
        };
        ensure!(!parts.iter().any(|word| word == ":"), HETEROGENEOUS);
        print::set_quiet(self.has("quiet"));
        self.check()?.into_iter().for_each(|(culprit, note)| print::note(format_args!("{culprit} {note}")));
        Ok(self)
    }

    /// Adds an option, in place of any earlier use of it or of a rival.
    pub fn add(&mut self, source: Source, given: Given) -> Result<()> {
        if given.name == "tres-per-task" {
            let parts =
                values::per_task(&given.text()).context(Culprit { name: given.name, source: source.clone() })?;
            return parts.into_iter().try_for_each(|part| self.add(source.clone(), part));
        }
        let rivals = RIVALS.iter().find(|group| group.contains(&given.name)).copied().unwrap_or_default();
        let is_alongside = |other: &Source| {
            matches!(
                (other, &source),
                (Source::Script(_), Source::Script(_)) | (Source::CommandLine, Source::CommandLine)
            )
        };
        let rival = self.given.iter().find(|(_, other)| other.name != given.name && rivals.contains(&other.name));
        if let Some((_, rival)) = rival.filter(|(other, _)| is_alongside(other) && given.value.is_some()) {
            let cause = anyhow::anyhow!("it and --{} are mutually exclusive; remove one", rival.name);
            return Err(cause.context(Culprit { name: given.name, source }));
        }
        self.given.retain(|(_, other)| other.name != given.name && !rivals.contains(&other.name));
        self.given.push((source, given));
        Ok(())
    }

    /// Refuses an option that neap cannot honour. Returns a note for each that changes nothing, or not as in Slurm.
    pub fn check(&self) -> Result<Vec<(Culprit, String)>> {
        let mut notes = Vec::new();
        for (source, given) in &self.given {
            let (culprit, value) = (Culprit { name: given.name, source: source.clone() }, given.text().to_lowercase());
            if HARMLESS.iter().any(|&(name, values)| name == given.name && values.contains(&&*value)) {
                continue;
            }
            let effect = table::rows(self.command).find(|(flag, _)| flag.name == given.name).map(|(_, effect)| effect);
            let note = match (effect, given.name) {
                (Some(Effect::Refused(reason)), _) => {
                    return Err(anyhow::anyhow!("not supported: {reason}").context(culprit));
                }
                (Some(Effect::Noted(reason)), _) => format!("changes nothing: {reason}"),
                (_, "partition") if value.contains(',') => "names several, and the job gets the first".to_owned(),
                (_, "kill-on-invalid-dep") if value == "no" => {
                    "changes nothing: a job whose dependency can never be met is cancelled".to_owned()
                }
                _ => continue,
            };
            // A job's variables would repeat the note at each of its steps.
            if self.command != Command::Srun || *source == Source::CommandLine {
                notes.push((culprit, note));
            }
        }
        Ok(notes)
    }

    fn find(&self, name: &str) -> Option<&(Source, Given)> {
        self.given.iter().find(|(_, given)| given.name == name)
    }

    pub fn culprit(&self, name: &str) -> Option<Culprit> {
        self.find(name).map(|(source, given)| Culprit { name: given.name, source: source.clone() })
    }

    pub fn has(&self, name: &str) -> bool {
        self.find(name).is_some()
    }

    pub fn is_on_command_line(&self, name: &str) -> bool {
        self.find(name).is_some_and(|(source, _)| *source == Source::CommandLine)
    }

    pub fn value(&self, name: &str) -> Option<&OsStr> {
        self.find(name)?.1.value.as_deref()
    }

    /// An option's value as text, which is empty if it was given without one.
    pub fn text(&self, name: &str) -> Option<String> {
        self.find(name).map(|(_, given)| given.text())
    }

    /// Reads an option's value, if it was given. An error names the option.
    pub fn parsed<T>(&self, name: &str, parse: impl FnOnce(&str) -> Result<T>) -> Result<Option<T>> {
        let Some((source, given)) = self.find(name) else { return Ok(None) };
        parse(&given.text()).map(Some).with_context(|| Culprit { name: given.name, source: source.clone() })
    }

    /// Fails with an error that names the option, if it was given.
    pub fn refuse(&self, name: &str, reason: &str) -> Result<()> {
        self.parsed(name, |_| -> Result<()> { bail!("{reason}") }).map(drop)
    }

    pub fn forget(&mut self, name: &str) {
        self.given.retain(|(_, given)| given.name != name);
    }
}

/// Reports options that could not be read. Slurm's exit code for them is not that of other errors.
pub fn refused_usage(error: &anyhow::Error) -> ExitCode {
    print::error(format_args!("{error:#}"));
    ExitCode::from(255)
}

/// Whether the error is about a value that Slurm reads along with the options, rather than afterwards.
pub fn is_about_usage(error: &anyhow::Error) -> bool {
    let early = ["time", "begin", "mem", "mem-per-cpu", "mem-per-gpu", "open-mode", "signal", "exclusive", "nice"];
    error.downcast_ref::<Culprit>().is_some_and(|culprit| early.contains(&culprit.name))
}

#[cfg(test)]
pub(crate) mod tests {
    use std::collections::BTreeSet;

    use super::*;

    /// The options of a command line, whatever this process's variables are.
    pub fn given(command: Command, line: &str) -> Result<Options> {
        let (mut options, flags) = (Options::new(command), command.flags());
        let parsed = command.syntax(&flags).parse(line.split_whitespace().map(Into::into).collect())?;
        parsed.options.into_iter().try_for_each(|given| options.add(Source::CommandLine, given))?;
        options.check().map(|_| options)
    }

    #[test]
    fn no_command_has_an_option_twice() {
        for command in [Command::Sbatch, Command::Salloc, Command::Srun] {
            let names = BTreeSet::from_iter(command.flags().iter().map(|flag| flag.name));
            assert_eq!(names.len(), command.flags().len());
        }
    }

    #[test]
    fn a_letter_means_what_it_does_in_each_command() {
        assert!(given(Command::Sbatch, "-W").unwrap().has("wait"));
        assert_eq!(given(Command::Srun, "-W 5 -K1").unwrap().text("kill-on-bad-exit").unwrap(), "1");
        assert!(given(Command::Salloc, "-K").unwrap().has("kill-command"));
        assert!(given(Command::Salloc, "--array 1").is_err());
    }

    #[test]
    fn an_option_is_honoured_noted_or_refused_by_name() {
        let options = given(Command::Sbatch, "--mail-type NONE --qos high -N 2 --no-kill=off").unwrap();
        assert_eq!(Vec::from_iter(options.check().unwrap().iter().map(|(culprit, _)| culprit.name)), ["qos"]);
        for (line, start) in
            [("--licens=a", "--licenses: not supported"), ("--mem 1 --mem-per-cpu 1", "--mem-per-cpu: it and --mem")]
        {
            assert!(format!("{:#}", given(Command::Sbatch, line).unwrap_err()).starts_with(start), "{line}");
        }
    }

    #[test]
    fn variables_stand_for_options() {
        let set = [
            ("SBATCH_WAIT", "0"),
            ("SBATCH_NO_REQUEUE", ""),
            ("SBATCH_TIMELIMIT", "5"),
            ("SBATCH_QOS", ""),
            ("SLURM_GPUS", "1"),
        ];
        let lookup = |name: &str| set.iter().find(|(each, _)| *each == name).map(|(_, value)| value.into());
        let read = input_variables::read(Command::Sbatch, &Command::Sbatch.flags(), lookup);
        assert_eq!(Vec::from_iter(read.iter().map(|(_, given)| given.name)), ["time", "no-requeue"]);
    }
}
