//! The argument parser that all the commands share. It follows `getopt_long`, which Slurm uses and clap does not.

use std::ffi::{OsStr, OsString};
use std::fmt::Write;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Result, anyhow, bail, ensure};
use neap_spec::text::closest;

use crate::print;

#[derive(Clone, Copy, PartialEq)]
pub enum Takes {
    Nothing,
    Value,
    /// The value must be attached, as in `--exclusive=user` or `-K1`.
    OptionalValue,
}

/// The definition of an option: `Flag::value("states").short('t').aliases(&["state"]).help("...")`.
#[derive(Clone, Copy)]
pub struct Flag {
    /// The long name, by which the option is looked up however it was spelled.
    pub name: &'static str,
    pub takes: Takes,
    short: Option<char>,
    aliases: &'static [&'static str],
    /// A flag without help is left out of `--help`.
    help: &'static str,
}

impl Flag {
    pub const fn switch(name: &'static str) -> Self {
        Self { name, takes: Takes::Nothing, short: None, aliases: &[], help: "" }
    }

    pub const fn value(name: &'static str) -> Self {
        Self { takes: Takes::Value, ..Self::switch(name) }
    }

    pub const fn optional(name: &'static str) -> Self {
        Self { takes: Takes::OptionalValue, ..Self::switch(name) }
    }

    pub const fn short(self, letter: char) -> Self {
        Self { short: Some(letter), ..self }
    }

    pub const fn aliases(self, aliases: &'static [&'static str]) -> Self {
        Self { aliases, ..self }
    }

    pub const fn help(self, help: &'static str) -> Self {
        Self { help, ..self }
    }

    fn long_names(&self) -> impl Iterator<Item = &'static str> + use<> {
        [self.name].into_iter().chain(self.aliases.iter().copied())
    }
}

/// Every command has these. A command's own `-h` or `-V` comes first.
const COMMON: [Flag; 3] = [
    Flag::switch("help").short('h'),
    Flag::switch("usage"),
    Flag::switch("version").short('V').help("Print the version of Slurm that this command follows"),
];

/// A command's options and operands.
pub struct Syntax<'a> {
    /// What follows the command's name in `--help`, such as `[OPTIONS] SCRIPT [ARGS]`.
    pub usage: &'a str,
    pub flags: &'a [Flag],
    /// The first operand ends the options, because the rest belongs to the user's command.
    pub stops_at_operand: bool,
}

/// One use of an option.
#[derive(Clone, Debug, PartialEq)]
pub struct Given {
    pub name: &'static str,
    pub value: Option<OsString>,
}

impl Given {
    /// The value as text, which is empty if there is none.
    pub fn text(&self) -> String {
        self.value.as_deref().unwrap_or_default().to_string_lossy().into_owned()
    }
}

#[derive(Debug, Default)]
pub struct Parsed {
    /// In the order that they were given.
    pub options: Vec<Given>,
    pub operands: Vec<OsString>,
}

impl Parsed {
    pub fn has(&self, name: &str) -> bool {
        self.last(name).is_some()
    }

    pub fn last(&self, name: &str) -> Option<&Given> {
        self.options.iter().rfind(|given| given.name == name)
    }

    /// The last value of an option, as text.
    pub fn text(&self, name: &str) -> Option<String> {
        self.last(name).map(Given::text)
    }
}

impl Syntax<'_> {
    /// Parses a command line. For `--help`, `--usage` and `--version` it prints the answer and exits.
    pub fn read(&self, words: Vec<OsString>) -> Result<Parsed> {
        let parsed = self.parse(words)?;
        if parsed.has("help") || parsed.has("usage") {
            print::text(&self.help())?;
        } else if parsed.has("version") {
            print::version()?;
        } else {
            return Ok(parsed);
        }
        std::process::exit(0)
    }

    pub fn parse(&self, words: Vec<OsString>) -> Result<Parsed> {
        let (mut words, mut parsed) = (words.into_iter(), Parsed::default());
        while let Some(word) = words.next() {
            match word.as_bytes() {
                b"--" => break,
                [b'-', b'-', long @ ..] => parsed.options.push(self.long_option(long, &mut words)?),
                [b'-', letters @ ..] if !letters.is_empty() => self.short_options(letters, &mut words, &mut parsed)?,
                _ => {
                    parsed.operands.push(word);
                    if self.stops_at_operand {
                        break;
                    }
                }
            }
        }
        parsed.operands.extend(words);
        Ok(parsed)
    }

    fn all_flags(&self) -> impl Iterator<Item = &Flag> {
        self.flags.iter().chain(&COMMON)
    }

    fn long_option(&self, word: &[u8], rest: &mut impl Iterator<Item = OsString>) -> Result<Given> {
        let mut parts = word.splitn(2, |&byte| byte == b'=');
        let flag = self.find_long(&String::from_utf8_lossy(parts.next().unwrap_or_default()))?;
        let (name, mut value) = (flag.name, parts.next().map(|value| OsStr::from_bytes(value).to_owned()));
        ensure!(flag.takes != Takes::Nothing || value.is_none(), "option '--{name}' doesn't allow an argument");
        if flag.takes == Takes::Value && value.is_none() {
            value = Some(rest.next().ok_or_else(|| anyhow!("option '--{name}' requires an argument"))?);
        }
        Ok(Given { name, value })
    }

    /// Finds the flag with this long name, or the only flag whose name starts with it.
    fn find_long(&self, name: &str) -> Result<&Flag> {
        if let Some(exact) = self.all_flags().find(|flag| flag.long_names().any(|each| each == name)) {
            return Ok(exact);
        }
        let meant: Vec<_> =
            self.all_flags().filter(|flag| flag.long_names().any(|each| each.starts_with(name))).collect();
        match meant[..] {
            [only] => Ok(only),
            [] => {
                let known: Vec<_> = self.all_flags().flat_map(Flag::long_names).collect();
                // Comparing a long word with every name would be slow.
                match (name.len() < 40).then(|| closest(name, &known)).flatten() {
                    Some(near) => bail!("unrecognized option '--{name}'; did you mean --{near}?"),
                    None => bail!("unrecognized option '--{name:.40}'; see `{} --help`", print::command()),
                }
            }
            _ => {
                let names: Vec<_> = meant.iter().map(|flag| format!("'--{}'", flag.name)).collect();
                bail!("option '--{name}' is ambiguous; possibilities: {}", names.join(" "))
            }
        }
    }

    /// Reads a cluster such as `-QW` or `-QN2`.
    fn short_options(
        &self,
        mut letters: &[u8],
        rest: &mut impl Iterator<Item = OsString>,
        parsed: &mut Parsed,
    ) -> Result<()> {
        while let [letter, attached @ ..] = letters {
            let Some(flag) = self.all_flags().find(|flag| flag.short == Some(char::from(*letter))) else {
                let letter = String::from_utf8_lossy(letters).chars().next().unwrap_or_default();
                bail!("invalid option -- '{letter}'; see `{} --help`", print::command());
            };
            let missing = || anyhow!("option requires an argument -- '{}'", char::from(*letter));
            let value = match (flag.takes, attached) {
                (Takes::Nothing, _) | (Takes::OptionalValue, []) => None,
                (Takes::Value, []) => Some(rest.next().ok_or_else(missing)?),
                _ => Some(OsStr::from_bytes(attached).to_owned()),
            };
            letters = if value.is_some() { &[] } else { attached };
            parsed.options.push(Given { name: flag.name, value });
        }
        Ok(())
    }

    fn help(&self) -> String {
        let mut help = format!("Usage: {} {}\n\n", print::command(), self.usage);
        for flag in self.all_flags().filter(|flag| !flag.help.is_empty()) {
            let short = flag.short.map(|letter| format!("-{letter},")).unwrap_or_default();
            let value = match flag.takes {
                Takes::Nothing => "",
                Takes::Value => "=VALUE",
                Takes::OptionalValue => "[=VALUE]",
            };
            let _ = writeln!(help, "  {short:3} --{:26} {}", format!("{}{value}", flag.name), flag.help);
        }
        help + "\nThis command is part of neap. Its manual's \"Coming from Slurm\" says what differs from Slurm.\n"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const FLAGS: [Flag; 5] = [
        Flag::switch("quiet").short('Q'),
        Flag::value("nodes").short('N'),
        Flag::value("nodelist").aliases(&["nodel"]),
        Flag::value("time").aliases(&["timelimit"]),
        Flag::optional("kill").short('K'),
    ];

    fn parse(line: &str, stops_at_operand: bool) -> Result<String> {
        let syntax = Syntax { usage: "", flags: &FLAGS, stops_at_operand };
        let parsed = syntax.parse(line.split(' ').map(Into::into).collect())?;
        let options = parsed.options.iter().map(|given| format!("{}={}", given.name, given.text()));
        Ok(Vec::from_iter(options.chain(parsed.operands.iter().map(|word| word.display().to_string()))).join(" "))
    }

    #[test]
    fn options_are_spelled_as_getopt_allows() {
        for (line, meaning) in [
            ("-QN2 -QN 3 --nodes 4 --nodes=5", "quiet= nodes=2 quiet= nodes=3 nodes=4 nodes=5"),
            ("--q --tim=a=b --nodeli -x", "quiet= time=a=b nodelist=-x"),
            ("-K1 --kill=0 -K 1 -Q", "kill=1 kill=0 kill= 1 -Q"),
            ("-Q -- -N", "quiet= -N"),
        ] {
            assert_eq!(parse(line, true).unwrap(), meaning);
        }
        assert_eq!(parse("7 -Q -", false).unwrap(), "quiet= 7 -");
        for (line, complaint) in [
            ("--node=1", "ambiguous"),
            ("--quiet=1", "doesn't allow"),
            ("-N", "requires"),
            ("-é", "'é'"),
            ("--nodez", "did you mean --nodel"),
        ] {
            assert!(parse(line, true).unwrap_err().to_string().contains(complaint), "{line}");
        }
    }
}
