//! Going on from a backup, in a cluster that may have moved on since it was taken.

use neap_protocol::wire::Position;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use crate::event::{Event, Fate};
use crate::state::{Job, Phase, Restoration, Task, TaskPhase};
use crate::{Scheduler, State};

/// So that an id which someone was given after the backup does not come to mean another job.
const JOB_IDS_SKIPPED: u64 = 1_000_000;

impl State {
    pub fn is_restoring(&self) -> bool {
        self.restoration.is_some()
    }

    /// Whether the backup being restored knows of what was started at this position.
    pub fn backup_covers(&self, start: &Position) -> bool {
        self.restoration.is_some_and(|backup| (start.era, start.sequence) <= (backup.era, backup.sequence))
    }
}

impl Scheduler {
    /// The state is as it was at `era` and `sequence` of the journal.
    pub fn begin_restore(&mut self, era: u64, sequence: u64, wall: Time) {
        let last = &self.state.last;
        let restoration = self.state.restoration.unwrap_or(Restoration { era, sequence, last_job: JobId(last.job) });
        let skipped = if self.state.nodes.all().is_empty() { 0 } else { JOB_IDS_SKIPPED };
        // Nodes remember task ids. Milliseconds outrun any count of tasks, and differ if one backup is restored twice.
        let last_task = TaskId(wall.0.max(last.task + JOB_IDS_SKIPPED));
        self.emit(Event::Restored { restoration, last_job: JobId(last.job + skipped), last_task });
    }

    /// Unless the backup `is_current`, training that was waiting in it may have run since, and must not run twice.
    pub fn settle_restore(&mut self, is_current: bool) {
        let Some(backup) = self.state.restoration else { return };
        let is_unstarted = |task: &Task| task.phase == TaskPhase::Starting && task.unconfirmed;
        let was_waiting = |job: &&Job| match job.phase {
            _ if job.range().is_some() => false,
            Phase::Gated | Phase::Waiting | Phase::Placed | Phase::Stopping(Fate::Requeue { .. }) => true,
            Phase::Started => self.state.tasks_of(job).any(is_unstarted),
            _ => false,
        };
        let jobs = self.state.jobs.range(..=backup.last_job).map(|(_, job)| &**job);
        let in_doubt: Vec<JobId> = jobs.filter(|_| !is_current).filter(was_waiting).map(|job| job.id).collect();
        if !in_doubt.is_empty() {
            self.emit(Event::Doubted { jobs: in_doubt.clone() });
        }
        self.emit(Event::RestoreSettled { in_doubt });
    }
}
