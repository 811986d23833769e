//! Resumes from a backup, in a cluster that may have moved on since the backup was taken.

use neap_spec::ids::{JobId, TaskId};
use neap_spec::units::Time;

use crate::decider::Decider;
use crate::state::{AfterStop, Event, Job, Phase, Restoration, Task, TaskPhase};

/// Ids are skipped so that one given out after the backup does not come to mean another job.
const JOB_IDS_SKIPPED: u64 = 1_000_000;

/// Starts a restore of the state as it was at `era` and `sequence` of the journal. Rounds wait until it is settled.
pub fn begin_restore(decider: &mut Decider, era: u64, sequence: u64, wall: Time) {
    let state = decider.state();
    let last = state.last_ids();
    // A backup taken before an earlier restore had settled knows of no more starts than that one, but may have more jobs.
    let (era, sequence) = state.restoration().map_or((era, sequence), |earlier| (earlier.era, earlier.sequence));
    let restoration = Restoration { era, sequence, last_job: JobId(last.job) };
    let skipped = if state.nodes().all().is_empty() { 0 } else { JOB_IDS_SKIPPED };
    // Nodes remember task ids, so none may be reused. The time in milliseconds exceeds any count of tasks, and differs
    // if one backup is restored twice.
    let last_task = TaskId(wall.0.max(last.task + JOB_IDS_SKIPPED));
    decider.emit(Event::Restored { restoration, last_job: JobId(last.job + skipped), last_task });
}

/// Ends a restore. Unless the backup `is_current`, training that was waiting in it is paused, since it may have run.
pub fn settle_restore(decider: &mut Decider, is_current: bool) {
    let state = decider.state();
    let Some(backup) = state.restoration() else { return };
    let is_unstarted = |task: &Task| task.phase == TaskPhase::Starting && task.unconfirmed;
    let was_waiting = |job: &&Job| match job.phase {
        _ if job.is_inference() => false,
        Phase::Gated | Phase::Waiting | Phase::Placed | Phase::Stopping(AfterStop::Requeue { .. }) => true,
        Phase::Started => state.tasks_of(job).any(is_unstarted),
        _ => false,
    };
    let jobs = state.jobs().range(..=backup.last_job).map(|(_, job)| &**job);
    let in_doubt: Vec<JobId> = jobs.filter(|_| !is_current).filter(was_waiting).map(|job| job.id).collect();
    if !in_doubt.is_empty() {
        decider.emit(Event::MarkedInDoubt { jobs: in_doubt.clone() });
    }
    decider.emit(Event::RestoreSettled { in_doubt });
}
