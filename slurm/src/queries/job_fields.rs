//! What Slurm's commands say about a job, worked out from neap's row.

use std::collections::BTreeSet;
use std::time::Duration;

use neap_protocol::api::{Hold, Particulars, RequestView};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::job::DependencyKind;
use neap_spec::output_file::{self, Names};
use neap_spec::program::RunOn;
use neap_spec::states::JobState;
use neap_spec::text::{OsText, printable};
use neap_spec::units::{Time, parse_duration};

use super::NO_QUEUE;
use super::jobs::{Job, format_indices};
use super::states::{self, State};
use super::tres::Tres;
use crate::hostlist;

/// The signal number that Slurm reports for a job that ran out of memory.
const OUT_OF_MEMORY_SIGNAL: i32 = 125;

impl Job {
    pub fn request(&self) -> &RequestView {
        &self.shared.request
    }

    pub fn state(&self) -> State {
        State::of(&self.row)
    }

    /// `7`, `7_3` or `7_[4-9%2]`.
    pub fn label(&self) -> String {
        match self.row.element {
            None => self.row.id.to_string(),
            Some(element) if self.folded.is_empty() => element.to_string(),
            Some(element) => format!("{}_[{}]", element.array, self.indices().unwrap_or_default()),
        }
    }

    /// An element's index, or those of the elements that it stands for.
    pub fn indices(&self) -> Option<String> {
        let index = self.row.element?.index;
        Some(match self.shared.array_limit {
            _ if self.folded.is_empty() => index.to_string(),
            Some(limit) => format!("{}%{limit}", format_indices(&self.folded)),
            None => format_indices(&self.folded),
        })
    }

    /// The id of its array, or else its own.
    pub fn array_id(&self) -> JobId {
        self.row.element.map_or(self.row.id, |element| element.array)
    }

    /// Its own id, or its array's if it stands for the elements that are waiting.
    pub fn raw_id(&self) -> JobId {
        if self.folded.is_empty() { self.row.id } else { self.array_id() }
    }

    pub fn partition(&self) -> &str {
        self.request().queue.as_deref().unwrap_or(NO_QUEUE)
    }

    /// In Slurm, a priority of 0 means that the job is held.
    pub fn priority(&self) -> u64 {
        if self.row.state == JobState::Paused { 0 } else { self.row.priority.max(1).unsigned_abs() }
    }

    pub fn nodes(&self) -> &[NodeName] {
        self.row.run.as_ref().map_or(&[], |run| &run.nodes)
    }

    /// Whether the job is on any of these nodes. An empty filter lets every job through.
    pub fn is_on_any(&self, filter: &BTreeSet<String>) -> bool {
        filter.is_empty() || self.nodes().iter().any(|node| filter.contains(node.as_str()))
    }

    pub fn node_list(&self) -> String {
        list_nodes(self.nodes())
    }

    pub fn requested(&self) -> Tres {
        let request = self.request();
        let nodes = u64::from(request.nodes.unwrap_or(1).saturating_mul(request.min_replicas.unwrap_or(1)));
        let [cores, gpus] = [request.cores, request.gpus].map(|each| nodes * u64::from(each));
        Tres { nodes, cores, gpus, memory: nodes.saturating_mul(request.memory_bytes) }
    }

    pub fn allocated(&self) -> Option<Tres> {
        let run = self.row.run.as_ref()?;
        Some(Tres { nodes: run.nodes.len() as u64, cores: run.cores, memory: run.memory_bytes, gpus: run.gpus })
    }

    /// What the job has, or until it starts, what it asks for.
    pub fn amounts(&self) -> Tres {
        self.allocated().unwrap_or_else(|| self.requested())
    }

    pub fn processes(&self) -> u64 {
        self.request().processes.map_or(self.requested().nodes, u64::from)
    }

    /// The fewest cores that a node must have. A number of tasks in all asks only for room for one of them.
    pub fn least_cores(&self) -> u32 {
        let request = self.request();
        match (request.totals.processes, request.totals.processes_per_node) {
            (Some(_), None) => request.cores_per_process.unwrap_or(1),
            _ => request.cores,
        }
    }

    /// The memory that was asked for on each node, where 0 is all of it.
    pub fn least_memory(&self) -> u64 {
        if self.request().totals.all_memory == Some(true) { 0 } else { self.request().memory_bytes }
    }

    pub fn time_limit(&self) -> Option<Duration> {
        parse_duration(self.request().time.as_ref()?).ok()
    }

    pub fn submitted(&self) -> Time {
        Time(self.row.submitted_ms)
    }

    pub fn begin(&self) -> Option<Time> {
        Time::from_rfc3339(self.request().begin.as_ref()?)
    }

    /// When the job could first have started. The end of a wait for other jobs is not recorded.
    pub fn eligible(&self) -> Option<Time> {
        let is_known = states::is_eligible(&self.row) || self.row.holds == [Hold::BeginTime];
        is_known.then(|| self.submitted().max(self.begin().unwrap_or_default()))
    }

    pub fn started(&self) -> Option<Time> {
        let started = self.row.run.as_ref()?.started_ms.map(Time);
        Some(started.or(self.finished()).unwrap_or_else(Time::now))
    }

    pub fn finished(&self) -> Option<Time> {
        self.row.end.as_ref().map(|end| Time(end.finished_ms))
    }

    /// When the job started, or should start, or with `--begin` may start.
    pub fn expected_start(&self) -> Option<Time> {
        self.started().or(self.estimate).or_else(|| self.begin().filter(|_| self.row.holds.contains(&Hold::BeginTime)))
    }

    /// When the job finished, or else when it reaches its time limit.
    pub fn expected_end(&self) -> Option<Time> {
        self.finished().or_else(|| Some(self.expected_start()? + self.time_limit()?))
    }

    pub fn elapsed(&self) -> Duration {
        self.started().map_or(Duration::ZERO, |start| elapsed(start, self.finished()))
    }

    pub fn time_left(&self) -> Option<Duration> {
        Some(self.time_limit()?.saturating_sub(self.elapsed()))
    }

    /// How long the job waited, or has waited, since it was submitted.
    pub fn waited(&self) -> Duration {
        elapsed(self.submitted(), self.started().or(self.finished()))
    }

    /// The exit code and the signal. Slurm gives neither for a job that it stopped.
    pub fn exit(&self) -> (i32, i32) {
        match (&self.row.end, self.state()) {
            (_, states::OUT_OF_MEMORY) => (0, OUT_OF_MEMORY_SIGNAL),
            (Some(end), states::FAILED) => {
                end.exit_signal.map_or((end.exit_code.unwrap_or(1), 0), |signal| (0, signal))
            }
            (_, states::NODE_FAIL) => (1, 0),
            _ => (0, 0),
        }
    }

    pub fn restarts(&self) -> u32 {
        self.row.attempt.saturating_sub(self.row.run.is_some().into())
    }

    /// The dependencies that are still open, like `afterok:7(unfulfilled)`.
    pub fn dependencies(&self) -> Option<String> {
        let word = |kind| match kind {
            DependencyKind::Success => "afterok",
            DependencyKind::Failure => "afternotok",
            DependencyKind::Any => "afterany",
            DependencyKind::Start => "after",
            DependencyKind::Each => "aftercorr",
        };
        let open = self.row.awaits.iter().map(|each| format!("{}:{}", word(each.on), each.job));
        let open = open.chain(self.row.holds.contains(&Hold::Singleton).then(|| "singleton".to_owned()));
        open.map(|each| each + "(unfulfilled)").reduce(|list, next| format!("{list},{next}"))
    }

    pub fn comment(&self) -> Option<String> {
        self.request().comment.as_deref().map(printable)
    }

    pub fn features(&self) -> Option<String> {
        let constraint = &self.request().constraint;
        (!constraint.is_empty()).then(|| constraint.join("&"))
    }

    /// Names a count of the job's GPUs, like `gres:gpu:h100:2`.
    fn gres(&self, count: Option<u32>) -> Option<String> {
        let model = self.request().gpu_model.as_ref().map(|model| format!("{}:", printable(model))).unwrap_or_default();
        count.filter(|&count| count > 0).map(|count| format!("gres:gpu:{model}{count}"))
    }

    pub fn gres_per_node(&self) -> Option<String> {
        let totals = self.request().totals;
        self.gres(Some(self.request().gpus).filter(|_| totals.total_gpus.or(totals.gpus_per_process).is_none()))
    }

    pub fn gres_per_job(&self) -> Option<String> {
        self.gres(self.request().totals.total_gpus)
    }

    pub fn gres_per_task(&self) -> Option<String> {
        self.gres(self.request().totals.gpus_per_process)
    }

    /// Whether the job runs a command of its own, and is not only an allocation for steps.
    pub fn is_batch(&self) -> bool {
        self.request().run_on != Some(RunOn::None)
    }

    pub fn over_subscribe(&self) -> &'static str {
        if self.request().exclusive { "NO" } else { "OK" }
    }

    fn particular(&self, get: fn(&Particulars) -> Option<&OsText>) -> Option<&OsText> {
        self.row.particulars.as_deref().and_then(get)
    }

    pub fn command(&self) -> Option<String> {
        let words = self.row.particulars.as_ref()?.command.as_ref()?;
        // sbatch gives a script's file by its whole path, and these words for a script that has no file.
        let has_no_file = matches!(&words[..], [word] if word.0 == b"wrap" || word.0 == b"sbatch");
        if has_no_file && self.request().run_on == Some(RunOn::First) {
            return None;
        }
        words.iter().map(|word| printable(&word.lossy())).reduce(|line, word| format!("{line} {word}"))
    }

    pub fn directory(&self) -> Option<String> {
        self.particular(|each| each.directory.as_ref()).map(|path| printable(&path.lossy()))
    }

    pub fn output(&self) -> Option<String> {
        self.path(self.particular(|each| each.output.as_ref())?)
    }

    pub fn error(&self) -> Option<String> {
        self.path(self.particular(|each| each.error.as_ref().or(each.output.as_ref()))?)
    }

    fn path(&self, pattern: &OsText) -> Option<String> {
        let (job, element, name) = (self.row.id, self.row.element, &self.row.name);
        let node = self.nodes().first().map_or("%N", NodeName::as_str);
        let path = output_file::expand(pattern, &Names { job, element, name, user: &self.shared.user, node, rank: 0 });
        let directory = self.particular(|each| each.directory.as_ref()).map(OsText::as_os_str).unwrap_or_default();
        Some(printable(&std::path::Path::new(directory).join(path.ok()?.as_os_str()).to_string_lossy()))
    }
}

pub fn list_nodes(nodes: &[NodeName]) -> String {
    hostlist::compress(nodes.iter().map(NodeName::as_str))
}

/// Counts whole seconds of the clock, so that it is the difference between the two times as they are printed.
pub fn elapsed(start: Time, end: Option<Time>) -> Duration {
    Duration::from_secs((end.unwrap_or_else(Time::now).0 / 1000).saturating_sub(start.0 / 1000))
}
