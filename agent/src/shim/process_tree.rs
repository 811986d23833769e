//! The task's process tree, which is all of the shim's descendants: reaping it and stopping it.

use std::os::unix::process::ExitStatusExt;
use std::time::{Duration, Instant};

use neap_spec::exit::{Exit, ExitCause};
use neap_spec::hardware::HostUse;
use nix::errno::Errno;
use nix::sys::signal::Signal;

use super::reaping::reap_one;
use crate::processes;

/// The grace for processes that the command leaves behind, such as a `tee`.
const LEFTOVER_GRACE: Duration = Duration::from_secs(2);
/// SIGKILL is repeated, since a process may fork between being found and being killed.
const KILL_INTERVAL: Duration = Duration::from_millis(50);
const MAX_KILL_INTERVAL: Duration = Duration::from_secs(2);
/// The longest that SIGTERM waits for the stop message to be written.
const MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);

pub const OUTLIVED_SIGKILL: &str = "one of its processes has outlived SIGKILL";

/// Why the processes are being stopped.
#[derive(Clone, Copy)]
pub enum Stop {
    /// The command has ended by itself.
    Leftovers,
    Commanded,
    TimeLimit,
    ShuttingDown,
    LeaseOver,
    HungUp,
}

impl Stop {
    fn exit(self, code: Option<i32>, death: Option<String>) -> Exit {
        let (cause, reason) = match self {
            Self::Leftovers => (ExitCause::Exited, None),
            Self::Commanded => (ExitCause::Stopped, None),
            Self::TimeLimit => (ExitCause::TimeLimit, None),
            Self::ShuttingDown => (ExitCause::Returned, Some("stopped, because the node was shutting down")),
            Self::LeaseOver => (ExitCause::Returned, Some("stopped, because the node had lost the coordinator")),
            Self::HungUp => (ExitCause::Stopped, Some("stopped, because its client had gone")),
        };
        Exit { message: reason.map(str::to_owned).or(death), ..Exit::new(cause, code) }
    }
}

pub struct ProcessTree {
    command: u32,
    stop: Stop,
    /// How the command itself ended.
    exit: Option<Exit>,
    has_ended: bool,
    /// What the processes that have been reaped used.
    used: HostUse,
    /// When to send SIGTERM, if it is delayed.
    terminate_at: Option<Instant>,
    kill_at: Option<Instant>,
    first_kill: Option<Instant>,
    /// The process that writes the stop message, and the time until which SIGTERM waits for it.
    messenger: Option<(u32, Instant)>,
    /// Each of these passes SIGTERM on to its descendants, which also get it from their step's client.
    pub step_daemons: Vec<u32>,
}

impl ProcessTree {
    pub fn new(command: u32) -> Self {
        let (exit, has_ended, terminate_at, kill_at, first_kill, messenger, step_daemons) = Default::default();
        let stop = Stop::Leftovers;
        let used = HostUse::default();
        Self { command, stop, exit, has_ended, used, terminate_at, kill_at, first_kill, messenger, step_daemons }
    }

    /// The task's exit as far as it is known, if its processes have survived SIGKILL for `after`.
    pub fn exit_if_stuck(&self, after: Duration) -> Option<Exit> {
        self.first_kill.filter(|first| first.elapsed() >= after.max(KILL_INTERVAL))?;
        let exit = self.exit.clone().unwrap_or_else(|| self.stop.exit(None, None));
        Some(Exit { message: Some(OUTLIVED_SIGKILL.to_owned()), ..exit })
    }

    pub fn next_signal(&self) -> Option<Instant> {
        let next = self.messenger.map(|(_, until)| until).or(self.terminate_at);
        next.into_iter().chain(self.kill_at).min()
    }

    /// Whether the task has been told to stop, or its command has ended.
    pub fn is_ending(&self) -> bool {
        self.kill_at.is_some() || self.has_ended
    }

    /// Reaps exited children, calling `reaped` for each. Returns the command's exit once all are gone.
    pub fn reap(&mut self, grace: Duration, mut reaped: impl FnMut(u32, Exit)) -> Option<Exit> {
        loop {
            match reap_one() {
                Ok(Some((pid, status, used))) => {
                    self.used = HostUse {
                        core_ms: self.used.core_ms + used.core_ms,
                        memory: self.used.memory.max(used.memory),
                    };
                    let signal = status.signal();
                    let code = status.code().or(signal.map(|signal| 128 + signal));
                    let exit = Exit { signal, ..self.stop.exit(code, signal.map(describe_death)) };
                    if pid == self.command {
                        (self.exit, self.has_ended) = (Some(exit.clone()), true);
                    }
                    self.messenger.take_if(|(messenger, _)| *messenger == pid);
                    reaped(pid, exit);
                }
                Err(Errno::EINTR) => {}
                Ok(None) => break,
                Err(_) => return self.exit.take().map(|exit| Exit { used: Some(self.used), ..exit }),
            }
        }
        if self.exit.is_some() && self.kill_at.is_none() {
            self.stop(Stop::Leftovers, grace.min(LEFTOVER_GRACE));
        }
        None
    }

    /// Lets the stop message go before whatever the job writes when it gets SIGTERM.
    pub fn wait_for_messenger(&mut self, pid: u32, grace: Duration) {
        self.messenger = Some((pid, Instant::now() + MESSAGE_TIMEOUT.min(grace / 4)));
    }

    pub fn stop(&mut self, stop: Stop, grace: Duration) {
        self.stop_after(stop, grace, Duration::ZERO);
    }

    /// Stops the task, sending SIGTERM after `notice`, which is part of the grace. The first stop sets the cause; a
    /// later one can only shorten the grace.
    pub fn stop_after(&mut self, stop: Stop, grace: Duration, notice: Duration) {
        let (now, latest) = (Instant::now(), grace - grace / 4);
        if self.kill_at.is_none() {
            (self.stop, self.terminate_at) = (stop, Some(now + notice.min(latest)));
        }
        self.terminate_at = self.terminate_at.map(|at| at.min(now + latest));
        self.kill_at = Some(self.kill_at.map_or(now + grace, |earlier| earlier.min(now + grace)));
        self.terminate_if_due();
    }

    /// Sends a delayed SIGTERM now.
    pub fn end_notice(&mut self) {
        self.terminate_at = self.terminate_at.map(|_| Instant::now());
    }

    fn terminate_if_due(&mut self) {
        let now = Instant::now();
        self.messenger.take_if(|(_, until)| now >= *until);
        if self.messenger.is_none() && self.terminate_at.take_if(|at| self.has_ended || now >= *at).is_some() {
            // Signal every process, since a wrapper script rarely forwards SIGTERM to the one that saves checkpoints.
            let everyone = processes::own_descendants();
            let in_steps =
                if self.step_daemons.is_empty() { [].into() } else { processes::descendants(&self.step_daemons) };
            processes::signal(&(&everyone - &in_steps), Signal::SIGTERM);
            processes::signal(&everyone, Signal::SIGCONT);
        }
    }

    pub fn signal_if_due(&mut self) {
        self.terminate_if_due();
        if self.kill_at.is_some_and(|deadline| Instant::now() >= deadline) {
            processes::signal(&processes::own_descendants(), Signal::SIGKILL);
            let so_far = self.first_kill.get_or_insert_with(Instant::now).elapsed();
            self.kill_at = Some(Instant::now() + (so_far / 4).clamp(KILL_INTERVAL, MAX_KILL_INTERVAL));
        }
    }
}

/// Whether the shim still has a child, such as a daemon that an epilog has left.
pub fn has_children() -> bool {
    reap_one().is_ok()
}

fn describe_death(signal: i32) -> String {
    format!("killed by {}", Signal::try_from(signal).map_or(format!("signal {signal}"), |name| name.to_string()))
}
