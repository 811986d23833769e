//! Validating agents' reports, and checking the journal against what they say.

use std::time::Duration;

use neap_protocol::codec;
use neap_protocol::wire::{self, Position, Report, Stamp, TaskReport, TaskStatus, subject};
use neap_scheduler::{Readings, Scheduler, State, view};
use neap_spec::hardware::MAX_GPUS_PER_NODE;
use neap_spec::ids::NodeName;
use tokio::time::Instant;

use super::{Agents, LastReport, gpu_use};
use crate::journal::{Fault, Head};

/// Another agent with the same name is refused until the current one has been silent for this long.
const SUCCESSOR_DELAY: Duration = Duration::from_secs(5);

impl Agents {
    /// Validates a report and passes it to the scheduler. An error means that the node has seen entries that the
    /// journal lacks.
    pub fn receive(&mut self, subject: &str, body: &[u8], scheduler: &mut Scheduler, head: &Head) -> Result<(), Fault> {
        let Some((node, report)) = self.validate(subject, body, scheduler.state(), head)? else { return Ok(()) };
        let is_ours = report.journal.as_ref() == Some(&head.id);
        let (state, agent) = (scheduler.state(), &report.stamp.agent);
        // A power cut can make a node forget its last start.
        let is_same_boot = view::presence(state, &node).is_some_and(|node| node.agent.boot == agent.boot);
        if !is_ours || !is_same_boot || report.last_start.as_ref().is_some_and(|start| !state.backup_covers(start)) {
            self.restore_witnesses = None;
        }
        // Another journal's task ids mean nothing here, and its tasks hold resources that are not accounted for.
        let tasks = if is_ours { &report.tasks[..] } else { &[] };
        let has_foreign_tasks = !is_ours && report.tasks.iter().any(|task| task.status.is_live());
        let unfit = report.unfit.or(has_foreign_tasks.then(|| "it runs another journal's tasks".to_owned()));
        if let Some(latest) = self.last_reports.get(&node) {
            let readings = Readings { tasks, gpus: &latest.activity, host: &report.host_use };
            scheduler.node_measured(&node, &readings, self.idle_after);
        }
        let problem = unfit.as_deref().or(report.leaving.then_some("its agent is shutting down"));
        let strays = scheduler.node_reported(&node, agent, &report.hardware, problem, tasks);
        scheduler.set_absent(&node, report.leaving);
        let strays: Vec<&TaskReport> = tasks.iter().filter(|each| strays.contains(&each.task)).collect();
        let describe = |stray: &&TaskReport| {
            let (task, job) = (stray.task, stray.job.map(|job| format!(", of job {job},")).unwrap_or_default());
            format!(
                "task {task}{job} still runs, and the journal does not account for it; the node is back when it ends"
            )
        };
        if let Some(latest) = self.last_reports.get_mut(&node) {
            latest.unfit = unfit.or(strays.first().map(describe));
            latest.stray_jobs = strays.iter().filter_map(|stray| stray.job).collect();
        }
        Ok(())
    }

    /// Records a report without changing the scheduler. Returns the report if it is valid.
    pub fn validate(
        &mut self,
        subject: &str,
        body: &[u8],
        state: &State,
        head: &Head,
    ) -> Result<Option<(NodeName, Report)>, Fault> {
        let read = read_report(subject, body)
            .inspect_err(|problem| tracing::warn!("ignored a report on {subject:?}: {problem}"));
        let Ok((node, mut report)) = read else { return Ok(None) };
        if !self.is_from_current_agent(&node, &report.stamp, state) {
            return Ok(None);
        }
        if let Some(reason) = why_incompatible(&node, &report, state, head) {
            if self.incompatible.insert(node.clone()) {
                tracing::error!("{node} gets no commands: {reason}");
            }
            return Ok(None);
        }
        let continues = check_history(&node, &report, state, head)?;
        let is_ours = report.journal.as_ref() == Some(&head.id);
        let wanted = self.versions.get(&node).copied().unwrap_or(self.first_version);
        let is_current =
            report.position.as_ref().is_some_and(|own| own.era == head.history.era && own.sequence >= wanted);
        let has_ends = report.tasks.iter().any(|task| !task.status.is_live());
        if !is_ours || !is_current || has_ends || self.truncated.remove(&node) {
            self.behind.insert(node.clone());
        } else if state.has_leases(&node) || self.last_reports.get(&node).is_none_or(|last| last.unfit.is_some()) {
            self.renewing.insert(node.clone());
        }
        let (at, stamp, is_leaving, unfit) =
            (Instant::now(), report.stamp.clone(), report.leaving, report.unfit.clone());
        let (activity, note) = (std::mem::take(&mut report.activity), report.note.take());
        let launching = report.tasks.iter().filter(|each| is_ours && each.status == TaskStatus::Launching);
        let launching = launching.map(|each| each.task).collect();
        let earlier = self.last_reports.remove(&node).map(|latest| latest.samples).unwrap_or_default();
        let samples = gpu_use::sample(earlier, &activity, view::gpus_at_work(state, &node));
        self.last_reports.insert(
            node.clone(),
            LastReport {
                at,
                stamp,
                continues,
                is_leaving,
                unfit,
                stray_jobs: Vec::new(),
                launching,
                activity,
                samples,
                note,
                awaiting_driver: report.awaiting_driver,
            },
        );
        Ok(Some((node, report)))
    }

    /// Whether the report is from the node's current agent or its successor, and is no older than the last one.
    fn is_from_current_agent(&mut self, node: &NodeName, stamp: &Stamp, state: &State) -> bool {
        let Some(known) = view::presence(state, node) else { return true };
        let (incumbent, new, last) = (known.agent, &stamp.agent, self.last_reports.get(node));
        if (&new.folder, &new.boot) == (&incumbent.folder, &incumbent.boot) {
            let last = last.map(|last| &last.stamp).filter(|last| last.agent == *new);
            return new.started >= incumbent.started && last.is_none_or(|last| stamp.at >= last.at);
        }
        let is_still_there = !known.removed
            && last.map_or(known.has_tasks, |last| !last.is_leaving)
            && self.silence(node) < SUCCESSOR_DELAY;
        // Only an agent with the same state folder knows what became of the tasks.
        let is_other_folder = new.folder != incumbent.folder;
        let is_refused = is_still_there || is_other_folder && known.has_tasks;
        if is_refused && is_other_folder {
            if self.duplicate_names.insert(node.clone(), Instant::now()).is_none() {
                tracing::error!("two agents are called {node}; the second gets no commands");
            }
            // Send the commands, which are addressed to the first agent. That is how the second learns of the conflict.
            self.renewing.insert(node.clone());
        } else if !is_refused {
            self.duplicate_names.remove(node);
        }
        !is_refused
    }
}

/// Returns why the node can never follow this journal, when the journal is not at fault.
fn why_incompatible(node: &NodeName, report: &Report, state: &State, head: &Head) -> Option<&'static str> {
    let is_registered = view::presence(state, node).is_some_and(|node| !node.removed);
    let is_of_a_later_era = report.position.as_ref().is_some_and(|position| position.era > head.history.era);
    (report.journal.as_ref() == Some(&head.id) && is_of_a_later_era && !is_registered)
        .then_some("it follows another restore of this journal; stop its agent, and empty its state folder")
}

/// Returns how far this journal contains the entries of the leader that the node last obeyed.
fn check_history(node: &NodeName, report: &Report, state: &State, head: &Head) -> Result<Option<Position>, Fault> {
    let Some(journal) = &report.journal else { return Ok(None) };
    let is_original = head.history.era == 0;
    let ahead = |sequence| Fault::RolledBack(format!("{node} has acted on an entry {sequence} that it does not have"));
    match &report.position {
        _ if *journal != head.id && is_original && !state.has_had_jobs() => {
            Err(Fault::Empty(format!("it has never had a job, and {node} belongs to another journal")))
        }
        _ if *journal != head.id => Ok(None),
        Some(position) => head.history.last_shared(position).map(Some).ok_or_else(|| ahead(position.sequence)),
        None if is_original && report.version > head.history.decided => Err(ahead(report.version)),
        None => Ok(None),
    }
}

fn read_report(subject: &str, body: &[u8]) -> Result<(NodeName, Report), String> {
    let node = subject::reporter(subject)?;
    let report: Report = codec::decode_format(body, wire::FORMAT).map_err(|error| error.to_string())?;
    if report.hardware.gpus.as_ref().is_some_and(|gpus| gpus.len() > MAX_GPUS_PER_NODE) {
        return Err(format!("it has more than {MAX_GPUS_PER_NODE} GPUs"));
    }
    Ok((node, report))
}
