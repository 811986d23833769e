//! A task's time limit, and the warning before it.

use std::time::{Duration, Instant};

pub struct TimeLimit {
    began: Instant,
    limit: Option<Duration>,
    /// How long before the limit the job is warned.
    notice: Option<Duration>,
    has_warned: bool,
}

impl TimeLimit {
    pub fn start(began: Instant, limit: Option<Duration>, notice: Option<Duration>) -> Self {
        Self { began, limit, notice, has_warned: false }
    }

    /// Changes the limit. If it is extended, the job is warned again.
    pub fn set_limit(&mut self, limit: Duration) {
        self.has_warned &= self.limit >= Some(limit);
        self.limit = Some(limit);
    }

    fn end(&self) -> Option<Instant> {
        self.began.checked_add(self.limit?)
    }

    fn warn_at(&self) -> Option<Instant> {
        let notice = self.notice.filter(|_| !self.has_warned)?;
        self.began.checked_add(self.limit?.saturating_sub(notice))
    }

    pub fn next_alarm(&self) -> Option<Instant> {
        self.warn_at().or(self.end())
    }

    /// Whether the warning is due. This returns true once for each limit.
    pub fn is_time_to_warn(&mut self) -> bool {
        let is_due = self.warn_at().is_some_and(|at| Instant::now() >= at);
        self.has_warned |= is_due;
        is_due
    }

    /// Whether the limit has passed. This returns true only once.
    pub fn has_run_out(&mut self) -> bool {
        let is_over = self.end().is_some_and(|end| Instant::now() >= end);
        self.limit.take_if(|_| is_over).is_some()
    }
}
