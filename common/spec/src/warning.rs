//! `--signal`: a warning that a job's time limit is near, or that it is being stopped to run again later.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::text::suggest;
use crate::units::{format_duration, parse_duration};

const SIGNALS: [&str; 8] = ["usr1", "usr2", "term", "int", "hup", "quit", "alrm", "urg"];
const DEFAULT_NOTICE: Duration = Duration::from_secs(60);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Warning {
    /// A name such as `SIGUSR1`, since the numbers differ between architectures.
    pub signal: String,
    pub before: Duration,
}

impl FromStr for Warning {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, before) = text.split_once('@').map_or((text, None), |(name, before)| (name, Some(before)));
        let lower = name.trim().to_lowercase();
        let short = lower.strip_prefix("sig").unwrap_or(&lower);
        if !SIGNALS.contains(&short) {
            return Err(format!("{name:?} is not a signal that can warn a job; {}", suggest(short, &SIGNALS)));
        }
        Ok(Self {
            signal: format!("SIG{}", short.to_uppercase()),
            before: before.map_or(Ok(DEFAULT_NOTICE), parse_duration)?,
        })
    }
}

impl fmt::Display for Warning {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}@{}", self.signal.trim_start_matches("SIG"), format_duration(self.before))
    }
}

#[cfg(test)]
mod tests {
    use super::Warning;

    #[test]
    fn a_signal_is_named_in_any_of_the_usual_ways() {
        for text in ["USR1@60s", "sigusr1@1m", "Usr1"] {
            assert_eq!(text.parse::<Warning>().unwrap().to_string(), "USR1@1m");
        }
        for text in ["KILL@1m", "USR1@60", "10@1m", "@1m"] {
            assert!(text.parse::<Warning>().is_err(), "{text}");
        }
    }
}
