//! Identifiers, and the rules for names.

use std::cmp::Ordering;
use std::fmt;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

macro_rules! numeric_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
        #[serde(transparent)]
        pub struct $name(pub u64);

        impl fmt::Display for $name {
            fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(formatter)
            }
        }
    };
}

numeric_id! {
    /// Counts from 1, in submission order.
    JobId
}
numeric_id! {
    /// Counts from 1, in placement order, and is never reused.
    TaskId
}

pub const MAX_NAME_LENGTH: usize = 128;

/// A node's name, safe as one token of a NATS subject and as a file name.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, JsonSchema)]
#[serde(try_from = "String")]
pub struct NodeName(String);

impl NodeName {
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// Compares the numbers in two names by their values, so that `n2` comes before `n10`.
    pub fn natural_cmp(&self, other: &Self) -> Ordering {
        self.natural_parts().cmp(other.natural_parts()).then_with(|| self.cmp(other))
    }

    /// Each run of digits without its leading zeros, after its length, and each run of other characters.
    fn natural_parts(&self) -> impl Iterator<Item = (usize, &[u8])> {
        self.0.as_bytes().chunk_by(|one, next| one.is_ascii_digit() == next.is_ascii_digit()).map(|run| {
            let rest = &run[run.iter().take_while(|&&byte| byte == b'0').count()..];
            (if run[0].is_ascii_digit() { rest.len() } else { usize::MAX }, rest)
        })
    }
}

impl TryFrom<String> for NodeName {
    type Error = String;

    fn try_from(name: String) -> Result<Self, String> {
        check_word("a node's name", &name, "-_")?;
        Ok(Self(name))
    }
}

impl fmt::Display for NodeName {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(formatter)
    }
}

/// The first segments of the gateway's own paths, present and to come.
const RESERVED_NAMES: [&str; 5] = ["v1", "health", "metrics", "neap", "openapi.json"];

/// An inference job's name stands in for its id and is part of a URL, so it is a word and not a number.
pub fn check_model_name(name: &str) -> Result<(), String> {
    check_word("an inference job's name", name, "-_.")?;
    if name.bytes().all(|byte| byte.is_ascii_digit()) {
        return Err(format!("the name {name:?} would be taken for a job id; put a letter in it"));
    }
    if RESERVED_NAMES.iter().any(|reserved| reserved.eq_ignore_ascii_case(name)) {
        return Err(format!("the gateway keeps the path /{name} for itself; choose another name"));
    }
    Ok(())
}

/// The rule for the names of users, banks and training jobs.
pub fn check_label(what: &str, name: &str) -> Result<(), String> {
    if name.is_empty() || name.chars().count() > MAX_NAME_LENGTH {
        return Err(format!("{what} must have 1 to {MAX_NAME_LENGTH} characters"));
    }
    if name.chars().any(char::is_control) || name.trim() != name {
        return Err(format!("{what} {name:?} has a control character, or a space at one end; remove it"));
    }
    Ok(())
}

pub(crate) fn check_word(what: &str, name: &str, punctuation: &str) -> Result<(), String> {
    let valid = name.len() <= MAX_NAME_LENGTH
        && name.starts_with(|first: char| first.is_ascii_alphanumeric())
        && name.chars().all(|each| each.is_ascii_alphanumeric() || punctuation.contains(each));
    if valid {
        return Ok(());
    }
    Err(format!(
        "{name:?} will not do as {what}: start with a letter or digit, and use up to {MAX_NAME_LENGTH} letters, \
         digits and any of {punctuation:?}"
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_node_name_cannot_widen_a_subject_or_leave_a_folder() {
        for name in ["", "a.b", "*", ">", "a b", "../x", "-x"] {
            assert!(NodeName::try_from(name.to_owned()).is_err(), "{name:?}");
        }
        assert!(NodeName::try_from("gpu-01_a".to_owned()).is_ok());
    }

    #[test]
    fn numbers_in_node_names_are_in_order_of_value() {
        let in_order = ["a", "gpu-9", "gpu-010", "n0", "n2", "n2-9", "n2-10", "n10", "na"];
        let mut names = in_order.map(|name| NodeName::try_from(name.to_owned()).unwrap());
        names.reverse();
        names.sort_by(NodeName::natural_cmp);
        assert_eq!(names.each_ref().map(NodeName::as_str), in_order);
    }

    #[test]
    fn a_model_name_is_never_an_id_nor_another_path() {
        for name in ["70", "v1", "V1", "health", "..", ".", "a/b", "a%2Fb", "a?b"] {
            assert!(check_model_name(name).is_err(), "{name}");
        }
        assert!(check_model_name("llama-3.1-70b").is_ok());
    }
}
