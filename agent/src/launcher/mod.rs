//! Launchers: the ways to start a task's shim, and to confine it.
//!
//! To add one, write a module with a [`Launcher`], a [`TaskHandle`] and a [`Registration`], and list it in
//! [`LAUNCHERS`]. Code outside this folder never asks which launcher is in use, only what it can do.
//!
//! Both launchers keep a [`pool`] of shims, and send each one task after another over a socket. The job's command is
//! finally executed in `shim/exec/enter.rs`.

mod pool;
mod process;
mod systemd;

use std::collections::BTreeSet;
use std::fs::File;
use std::io;
use std::sync::Arc;

use anyhow::Result;
use futures_util::future::BoxFuture;
use neap_protocol::wire::Assignment;
use neap_spec::capability::Capabilities;
use neap_spec::ids::TaskId;

use crate::config::{Config, RunAs};
use crate::isolation::{Isolation, Protection};
use crate::store::{LauncherState, Store, TaskRecord};

/// Every launcher, in order of preference. A task gets the first that is available and has the capabilities it needs.
const LAUNCHERS: &[Registration] = &[systemd::REGISTRATION, process::REGISTRATION];

/// A way to start tasks on this node.
pub trait Launcher: Send + Sync {
    /// The job options that this launcher supports.
    fn capabilities(&self) -> Capabilities;

    fn enforces(&self, protection: Protection) -> bool;

    /// Returns the state to store in a new task's record. `devices` are the files of its GPUs.
    fn prepare(&self, assignment: &Assignment, devices: &[String]) -> LauncherState;

    /// Starts a shim for a task whose record is in the store.
    ///
    /// `fifo` is the shim's end of the control FIFO. Keep it open until the shim has one, or the task counts as ended.
    /// Call `on_start` once the job's command has started.
    fn launch(&self, record: &TaskRecord, fifo: File, on_start: OnStart) -> Launching;

    /// Tells the launcher that the journal has a task's exit.
    fn forget(&self, task: TaskId);
}

pub type OnStart = Box<dyn Fn() + Send>;
/// The rest of a launch. Its error is reported only if the shim turns out never to have run.
pub type Launching = BoxFuture<'static, Result<(), String>>;

/// A launched task. The handle comes from the task's record alone, so it works after a restart of the agent, even one
/// that has switched to another launcher.
pub trait TaskHandle: Send + Sync {
    /// Finds the task's processes after its shim has died. This may block.
    fn processes(&self) -> BTreeSet<u32>;

    /// Changes the CPUs that the task is confined to, if it is. The caller sets its threads' affinity afterwards.
    fn set_cpus(&self, cpus: &[usize]);
}

/// A launcher's two constructors.
struct Registration {
    /// Checks whether the launcher works on this node. An error keeps the agent from starting.
    probe: for<'a> fn(NodeInfo<'a>) -> BoxFuture<'a, Result<Availability>>,
    /// Returns a task's handle, or `None` if the state in its record is another launcher's.
    recover: fn(&Store, &TaskRecord) -> Option<Arc<dyn TaskHandle>>,
}

enum Availability {
    Available(Arc<dyn Launcher>),
    /// The reason follows "because" in the log.
    Unavailable(&'static str),
}

/// What a launcher is told of the node.
#[derive(Clone, Copy)]
pub struct NodeInfo<'a> {
    pub config: &'a Config,
    pub store: &'a Store,
    pub isolation: &'a Isolation,
    /// The memory that the node offers.
    pub memory: u64,
}

/// The launchers that are available on this node, in order of preference.
pub struct Launchers {
    available: Vec<Arc<dyn Launcher>>,
    /// The names of what the node does not enforce for an ordinary task, for its reports.
    pub unenforced: Vec<String>,
}

impl Launchers {
    pub async fn probe(node: NodeInfo<'_>) -> Result<Self> {
        let (mut available, mut fallback_reason) = (Vec::new(), None);
        for registration in LAUNCHERS {
            match (registration.probe)(node).await? {
                Availability::Available(launcher) => available.push(launcher),
                Availability::Unavailable(reason) if available.is_empty() => _ = fallback_reason.get_or_insert(reason),
                Availability::Unavailable(_) => {}
            }
        }
        let mut launchers = Self { available, unenforced: Vec::new() };
        let missing = Protection::ALL.into_iter().filter(|&each| !launchers.preferred().enforces(each));
        let users = (!node.isolation.switches_user).then_some("users");
        launchers.unenforced = users.into_iter().chain(missing.map(Protection::name)).map(str::to_owned).collect();
        let names = launchers.unenforced.join(", ");
        match (fallback_reason, node.config.run_as) {
            (Some(reason), RunAs::Agent) => tracing::info!("not enforced: {names}, because {reason}"),
            (Some(reason), RunAs::User) => tracing::warn!("not enforced: {names}, because {reason}"),
            (None, _) => {}
        }
        Ok(launchers)
    }

    /// The launcher of ordinary tasks.
    pub fn preferred(&self) -> &dyn Launcher {
        &**self.available.first().expect("a plain process is always available")
    }

    pub fn capabilities(&self) -> Capabilities {
        self.available.iter().map(|launcher| launcher.capabilities()).collect()
    }

    pub fn choose(&self, required: Capabilities) -> Option<&Arc<dyn Launcher>> {
        self.available.iter().find(|launcher| launcher.capabilities().contains(required))
    }

    pub fn forget(&self, task: TaskId) {
        self.available.iter().for_each(|launcher| launcher.forget(task));
    }
}

/// Returns the handle of a recorded task, from the launcher that prepared it.
pub fn recover(store: &Store, record: &TaskRecord) -> io::Result<Arc<dyn TaskHandle>> {
    let handle = LAUNCHERS.iter().find_map(|registration| (registration.recover)(store, record));
    handle.ok_or_else(|| io::Error::other("it was launched in a way that this neap does not know; upgrade neap"))
}

#[cfg(test)]
mod tests {
    use neap_protocol::codec;
    use neap_spec::program::Program;
    use serde_json::{Value, json};

    use super::*;

    /// Recovers a task from a record in format 2, where the launcher's state is called `unit`.
    fn recover_from(unit: Value) -> io::Result<Arc<dyn TaskHandle>> {
        let second = json!({"secs": 1, "nanos": 0});
        let record = json!({
            "format": 2, "journal": "j", "version": 1, "boot": "b", "output_cap": 1, "stuck_after": second,
            "lease": null, "user": null, "cpus": [], "unit": unit, "program": Program::default(),
            "scripts": {"prolog": null, "epilog": null, "limit": second, "node": "n1"},
            "assignment": {
                "task": 1, "job": 1, "attempt": 1, "role": {"replica": {"replica": 0, "port": 1}}, "gpus": [],
                "cores": 1, "memory": 0, "grace": second, "has_run": false, "user": "ann",
            },
        });
        recover(&Store::at("/nonexistent".into()), &codec::decode(&codec::encode(&record)).unwrap())
    }

    #[test]
    fn a_stored_task_is_recovered_unless_its_launcher_is_unknown() {
        let unit = json!({"name": "neap-job-1-task-1-a.service", "binary": "/bin/neap", "devices": [], "memory": 1});
        assert!(recover_from(unit).is_ok() && recover_from(Value::Null).is_ok());
        assert!(recover_from(json!({"from_a_later_release": 1})).is_err());
    }
}
