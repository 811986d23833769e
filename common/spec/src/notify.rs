//! What a job's owner wants to hear of, and where.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use crate::text::suggest;
use crate::words;

const MAX_RECIPIENTS: usize = 8;
/// In bytes.
const MAX_URL_LENGTH: usize = 2048;
/// The longest that SMTP allows.
const MAX_ADDRESS_LENGTH: usize = 254;

words!(
    /// Something that happens to a job. `end` is any ending, and `preempt` any attempt that is cut short.
    Occasion { Start = "start", End = "end", Fail = "fail", Preempt = "preempt", Idle = "idle" }
);

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Notify {
    pub on: BTreeSet<Occasion>,
    /// Empty means mail to the job's user.
    pub to: Vec<Recipient>,
}

impl Notify {
    /// Reads `--notify` and `--notify-to`. Recipients alone hear of the end.
    pub fn parse(on: &[String], to: &[String]) -> Result<Self, String> {
        if to.len() > MAX_RECIPIENTS {
            return Err(format!("--notify-to may be given {MAX_RECIPIENTS} times; use a mailing list"));
        }
        let mut notify = Self { to: to.iter().map(|each| each.parse()).collect::<Result<_, _>>()?, ..Self::default() };
        for word in on {
            notify.on.extend(parse_occasions(word)?);
        }
        if !notify.on.is_empty() && on.iter().any(|word| word.trim().eq_ignore_ascii_case("none")) {
            return Err("--notify none goes with no other word; leave it out".to_owned());
        }
        notify.on.extend((on.is_empty() && !to.is_empty()).then_some(Occasion::End));
        notify.to.sort();
        notify.to.dedup();
        Ok(notify)
    }

    /// The inverse of [`Self::parse`].
    pub fn words(&self) -> (Vec<String>, Vec<String>) {
        let none = self.on.is_empty().then(|| "none".to_owned());
        let on = self.on.iter().map(ToString::to_string).chain(none);
        (on.collect(), self.to.iter().map(ToString::to_string).collect())
    }
}

/// Reads one word of `--notify`.
pub fn parse_occasions(word: &str) -> Result<Vec<Occasion>, String> {
    let word = word.trim().to_lowercase();
    let found: Vec<Occasion> = Occasion::ALL.into_iter().filter(|each| word == "all" || each.word() == word).collect();
    if word.contains(['@', '/']) {
        return Err("--notify says when; give a recipient with --notify-to".to_owned());
    }
    if found.is_empty() && word != "none" {
        let known = [&Occasion::ALL.map(Occasion::word)[..], &["all", "none"]].concat();
        return Err(format!("{word:?} is nothing to be notified of; {}", suggest(&word, &known)));
    }
    Ok(found)
}

/// Where a notification goes. It is stored as text. A webhook's URL is a secret.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub enum Recipient {
    /// An address, or a user's name.
    Mail(String),
    Webhook(String),
    /// A webhook that takes Slack's format.
    Slack(String),
}

impl Recipient {
    pub fn url(&self) -> Option<&str> {
        match self {
            Self::Mail(_) => None,
            Self::Webhook(url) | Self::Slack(url) => Some(url),
        }
    }
}

impl FromStr for Recipient {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        let url = text.strip_prefix("slack:").unwrap_or(text);
        if url.contains("://") {
            return match url.len() {
                0..=MAX_URL_LENGTH if url != text || url.starts_with("https://hooks.slack.com/") => {
                    Ok(Self::Slack(url.to_owned()))
                }
                0..=MAX_URL_LENGTH => Ok(Self::Webhook(url.to_owned())),
                _ => Err(format!("a webhook's URL may have {MAX_URL_LENGTH} bytes; use a shorter one")),
            };
        }
        // Mail programs give other characters a meaning, such as a file or a command to deliver to.
        let is_word = |part: &str| {
            part.starts_with(|first: char| first.is_alphanumeric() || first == '_')
                && part.chars().all(|each| each.is_alphanumeric() || "._+-='".contains(each))
        };
        match text.len() <= MAX_ADDRESS_LENGTH && text.splitn(2, '@').all(is_word) {
            true => Ok(Self::Mail(text.to_owned())),
            false => {
                Err(format!("{text:.80?} is no recipient; write one NAME@DOMAIN, webhook's URL or slack:URL at a time"))
            }
        }
    }
}

impl fmt::Display for Recipient {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Mail(text) | Self::Webhook(text) => formatter.write_str(text),
            Self::Slack(url) => write!(formatter, "slack:{url}"),
        }
    }
}

impl TryFrom<String> for Recipient {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<Recipient> for String {
    fn from(recipient: Recipient) -> Self {
        recipient.to_string()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_address_cannot_be_an_option_a_file_a_command_or_a_header() {
        for text in ["-oQ/tmp", "/etc/passwd", "|sh", "a@b\nBcc: c@d", "a@b, c@d", "a@b@c", "a%b@c", "@b", "a@", ""] {
            assert!(text.parse::<Recipient>().is_err(), "{text:?}");
        }
        for text in ["alice", "o'neil+neap@lab.example", "slack:https://chat.example/hooks/1", "http://h/a"] {
            assert_eq!(text.parse::<Recipient>().unwrap().to_string(), text);
        }
        assert!(matches!("https://hooks.slack.com/services/T/B/x".parse(), Ok(Recipient::Slack(_))));
    }
}
