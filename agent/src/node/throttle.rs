//! Decides when to send a report. Changes that the scheduler acts on go at once. Others wait, to share a report and a
//! journal append.

use std::time::Duration;

use neap_protocol::wire::{AgentId, HEARTBEAT, Report, TaskReport};
use tokio::time::Instant;

/// The delay for reporting that a task has appeared, started or been forgotten.
const PROGRESS_DELAY: Duration = Duration::from_millis(10);

pub struct ReportThrottle {
    last_sent: Option<Report>,
    due: Instant,
}

impl Default for ReportThrottle {
    /// The next report is due at once.
    fn default() -> Self {
        Self { last_sent: None, due: Instant::now() }
    }
}

impl ReportThrottle {
    pub fn due(&self) -> Instant {
        self.due
    }

    /// Whether to send the report now. If so, it is recorded as sent.
    pub fn should_send(&mut self, report: &Report) -> bool {
        let now = Instant::now();
        self.due =
            self.due.min(now + self.last_sent.as_ref().map_or(Duration::ZERO, |last| allowed_delay(report, last)));
        let is_due = now >= self.due;
        if is_due {
            let pause = if self.last_sent.is_some() { HEARTBEAT } else { first_pause(&report.stamp.agent) };
            (self.last_sent, self.due) = (Some(report.clone()), now + pause);
        }
        is_due
    }
}

/// All nodes answer a roll call at once. Each then waits for its own part of a heartbeat, so that they do not stay
/// in step.
fn first_pause(agent: &AgentId) -> Duration {
    HEARTBEAT.mul_f64(f64::from(crc32fast::hash(agent.folder.as_bytes())) / f64::from(u32::MAX))
}

/// How long the changes since the last report may wait. Use always changes, so it waits for the heartbeat.
fn allowed_delay(new: &Report, last: &Report) -> Duration {
    let is_urgent = |task: &TaskReport| {
        (!task.status.is_live() || task.health.is_some() || task.found_digest.is_some()) && !last.tasks.contains(task)
    };
    if (&new.hardware, &new.note, &new.unfit, new.leaving) != (&last.hardware, &last.note, &last.unfit, last.leaving) {
        Duration::ZERO
    } else if new.tasks == last.tasks {
        HEARTBEAT
    } else if new.tasks.iter().any(is_urgent) {
        Duration::ZERO
    } else {
        PROGRESS_DELAY
    }
}

#[cfg(test)]
mod tests {
    use neap_protocol::wire::TaskStatus;
    use neap_spec::exit::{Exit, ExitCause};
    use neap_spec::ids::TaskId;

    use super::*;

    #[test]
    fn exits_and_node_changes_are_sent_at_once_and_progress_waits_briefly() {
        let with = |status| Report {
            tasks: vec![TaskReport { task: TaskId(1), status, job: None, health: None, found_digest: None }],
            ..Report::default()
        };
        let (idle, running) = (Report::default(), with(TaskStatus::Running));
        let ended = with(TaskStatus::Ended(Exit::without_code(ExitCause::Stopped, "stopped")));
        assert_eq!(allowed_delay(&ended, &ended), HEARTBEAT);
        assert_eq!(allowed_delay(&running, &idle), PROGRESS_DELAY);
        assert_eq!(allowed_delay(&idle, &ended), PROGRESS_DELAY);
        assert_eq!(allowed_delay(&ended, &running), Duration::ZERO);
        assert_eq!(allowed_delay(&Report { leaving: true, ..running.clone() }, &running), Duration::ZERO);
    }

    #[test]
    fn heartbeats_are_spread_out_after_a_roll_call() {
        let mut tenths = [0; 10];
        for number in 0..1000 {
            let (mut throttle, mut report) = (ReportThrottle::default(), Report::default());
            report.stamp.agent.folder = format!("folder-{number}");
            assert!(throttle.should_send(&report));
            let pause = throttle.due() - Instant::now();
            tenths[(pause.div_duration_f64(HEARTBEAT) * 10.0) as usize] += 1;
        }
        assert!(tenths.iter().all(|count| (50..150).contains(count)), "{tenths:?}");
    }
}
