//! Jobs in their shortest form, for programs that list thousands at a time.
//!
//! Jobs that asked for the same share one copy of the request, and a run of jobs that wait alike shares one row. Times
//! are numbers, and empty fields are left out.

use std::sync::Arc;

use neap_spec::array::Element;
use neap_spec::ids::{JobId, NodeName};
use neap_spec::is_default;
use neap_spec::job::{Dependency, JobKind};
use neap_spec::states::{EndReason, JobState};
use neap_spec::text::OsText;
use neap_spec::units::Time;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Hold, JobDetail, RequestView, StepView};

/// How many of the latest requests a job's is compared with. It bounds the cost of a list in which all differ.
pub const REQUESTS_COMPARED: usize = 16;

/// Some of a list's jobs, with the requests that they refer to.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobBatch {
    pub requests: Vec<Arc<SharedRequest>>,
    pub jobs: Vec<JobRow>,
}

impl JobBatch {
    /// It is here, and not generic, because a release build optimises this crate for speed and the coordinator for size.
    pub fn write_json(&self, json: &mut Vec<u8>) {
        serde_json::to_writer(json, self).expect("a batch is JSON");
    }
}

impl FromIterator<(Arc<SharedRequest>, JobRow)> for JobBatch {
    fn from_iter<Rows: IntoIterator<Item = (Arc<SharedRequest>, JobRow)>>(rows: Rows) -> Self {
        let Self { mut requests, mut jobs } = Self::default();
        for (request, mut row) in rows {
            let mut latest = requests.iter().enumerate().rev().take(REQUESTS_COMPARED);
            let known = latest.find(|(_, known)| Arc::ptr_eq(known, &request) || **known == request);
            row.request = known.map(|(at, _)| at).unwrap_or_else(|| {
                requests.push(request);
                requests.len() - 1
            });
            if !jobs.last_mut().is_some_and(|last| last.absorb(&mut row)) {
                jobs.push(row);
            }
        }
        Self { requests, jobs }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct SharedRequest {
    pub user: String,
    pub bank: String,
    pub kind: JobKind,
    /// Its `after` is empty: see each job's `awaits`.
    pub request: RequestView,
    /// For an element of an array that is not yet archived, the most elements that may run at once.
    pub array_limit: Option<u32>,
}

/// A job, or an element of an array. Times are milliseconds since 1970.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct JobRow {
    pub id: JobId,
    /// An index into the batch's `requests`.
    pub request: usize,
    pub name: String,
    pub state: JobState,
    pub submitted_ms: u64,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub element: Option<Element>,
    #[serde(default, skip_serializing_if = "is_default")]
    pub attempt: u32,
    /// The priority points of a held or queued job.
    #[serde(default, skip_serializing_if = "is_default")]
    pub priority: i64,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub holds: Vec<Hold>,
    /// The dependencies that are still open.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub awaits: Vec<Dependency>,
    /// The job is queued, and is the first to be tried or has reserved nodes.
    #[serde(default, skip_serializing_if = "is_default")]
    pub is_next: bool,
    /// The job is waiting, and cannot run until nodes are added.
    #[serde(default, skip_serializing_if = "is_default")]
    pub lacks_nodes: bool,
    /// Left out until the job is told to start, and while it waits to run again.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub run: Option<Box<RunView>>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub end: Option<Box<EndView>>,
    /// Only with `particulars=true`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub particulars: Option<Box<Particulars>>,
    /// The next jobs of the list, as far as their rows would differ from this one only in these three values.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub alike: Vec<Alike>,
}

/// A job's id, its `submitted_ms`, and its index if it is an element.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Alike(pub JobId, pub u64, pub Option<u32>);

/// A job's latest attempt.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct RunView {
    /// `null` until every task has been reported running.
    pub started_ms: Option<u64>,
    /// In order of rank.
    pub nodes: Vec<NodeName>,
    /// What the job has on all its nodes together.
    pub gpus: u64,
    pub cores: u64,
    pub memory_bytes: u64,
}

/// How a job finished. The fields are those of a job's full view.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct EndView {
    pub finished_ms: u64,
    pub reason: Option<EndReason>,
    pub exit_code: Option<i32>,
    pub exit_signal: Option<i32>,
    pub cancelled_by: Option<String>,
}

/// The parts of a job's detail that a list may need. Only its owner and administrators see its command and paths.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct Particulars {
    /// It is empty for an archived element, whose array has its command and paths.
    pub command: Option<Vec<OsText>>,
    pub directory: Option<OsText>,
    pub output: Option<OsText>,
    pub error: Option<OsText>,
    pub steps: Vec<StepView>,
}

impl Particulars {
    pub fn new(JobDetail { command, directory, output, error, steps, .. }: JobDetail, is_for_owner: bool) -> Self {
        if is_for_owner { Self { command, directory, output, error, steps } } else { Self { steps, ..Self::default() } }
    }
}

impl JobDetail {
    /// Returns the row of a finished job, without its particulars.
    pub fn finished_row(&self) -> (Arc<SharedRequest>, JobRow) {
        let (job, request) = (&self.job, &self.job.request);
        let milliseconds = |text: &String| Time::from_rfc3339(text).unwrap_or_default().0;
        let mut run = RunView {
            started_ms: job.started_at.as_ref().map(milliseconds),
            nodes: job.nodes.clone(),
            gpus: 0,
            cores: 0,
            memory_bytes: 0,
        };
        for task in self.last_ranks() {
            run.gpus += task.gpus.len() as u64;
            run.cores += task.whole_node.map_or(request.cores.into(), |node| node.cores);
            run.memory_bytes += task.whole_node.map_or(request.memory_bytes, |node| node.memory_bytes);
        }
        let end = |finished_at| EndView {
            finished_ms: milliseconds(finished_at),
            reason: job.end_reason,
            exit_code: job.exit_code,
            exit_signal: job.exit_signal,
            cancelled_by: job.cancelled_by.clone(),
        };
        let row = JobRow {
            element: job.element,
            attempt: job.attempt,
            run: (job.attempt > 0).then(|| run.into()),
            end: job.finished_at.as_ref().map(end).map(Box::new),
            ..JobRow::new(job.id, job.name.clone(), job.state, Time(milliseconds(&job.submitted_at)))
        };
        let request = RequestView { after: Vec::new(), ..request.clone() };
        let (user, bank) = (job.user.clone(), job.bank.clone());
        (SharedRequest { user, bank, kind: job.kind, request, array_limit: None }.into(), row)
    }
}

impl JobRow {
    /// A row with every optional field left out.
    pub fn new(id: JobId, name: String, state: JobState, submitted: Time) -> Self {
        Self {
            id,
            request: 0,
            name,
            state,
            submitted_ms: submitted.0,
            element: None,
            attempt: 0,
            priority: 0,
            holds: Vec::new(),
            awaits: Vec::new(),
            is_next: false,
            lacks_nodes: false,
            run: None,
            end: None,
            particulars: None,
            alike: Vec::new(),
        }
    }

    /// Returns this job's row, and then one for each job in `alike`.
    pub fn unfold(mut self) -> impl Iterator<Item = Self> {
        let (own, others) = (self.identity(), std::mem::take(&mut self.alike));
        [own].into_iter().chain(others).map(move |identity| {
            let mut row = self.clone();
            row.assume(identity);
            row
        })
    }

    /// Adds `next` to `alike`, if nothing but its identity differs. Returns whether it did.
    fn absorb(&mut self, next: &mut Self) -> bool {
        let (identity, others) = (next.identity(), std::mem::take(&mut self.alike));
        next.assume(self.identity());
        let is_alike = self == next;
        next.assume(identity);
        self.alike = others;
        self.alike.extend(is_alike.then_some(identity));
        is_alike
    }

    fn identity(&self) -> Alike {
        Alike(self.id, self.submitted_ms, self.element.map(|element| element.index))
    }

    fn assume(&mut self, Alike(id, submitted_ms, index): Alike) {
        (self.id, self.submitted_ms) = (id, submitted_ms);
        if let (Some(element), Some(index)) = (&mut self.element, index) {
            element.index = index;
        }
    }
}
