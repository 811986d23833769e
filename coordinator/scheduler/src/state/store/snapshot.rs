//! The state without what is derived from it. Loading rebuilds the rest through the usual bookkeeping.

use std::borrow::Cow;
use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use neap_policy::{BudgetId, Policy};
use neap_protocol::routes::GatewayName;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::State;
use super::names::Names;
use crate::state::{
    Access, AdvanceReservation, Backlog, CallLog, Counters, Failures, Launch, LaunchId, Node, NodeId, Nodes, Outbox,
    Receipt, Reservation, Restoration, RunTimes, StoredJobs, Task, Usage,
};

/// The stored form of [`State`], whose fields define these. Add fields with defaults, and change no stored name.
#[derive(Serialize, Deserialize)]
pub struct Snapshot<'a, Jobs = StoredJobs<'a>> {
    now: Time,
    clock_offset: i64,
    policy: Cow<'a, Policy>,
    nodes: Cow<'a, [Node]>,
    associations: Vec<Association>,
    job_list: Jobs,
    /// The waiting jobs that are held. The others are queued.
    held: Vec<JobId>,
    tasks: Cow<'a, BTreeMap<TaskId, Task>>,
    launches: Cow<'a, BTreeMap<LaunchId, Launch>>,
    receipts: Cow<'a, VecDeque<(Time, Arc<Receipt>)>>,
    restoration: Option<Restoration>,
    gateways: BTreeMap<GatewayName, String>,
    access: Cow<'a, Access>,
    /// The usage of each of `associations`, in the same order.
    usage: Vec<Cow<'a, Usage>>,
    run_times: Cow<'a, BTreeMap<Arc<str>, RunTimes>>,
    reservations: BTreeMap<JobId, Reservation>,
    planned_drains: BTreeMap<NodeId, Time>,
    #[serde(default)]
    replaced_policies: Cow<'a, VecDeque<Policy>>,
    /// `None` in format 6, where the names are worked out from the finished jobs.
    #[serde(default)]
    names: Option<Cow<'a, Names>>,
    #[serde(default)]
    listed_names: Cow<'a, Names>,
    #[serde(default)]
    calls: Cow<'a, CallLog>,
    #[serde(default)]
    backlogs: Vec<(Association, Vec<Backlog>)>,
    #[serde(default)]
    failures: Cow<'a, Failures>,
    #[serde(default)]
    in_doubt: Cow<'a, BTreeSet<JobId>>,
    #[serde(default)]
    advance_reservations: Cow<'a, BTreeMap<String, AdvanceReservation>>,
    #[serde(default)]
    spent_budgets: Cow<'a, BTreeSet<BudgetId>>,
    #[serde(default)]
    outbox: Cow<'a, Outbox>,
    last: Counters,
}

impl State {
    pub fn snapshot(&self) -> Snapshot<'_> {
        Snapshot {
            now: self.now,
            clock_offset: self.clock_offset,
            policy: Cow::Borrowed(&self.policy),
            nodes: Cow::Borrowed(self.nodes.all()),
            associations: self.accounts.keys().cloned().collect(),
            job_list: StoredJobs::Live(&self.jobs),
            held: self.held_jobs().collect(),
            tasks: Cow::Borrowed(&self.tasks),
            launches: Cow::Borrowed(&self.launches),
            receipts: Cow::Borrowed(&self.receipts.oldest_first),
            restoration: self.restoration,
            gateways: self.gateways.clone(),
            access: Cow::Borrowed(&self.access),
            usage: self.accounts.values().map(|account| Cow::Borrowed(&account.usage)).collect(),
            run_times: Cow::Borrowed(&self.run_times),
            reservations: self.reservations.clone(),
            planned_drains: self.planned_drains.clone(),
            replaced_policies: Cow::Borrowed(&self.replaced_policies),
            names: Some(Cow::Borrowed(&self.names)),
            listed_names: Cow::Borrowed(&self.listed_names),
            calls: Cow::Borrowed(&self.calls),
            backlogs: self.backlogs.clone().into_iter().collect(),
            failures: Cow::Borrowed(&self.failures),
            in_doubt: Cow::Borrowed(&self.in_doubt),
            advance_reservations: Cow::Borrowed(&self.advance_reservations),
            spent_budgets: Cow::Borrowed(&self.spent_budgets),
            outbox: Cow::Borrowed(&self.outbox),
            last: self.last.clone(),
        }
    }

    /// A snapshot in which finished jobs have only the variables that they chose. Unfinished jobs need all of theirs to
    /// run.
    pub fn snapshot_for_backup(&self) -> Snapshot<'_> {
        Snapshot { job_list: StoredJobs::ForBackup(&self.jobs), ..self.snapshot() }
    }

    /// Rebuilds the state from a decoded snapshot, whose derived fields are empty.
    pub(crate) fn from_snapshot(snapshot: Snapshot) -> Self {
        let histories = snapshot.nodes.iter().map(|node| node.history.clone()).collect();
        let jobs = snapshot.job_list.into_map();
        let revisions: Vec<u64> = jobs.values().map(|job| job.revision).collect();
        let mut state = Self {
            now: snapshot.now,
            clock_offset: snapshot.clock_offset,
            policy: snapshot.policy.into_owned(),
            nodes: Nodes::with_indexes(snapshot.nodes.into_owned()),
            accounts: snapshot.associations.into_iter().map(|each| (each, Default::default())).collect(),
            launches: snapshot.launches.into_owned(),
            restoration: snapshot.restoration,
            gateways: snapshot.gateways,
            access: snapshot.access.into_owned(),
            run_times: snapshot.run_times.into_owned(),
            reservations: snapshot.reservations,
            planned_drains: snapshot.planned_drains,
            replaced_policies: snapshot.replaced_policies.into_owned(),
            listed_names: snapshot.listed_names.into_owned(),
            calls: snapshot.calls.into_owned(),
            backlogs: snapshot.backlogs.into_iter().collect(),
            failures: snapshot.failures.into_owned().indexed(),
            in_doubt: snapshot.in_doubt.into_owned(),
            advance_reservations: snapshot.advance_reservations.into_owned(),
            spent_budgets: snapshot.spent_budgets.into_owned(),
            outbox: snapshot.outbox.into_owned(),
            last: snapshot.last,
            ..Self::default()
        };
        state.nodes.set_sharing(state.policy.scheduling.gpu_sharing);
        for mut job in jobs.into_values() {
            job.vacant = (0..job.starts.len() as u32).collect();
            state.add_job(job);
        }
        for task in snapshot.tasks.into_owned().into_values() {
            match task.stage() {
                Some(_) => state.add_task(task),
                None => drop(state.tasks.insert(task.id, task)),
            }
        }
        snapshot.held.into_iter().for_each(|job| state.hold_one(job));
        snapshot.receipts.into_owned().into_iter().for_each(|(at, receipt)| state.receipts.add(receipt, at));
        // Adding the jobs and tasks above has changed revisions, usage and histories, so the stored ones are put back.
        state.jobs.values_mut().zip(revisions).for_each(|(job, revision)| job.revision = revision);
        state.accounts.values_mut().zip(snapshot.usage).for_each(|(account, usage)| account.usage = usage.into_owned());
        state.nodes.set_histories(histories);
        match snapshot.names {
            Some(names) => state.names = names.into_owned(),
            None => state.index.finished.clone().into_iter().for_each(|(_, job)| state.keep_name(job)),
        }
        state
    }
}
