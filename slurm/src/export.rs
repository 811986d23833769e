//! `--export`: which of the caller's variables a job or a step gets.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use neap_spec::environment::{self, Setting, Variables};
use neap_spec::text::OsText;

#[derive(Debug, PartialEq)]
pub struct Export {
    /// Whether every variable is passed on. Otherwise only Slurm's and the named ones are.
    pub is_all: bool,
    pub settings: Vec<Setting>,
    /// How many of the settings come before `ALL`, which overrides them.
    pub before_all: usize,
}

impl Export {
    /// Reads a list of `ALL`, `NONE`, `NIL`, `NAME` and `NAME=VALUE`. A comma between quotes is part of a value.
    pub fn parse(text: &OsStr) -> Self {
        let (mut items, mut quote) = (vec![Vec::new()], None);
        for &byte in text.as_bytes() {
            match (quote, byte) {
                (None, b',') => {
                    items.push(Vec::new());
                    continue;
                }
                (None, b'"' | b'\'') => quote = Some(byte),
                (Some(open), _) if byte == open => quote = None,
                _ => {}
            }
            items.last_mut().into_iter().for_each(|item| item.push(byte));
        }
        let mut export = Self { is_all: text.is_empty(), settings: Vec::new(), before_all: 0 };
        for item in items {
            let mut parts = item.splitn(2, |&byte| byte == b'=');
            let (name, value) = (parts.next().unwrap_or_default().trim_ascii(), parts.next());
            match (&name.to_ascii_uppercase()[..], value) {
                (b"ALL", None) => (export.is_all, export.before_all) = (true, export.settings.len()),
                (b"NONE" | b"NIL", None) | (b"", _) => {}
                _ => export.settings.push((OsText(name.into()), value.map(|value| OsText(value.into())))),
            }
        }
        export
    }

    /// Returns what is passed on of the caller's variables.
    pub fn apply(&self, callers: Variables) -> Variables {
        let is_passed = |name: &OsText| {
            self.is_all || name.0.starts_with(b"SLURM") || self.settings.iter().any(|(named, _)| named == name)
        };
        let mut variables: Variables = callers.into_iter().filter(|(name, _)| is_passed(name)).collect();
        for (name, value) in &self.settings {
            value.iter().for_each(|value| environment::set(&mut variables, name.clone(), value.clone()));
        }
        variables
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_chooses_and_sets_variables() {
        let callers = ["A", "B", "SLURM_X"].map(|name| (name.into(), "0".into())).to_vec();
        for (list, passed) in [
            ("NONE", "SLURM_X=0"),
            ("B,ABSENT,C=1=2", "B=0 SLURM_X=0 C=1=2"),
            ("all,A=1,A='2,3'", "B=0 SLURM_X=0 A='2,3'"),
        ] {
            let variables = Export::parse(list.as_ref()).apply(callers.clone());
            let variables = variables.iter().map(|(name, value)| format!("{}={}", name.lossy(), value.lossy()));
            assert_eq!(Vec::from_iter(variables).join(" "), passed);
        }
    }
}
