//! When a report is sent. What the scheduler acts on goes at once, and the rest waits to share a report and an append.

use std::time::Duration;

use neap_protocol::wire::{HEARTBEAT, Report, TaskReport};
use tokio::time::Instant;

/// For a task that has appeared, started or been forgotten.
const PROGRESS_WAITS: Duration = Duration::from_millis(10);

pub struct Pace {
    last_sent: Option<Report>,
    due: Instant,
}

impl Default for Pace {
    /// The next report is due at once.
    fn default() -> Self {
        Self { last_sent: None, due: Instant::now() }
    }
}

impl Pace {
    pub fn due(&self) -> Instant {
        self.due
    }

    /// Whether to send it. If so, it counts as sent.
    pub fn admits(&mut self, report: &Report) -> bool {
        let now = Instant::now();
        self.due = self.due.min(now + self.last_sent.as_ref().map_or(Duration::ZERO, |last| may_wait(report, last)));
        let is_due = now >= self.due;
        if is_due {
            (self.last_sent, self.due) = (Some(report.clone()), now + HEARTBEAT);
        }
        is_due
    }
}

/// Activity changes all the time, and waits for the heartbeat.
fn may_wait(new: &Report, last: &Report) -> Duration {
    let is_urgent = |task: &TaskReport| (!task.status.is_live() || task.health.is_some()) && !last.tasks.contains(task);
    if (&new.hardware, &new.note, &new.unfit, new.leaving) != (&last.hardware, &last.note, &last.unfit, last.leaving) {
        Duration::ZERO
    } else if new.tasks == last.tasks {
        HEARTBEAT
    } else if new.tasks.iter().any(is_urgent) {
        Duration::ZERO
    } else {
        PROGRESS_WAITS
    }
}

#[cfg(test)]
mod tests {
    use neap_protocol::wire::TaskStatus;
    use neap_spec::exit::{Exit, ExitCause};
    use neap_spec::ids::TaskId;

    use super::*;

    #[test]
    fn an_end_and_a_fault_go_at_once_and_progress_waits_briefly() {
        let with = |status| Report {
            tasks: vec![TaskReport { task: TaskId(1), status, job: None, health: None }],
            ..Report::default()
        };
        let (idle, running) = (Report::default(), with(TaskStatus::Running));
        let ended = with(TaskStatus::Ended(Exit::without_code(ExitCause::Stopped, "stopped")));
        assert_eq!(may_wait(&ended, &ended), HEARTBEAT);
        assert_eq!(may_wait(&running, &idle), PROGRESS_WAITS);
        assert_eq!(may_wait(&idle, &ended), PROGRESS_WAITS);
        assert_eq!(may_wait(&ended, &running), Duration::ZERO);
        assert_eq!(may_wait(&Report { leaving: true, ..running.clone() }, &running), Duration::ZERO);
    }
}
