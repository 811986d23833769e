//! Signals, as people name them.

use nix::sys::signal::Signal;

/// Parses `USR1`, `sigusr1` or `10`.
pub fn parse(text: &str) -> Result<Signal, String> {
    let upper = text.trim().to_uppercase();
    let found = match upper.parse::<i32>() {
        Ok(number) => Signal::try_from(number),
        Err(_) => format!("SIG{}", upper.strip_prefix("SIG").unwrap_or(&upper)).parse(),
    };
    found.map_err(|_| format!("{text:?} is not a signal; give a name such as USR1, or a number from 1 to 31"))
}
