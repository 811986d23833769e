//! A task's time limit, and the warning before it.

use std::time::{Duration, Instant};

use neap_common::warning::Warning;
use nix::sys::signal::Signal;

use crate::processes;

pub struct Clock {
    began: Instant,
    limit: Option<Duration>,
    warning: Option<Warning>,
    has_warned: bool,
}

impl Clock {
    pub fn start(limit: Option<Duration>, warning: Option<Warning>) -> Self {
        Self { began: Instant::now(), limit, warning, has_warned: false }
    }

    /// A longer limit has a warning of its own.
    pub fn set_limit(&mut self, limit: Duration) {
        self.has_warned &= self.limit >= Some(limit);
        self.limit = Some(limit);
    }

    fn end(&self) -> Option<Instant> {
        self.began.checked_add(self.limit?)
    }

    fn warn_at(&self) -> Option<Instant> {
        let warning = self.warning.as_ref().filter(|_| !self.has_warned)?;
        self.began.checked_add(self.limit?.saturating_sub(warning.before))
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.warn_at().or(self.end())
    }

    /// Only processes that handle the signal get it. It would kill the others, such as the shell around the trainer.
    pub fn warn_if_due(&mut self) {
        if self.warn_at().is_none_or(|at| Instant::now() < at) {
            return;
        }
        self.has_warned = true;
        if let Some(signal) = self.warning.as_ref().and_then(|warning| warning.signal.parse::<Signal>().ok()) {
            let mut listeners = processes::descendants(&[std::process::id()]);
            listeners.retain(|&pid| processes::catches(pid, signal));
            processes::signal(&listeners, signal);
        }
    }

    /// True once.
    pub fn has_run_out(&mut self) -> bool {
        let is_over = self.end().is_some_and(|end| Instant::now() >= end);
        self.limit.take_if(|_| is_over).is_some()
    }
}
