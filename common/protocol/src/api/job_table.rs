//! A job as a line of `neap jobs`. The coordinator serves these lines too, since they are a fifth the size of the JSON.

use std::borrow::Cow;
use std::time::Duration;

use neap_spec::amount::Amount;
use neap_spec::job::JobKind;
use neap_spec::states::{JobState, RolloutState};
use neap_spec::text::{counted, printable};
use neap_spec::units::{Time, format_seconds};

use super::JobView;

pub const JOB_HEADINGS: [&str; 11] =
    ["ID", "NAME", "USER", "BANK", "KIND", "STATE", "GPUS", "TIME", "LEFT", "NODES", "NOTE"];

impl JobView {
    /// Returns a cell for each of [`JOB_HEADINGS`], separated by tabs, with control characters escaped.
    pub fn table_line(&self, now: Time) -> String {
        let left = self.deadline.as_deref().and_then(Time::from_rfc3339).map(|deadline| deadline.since(now));
        let [time, left] =
            [self.run_time(now), left].map(|time| time.map_or(Cow::from("-"), |time| format_seconds(time).into()));
        let (label, gpus, nodes, note) = (self.label(), self.gpus_cell(), self.nodes_cell(), self.note());
        let (kind, state) = (self.kind_word(), self.state.word());
        let cells: [&str; 11] =
            [&label, &self.name, &self.user, &self.bank, kind, state, &gpus, &time, &left, &nodes, &note];
        let is_plain = |cell: &str| cell.bytes().all(|byte| matches!(byte, b' '..=b'~'));
        if cells.into_iter().all(is_plain) { cells.join("\t") } else { cells.map(printable).join("\t") }
    }

    pub fn kind_word(&self) -> &'static str {
        match self.kind {
            JobKind::Training if self.array.is_some() => "array",
            JobKind::Training if self.request.preemptible => "preemptible",
            JobKind::Training => "training",
            JobKind::Inference => "inference",
        }
    }

    fn gpus_cell(&self) -> String {
        let (request, each) = (&self.request, self.request.gpu_fraction.unwrap_or(Amount::ONE));
        let gpus = |tasks: Option<u32>| each.times(u64::from(tasks.unwrap_or(0)) * u64::from(request.gpus));
        match self.kind {
            JobKind::Training if self.array.is_some() => format!("{} ({} each)", self.gpus, gpus(request.nodes)),
            // Whole nodes may have more GPUs than were asked for.
            JobKind::Training => gpus(request.nodes).max(self.gpus).to_string(),
            JobKind::Inference => {
                let gpus = |replicas| gpus(replicas).times(request.nodes.unwrap_or(1).into());
                format!("{} ({}-{})", self.gpus, gpus(request.min_replicas), gpus(request.max_replicas))
            }
        }
    }

    fn nodes_cell(&self) -> Cow<'_, str> {
        match &self.nodes[..] {
            [] => "-".into(),
            [only] => only.as_str().into(),
            [first, others @ ..] => format!("{first}+{}", others.len()).into(),
        }
    }

    fn run_time(&self, now: Time) -> Option<Duration> {
        let end = match self.state {
            JobState::Running | JobState::Stopping => now,
            _ => Time::from_rfc3339(self.finished_at.as_ref()?)?,
        };
        Some(end.since(Time::from_rfc3339(self.started_at.as_ref()?)?))
    }

    fn note(&self) -> Cow<'_, str> {
        let note: Cow<str> = match self.state {
            JobState::Held => self.holds.iter().map(|hold| hold.word()).collect::<Vec<_>>().join(",").into(),
            JobState::Running if self.kind == JobKind::Inference => self.replicas_note().into(),
            JobState::Running if self.attempt > 1 => format!("attempt {}", self.attempt).into(),
            JobState::Queued => self.message.as_deref().unwrap_or("waiting for room").into(),
            JobState::Paused | JobState::Stopping | JobState::Succeeded | JobState::Failed | JobState::Cancelled => {
                self.message.as_deref().unwrap_or_default().into()
            }
            _ => "".into(),
        };
        match &self.array {
            Some(array) if self.state == JobState::Failed || note.is_empty() => {
                format!("[{}] {array}", array.indices).into()
            }
            Some(array) => format!("[{}] {array}; {note}", array.indices).into(),
            None => note,
        }
    }

    fn replicas_note(&self) -> String {
        let serving = self.serving.as_ref().map(|serving| {
            let rollout = serving.rollout.as_ref().filter(|rollout| rollout.state != RolloutState::Done);
            let rollout = rollout.map(|rollout| format!(", update {}", rollout.state)).unwrap_or_default();
            format!(", {} ready{rollout}", serving.ready_replicas)
        });
        let [min, max] = [self.request.min_replicas, self.request.max_replicas].map(Option::unwrap_or_default);
        format!("{} ({min}-{max}){}", counted(self.replicas, "replica"), serving.unwrap_or_default())
    }
}
