//! Sends `--signal`, and the signals that users ask for. By default only the processes that handle one get it, since it
//! would kill any others, such as the shell around a trainer.

use std::collections::BTreeSet;

use neap_protocol::step::stream::Order;
use neap_spec::program::{Program, SignalTarget};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::sessions::Table;
use crate::processes;

const SHELLS: [&str; 7] = ["sh", "bash", "dash", "zsh", "ksh", "ash", "busybox"];

#[derive(Clone, Copy)]
pub struct SignalSender {
    signal: Signal,
    to: SignalTarget,
    /// The job's script or command line sets a trap for the signal.
    is_trapped: bool,
}

impl SignalSender {
    pub fn of(program: &Program) -> Option<Self> {
        let signal: Signal = program.warning.as_ref()?.signal.parse().ok()?;
        Some(Self::new(program, signal, program.options.signal_to.unwrap_or(SignalTarget::Handlers)))
    }

    pub fn new(program: &Program, signal: Signal, to: SignalTarget) -> Self {
        let is_trapped = program.script.iter().chain(&program.command).any(|text| sets_trap(&text.lossy(), signal));
        Self { signal, to, is_trapped }
    }

    /// Sends the signal, and returns whether any process got it. It goes to each process, not to groups, which include
    /// others.
    pub fn send(self, table: &Table, step: Option<u32>) -> bool {
        let recipients = match self.to {
            SignalTarget::Steps => return table.steps.order(step, &Order::Signal(self.signal.to_string())),
            SignalTarget::Command => table.command.into_iter().collect(),
            SignalTarget::All => users_processes(),
            SignalTarget::Handlers => self.handlers(),
        };
        // It may have exited since it was found.
        recipients.iter().for_each(|&pid| _ = kill(Pid::from_raw(pid as i32), self.signal));
        !recipients.is_empty()
    }

    fn handlers(self) -> BTreeSet<u32> {
        let mut handlers = users_processes();
        handlers.retain(|&pid| processes::catches(pid, self.signal));
        if !self.is_trapped && handlers.iter().any(|&pid| !self.is_shell_that_would_exit(pid)) {
            handlers.retain(|&pid| !self.is_shell_that_would_exit(pid));
        }
        handlers
    }

    /// Whether the process is a shell whose handler may only exit. A shell always catches SIGINT, and bash with a trap
    /// on `EXIT` catches every fatal signal, runs the trap and dies.
    fn is_shell_that_would_exit(self, pid: u32) -> bool {
        let program = std::fs::read_link(format!("/proc/{pid}/exe")).unwrap_or_default();
        SHELLS.iter().any(|shell| program.ends_with(shell))
            && (self.signal == Signal::SIGINT || processes::catches(pid, Signal::SIGVTALRM))
    }
}

/// The task's processes, without neap's own: a step's client would pass the signal on, and so send it twice.
fn users_processes() -> BTreeSet<u32> {
    processes::own_descendants().into_iter().filter(|&pid| !processes::is_neap(pid)).collect()
}

fn sets_trap(text: &str, signal: Signal) -> bool {
    let names = [signal.as_str(), signal.as_str().trim_start_matches("SIG")];
    let code = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut words = code.flat_map(|line| line.split(|letter: char| !letter.is_ascii_alphanumeric()));
    words.any(|word| word == "trap") && words.any(|word| names.iter().any(|name| word.eq_ignore_ascii_case(name)))
}
