//! The process that stands in for the command on a node where none runs, and so keeps the task alive for steps.

use std::io::{self, Read};

use anyhow::Result;

/// Sleeps until it is stopped, or until the allocation's client has written an exit code to its input and closed that.
pub fn run() -> Result<()> {
    nix::sys::prctl::set_name(c"neap-idle")?;
    let mut text = String::new();
    if io::stdin().take(16).read_to_string(&mut text).is_ok()
        && let Ok(code) = text.trim().parse::<u8>()
    {
        std::process::exit(code.into());
    }
    loop {
        std::thread::park();
    }
}
