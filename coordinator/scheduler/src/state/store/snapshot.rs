//! The state without what is derived from it. Loading rebuilds the rest through the usual bookkeeping.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use imbl::OrdMap;
use neap_policy::{BudgetId, Policy};
use neap_protocol::routes::GatewayName;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::names::Names;
use super::{State, edit_shared};
use crate::state::{
    Access, AdvanceReservation, Backlog, CallLog, Counters, Failures, Launch, LaunchId, Node, NodeId, Nodes, Outbox,
    Receipt, Reservation, Restoration, RunTimes, StoredJobs, Task, Usage,
};

/// The stored form of [`State`], whose fields define these. Add fields with defaults, and change no stored name.
#[derive(Serialize, Deserialize)]
pub struct Snapshot<Jobs = StoredJobs> {
    now: Time,
    clock_offset: i64,
    policy: Arc<Policy>,
    nodes: Vec<Arc<Node>>,
    associations: Vec<Association>,
    job_list: Jobs,
    /// The waiting jobs that are held. The others are queued or deferred.
    held: Vec<JobId>,
    tasks: OrdMap<TaskId, Task>,
    launches: BTreeMap<LaunchId, Launch>,
    receipts: VecDeque<(Time, Arc<Receipt>)>,
    restoration: Option<Restoration>,
    gateways: BTreeMap<GatewayName, String>,
    access: Access,
    /// The usage of each of `associations`, in the same order.
    usage: Vec<Arc<Usage>>,
    run_times: OrdMap<Arc<str>, RunTimes>,
    reservations: BTreeMap<JobId, Reservation>,
    planned_drains: BTreeMap<NodeId, Time>,
    #[serde(default)]
    replaced_policies: VecDeque<Arc<Policy>>,
    /// `None` in format 6, where the names are worked out from the finished jobs.
    #[serde(default)]
    names: Option<Names>,
    #[serde(default)]
    listed_names: Names,
    #[serde(default)]
    calls: CallLog,
    #[serde(default)]
    backlogs: OrdMap<Association, Vec<Backlog>>,
    #[serde(default)]
    failures: Failures,
    #[serde(default)]
    in_doubt: BTreeSet<JobId>,
    #[serde(default)]
    advance_reservations: BTreeMap<String, AdvanceReservation>,
    #[serde(default)]
    spent_budgets: BTreeSet<BudgetId>,
    #[serde(default)]
    outbox: Outbox,
    last: Counters,
}

impl State {
    /// Takes the state as it is now. This is quick, and the snapshot can then be encoded on another thread.
    pub fn snapshot(&self) -> Snapshot {
        let held = self.accounts.values().flat_map(|account| account.classes.values());
        Snapshot {
            now: self.now,
            clock_offset: self.clock_offset,
            policy: self.policy.clone(),
            nodes: self.nodes.all().to_vec(),
            associations: self.accounts.keys().cloned().collect(),
            job_list: StoredJobs { jobs: self.jobs.clone(), is_for_backup: false },
            held: held.flat_map(|class| class.held.subclasses().flatten()).map(|position| position.job).collect(),
            tasks: self.tasks.clone(),
            launches: self.launches.clone(),
            receipts: self.receipts.oldest_first.clone(),
            restoration: self.restoration,
            gateways: self.gateways.clone(),
            access: self.access.clone(),
            usage: self.accounts.values().map(|account| account.usage.clone()).collect(),
            run_times: self.run_times.clone(),
            reservations: self.reservations.clone(),
            planned_drains: self.planned_drains.clone(),
            replaced_policies: self.replaced_policies.clone(),
            names: Some(self.names.clone()),
            listed_names: self.listed_names.clone(),
            calls: self.calls.clone(),
            backlogs: self.backlogs.clone(),
            failures: self.failures.clone(),
            in_doubt: self.in_doubt.clone(),
            advance_reservations: self.advance_reservations.clone(),
            spent_budgets: self.spent_budgets.clone(),
            outbox: self.outbox.clone(),
            last: self.last.clone(),
        }
    }

    /// A snapshot in which finished jobs have only the variables that they chose. Unfinished jobs need all of theirs to
    /// run.
    pub fn snapshot_for_backup(&self) -> Snapshot {
        Snapshot { job_list: StoredJobs { jobs: self.jobs.clone(), is_for_backup: true }, ..self.snapshot() }
    }

    /// Rebuilds the state from a decoded snapshot, whose derived fields are empty.
    pub(crate) fn from_snapshot(snapshot: Snapshot) -> Self {
        let histories = snapshot.nodes.iter().map(|node| node.history.clone()).collect();
        let jobs = snapshot.job_list.jobs;
        let revisions: Vec<(JobId, u64)> = jobs.values().map(|job| (job.id, job.revision)).collect();
        let mut state = Self {
            now: snapshot.now,
            clock_offset: snapshot.clock_offset,
            policy: snapshot.policy,
            nodes: Nodes::with_indexes(snapshot.nodes),
            accounts: snapshot.associations.into_iter().map(|each| (each, Default::default())).collect(),
            launches: snapshot.launches,
            restoration: snapshot.restoration,
            gateways: snapshot.gateways,
            access: snapshot.access,
            run_times: snapshot.run_times,
            reservations: snapshot.reservations,
            planned_drains: snapshot.planned_drains,
            replaced_policies: snapshot.replaced_policies,
            listed_names: snapshot.listed_names,
            calls: snapshot.calls,
            backlogs: snapshot.backlogs,
            failures: snapshot.failures.indexed(),
            in_doubt: snapshot.in_doubt,
            advance_reservations: snapshot.advance_reservations,
            spent_budgets: snapshot.spent_budgets,
            outbox: snapshot.outbox,
            last: snapshot.last,
            ..Self::default()
        };
        state.nodes.set_sharing(state.policy.scheduling.gpu_sharing);
        for (_, mut job) in jobs {
            if !job.starts.is_empty() {
                Arc::make_mut(&mut job).vacant = (0..job.starts.len() as u32).collect();
            }
            state.add_job(job);
        }
        for (_, task) in snapshot.tasks {
            match task.stage() {
                Some(_) => state.add_task(task),
                None => drop(state.tasks.insert(task.id, task)),
            }
        }
        snapshot.held.into_iter().for_each(|job| state.hold_one(job));
        snapshot.receipts.into_iter().for_each(|(at, receipt)| state.receipts.add(receipt, at));
        // Adding the jobs and tasks above has changed revisions, usage and histories, so the stored ones are put back.
        revisions.into_iter().for_each(|(job, revision)| edit_shared(&mut state.jobs, job).revision = revision);
        state.accounts.values_mut().zip(snapshot.usage).for_each(|(account, usage)| account.usage = usage);
        state.nodes.set_histories(histories);
        match snapshot.names {
            Some(names) => state.names = names,
            None => state.index.finished.clone().into_iter().for_each(|(_, job)| state.keep_name(job)),
        }
        state
    }
}
