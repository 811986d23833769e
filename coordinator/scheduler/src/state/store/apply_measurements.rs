//! How measurements add to a job's consumption, and what it means for a job to be idle.

use std::sync::Arc;
use std::time::Duration;

use neap_spec::exit::{Exit, StopReason};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::notify::Occasion;
use neap_spec::states::{IdleStage, Milestone, Tier};
use neap_spec::units::Time;

use super::{State, edit_shared};
use crate::state::{AfterStop, Consumption, DailyUsage, Idleness, Measurement};

impl State {
    /// Like the timeline, this only describes the job, so it does not raise its revision.
    pub(super) fn note_measurement(&mut self, Measurement { task, length_ms, used, core_ms }: &Measurement) {
        let (now, mut used) = (self.wall_time(), *used);
        // After an outage, the first report of a task may be that of its end.
        let placed = Some(&self.jobs[&self.tasks[task].job]).filter(|job| !job.is_inference()).map(|job| job.placed_at);
        let since = self.tasks[task].running_since.filter(|&since| since < self.now()).or(placed);
        let first = since.map_or(now, |since| self.to_wall_clock(since));
        let task = self.tasks.get_mut(task).expect("events name known tasks");
        if let Some(core_ms) = *core_ms {
            let (at, before) = task.cores_measured.unwrap_or((first, 0));
            used.core_ms = core_ms.saturating_sub(before);
            used.held_ms = (now.since(at).as_millis() as u64).saturating_mul(task.resources.cores);
            task.cores_measured = Some((now, core_ms.max(before)));
        }
        let busy_surplus_gpu_ms = if task.tier == Tier::Surplus { used.busy_ms } else { 0 };
        let job = edit_shared(&mut self.jobs, task.job);
        job.profile.total.add(&used);
        if *length_ms > 0 {
            job.profile.add_to_curve(Time(now.0.saturating_sub(*length_ms)), now, &used);
        }
        let (association, element) = (job.association().clone(), job.spec.element);
        if let Some(array) = element.and_then(|element| self.jobs.get_mut(&element.array)).map(Arc::make_mut) {
            array.profile.total.add(&used);
        }
        if used.busy_ms > 0 || used.idle_ms > 0 {
            let (busy_gpu_ms, idle_gpu_ms) = (used.busy_ms, used.idle_ms);
            let figures = DailyUsage { busy_gpu_ms, idle_gpu_ms, busy_surplus_gpu_ms, ..DailyUsage::default() };
            self.note_today(&association, &figures);
        }
    }

    /// An exit has the task's exact processor time, which no sample has.
    pub(super) fn note_final_use(&mut self, task: TaskId, exit: &Exit) {
        if let Some(host) = exit.used {
            let used = Consumption { memory: host.memory, ..Consumption::default() };
            self.note_measurement(&Measurement { task, length_ms: 0, used, core_ms: Some(host.core_ms) });
        }
    }

    pub(super) fn set_idleness(&mut self, id: JobId, idleness: Option<Idleness>, detail: &str) {
        let (before, after) = (self.jobs[&id].idle.as_ref().map(|idle| idle.stage), idleness.map(|idle| idle.stage));
        self.edit_job(id, |job| job.idle = idleness.map(Box::new));
        if [before, after].contains(&Some(IdleStage::Demoted)) {
            for task in self.jobs[&id].tasks.clone() {
                self.edit_task(task, |task| task.is_demoted = after == Some(IdleStage::Demoted));
            }
        }
        let (milestone, summary) = match (before, after) {
            // A job that works in bursts would otherwise fill its history, and its owner's mailbox.
            (None, Some(IdleStage::Idle)) if !self.jobs[&id].has_idled => (Milestone::Idle, "is idle"),
            (_, Some(IdleStage::Warned)) => (Milestone::Warned, "is idle, and will become preemptible"),
            (_, Some(IdleStage::Demoted)) => (Milestone::Demoted, "is idle, and is now preemptible"),
            (Some(IdleStage::Warned | IdleStage::Demoted), _) => (Milestone::Working, "keeps its guarantee"),
            _ => return,
        };
        self.job_mut(id).has_idled = true;
        self.note_milestone(id, milestone, Some(detail.to_owned()));
        match milestone {
            Milestone::Idle => self.notify_if_asked(id, &[Occasion::Idle], milestone.word(), summary, detail),
            Milestone::Working if before == Some(IdleStage::Warned) => {}
            _ => self.notify_unasked(id, milestone.word(), summary, detail),
        }
    }

    /// Stops preemptible training. A demoted job never agreed to run twice, and would only idle again, so it is paused
    /// unless it has `--requeue`.
    pub(super) fn preempt(&mut self, id: JobId, cause: String) {
        let (job, now) = (&self.jobs[&id], self.now);
        let Some(idle) = job.idle.as_deref().filter(|_| job.is_demoted()) else {
            return self.stop_job(id, StopReason::Preempted, AfterStop::Requeue { message: Some(cause) });
        };
        let idle = neap_spec::units::format_seconds(now.since(idle.since.steady).max(Duration::from_secs(1)));
        let mut message = format!("{cause}, since its GPUs had been idle for {idle}");
        if job.spec.lease.is_some() || job.spec.timing.run_once {
            if job.spec.timing.run_once || !self.is_asked(id, Occasion::Preempt) {
                self.notify_unasked(id, Occasion::Preempt.word(), "was preempted", &message);
            }
            return self.stop_job(id, StopReason::Preempted, AfterStop::Requeue { message: Some(message) });
        }
        let label = job.spec.element.map_or(id.to_string(), |element| element.to_string());
        message += &format!("; `neap resume {label}` runs it again");
        self.stop_job(id, StopReason::Preempted, AfterStop::Pause);
        self.explain_last_milestone(id, &message);
        self.notify_unasked(id, Occasion::Preempt.word(), "was preempted, and is paused", &message);
        self.job_mut(id).message = Some(message);
    }
}
