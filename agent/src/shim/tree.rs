//! The task's processes, which are all of the shim's descendants.

use std::time::{Duration, Instant};

use neap_common::job::{Exit, ExitCause};
use nix::sys::signal::Signal;
use rustix::io::Errno;
// nix's `waitpid` loses the status of a death by a real-time signal.
use rustix::process::{WaitOptions, wait};

use crate::processes;

/// What a command leaves behind when it exits, such as a `tee`, gets this long to finish.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// SIGKILL is repeated, since a process may fork between being found and being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(50);

pub struct Tree {
    command: u32,
    cause: ExitCause,
    /// How the command itself ended.
    exit: Option<Exit>,
    kill_at: Option<Instant>,
}

impl Tree {
    pub fn new(command: u32) -> Self {
        Self { command, cause: ExitCause::Exited, exit: None, kill_at: None }
    }

    pub fn next_kill(&self) -> Option<Instant> {
        self.kill_at
    }

    /// Returns the command's exit once every process is gone.
    pub fn reap(&mut self, grace: Duration) -> Option<Exit> {
        loop {
            match wait(WaitOptions::NOHANG) {
                Ok(Some((pid, status))) if pid.as_raw_nonzero().get() as u32 == self.command => {
                    let signal = status.terminating_signal();
                    let code = status.exit_status().or(signal.map(|signal| 128 + signal));
                    let message = match self.cause {
                        ExitCause::Returned => Some("stopped, because the node was shutting down".to_owned()),
                        _ => signal.map(describe_death),
                    };
                    self.exit = Some(Exit { cause: self.cause, code, message });
                }
                Ok(Some(_)) | Err(Errno::INTR) => {}
                Ok(None) => break,
                Err(_) => return self.exit.take(),
            }
        }
        if self.exit.is_some() && self.kill_at.is_none() {
            self.stop(self.cause, grace.min(LEFTOVER_GRACE));
        }
        None
    }

    /// The first stop gives the cause. A later one can only shorten the grace.
    pub fn stop(&mut self, cause: ExitCause, grace: Duration) {
        let deadline = Instant::now() + grace;
        if self.kill_at.is_none() {
            self.cause = cause;
            // To every process: a wrapper script seldom passes the signal on to the one that can save a checkpoint.
            let everyone = processes::descendants(&[std::process::id()]);
            processes::signal(&everyone, Signal::SIGTERM);
            processes::signal(&everyone, Signal::SIGCONT);
        }
        self.kill_at = Some(self.kill_at.map_or(deadline, |earlier| earlier.min(deadline)));
    }

    pub fn kill_if_due(&mut self) {
        if self.kill_at.is_some_and(|deadline| Instant::now() >= deadline) {
            processes::signal(&processes::descendants(&[std::process::id()]), Signal::SIGKILL);
            self.kill_at = Some(Instant::now() + KILL_INTERVAL);
        }
    }
}

fn describe_death(signal: i32) -> String {
    format!("killed by {}", Signal::try_from(signal).map_or(format!("signal {signal}"), |name| name.to_string()))
}
