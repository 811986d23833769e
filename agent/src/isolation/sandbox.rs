//! A task's sandbox: its firewall rules, tunnel and namespaces. The agent plans it, and the shim builds it.

use std::io;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use neap_protocol::wire::Role;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::program::Program;
use serde::{Deserialize, Serialize};

use super::firewall::{Guard, Rules};
use super::private_tmp::{JobPaths, Namespaces, TmpFolder};
use super::{Account, Cpus, Unit, run_with_timeout};
use crate::shim::tunnel::{self, TunnelPlan};
use crate::store::{Store, TaskRecord, exit_cause_of};

/// The job's folder may be on a hung filesystem. The command should wait for that, since it can be stopped.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
const MOUNT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct SandboxPlan {
    pub guards_ports: bool,
    /// The replica's tunnel. Without one, its `$PORT` stays open for the gateways.
    pub tunnel: Option<TunnelPlan>,
    /// The prefix of the folder that becomes the task's `/tmp`. With `None` it uses the host's.
    pub tmp_prefix: Option<String>,
}

/// Keeps the task's firewall rules, and its namespaces for its commands to join.
#[derive(Default)]
pub struct Sandbox<'a> {
    guard: Option<Guard<'a>>,
    namespaces: Option<Namespaces>,
}

impl<'a> Sandbox<'a> {
    /// Builds the sandbox, whose tunnel lasts until the shim exits. A failure keeps the task from starting.
    pub fn build(
        unit: &'a Unit,
        store: &Store,
        record: &TaskRecord,
        program: &Program,
        account: &Account,
    ) -> Result<Self, Exit> {
        let SandboxPlan { guards_ports, tmp_prefix, .. } = &record.sandbox;
        let guard = guards_ports.then(|| guard_ports(unit, store, record, account.uid)).transpose();
        let guard = guard.map_err(|error| {
            let cause = error.downcast_ref().map_or(ExitCause::NodeFault, exit_cause_of);
            Exit::without_code(cause, format!("cannot guard its ports: {error:#}"))
        })?;
        let Some(prefix) = tmp_prefix else { return Ok(Self { guard, namespaces: None }) };
        let (prefix, job_paths) =
            (Unit::tmp_prefix(&unit.cgroups.unit, prefix), JobPaths::of(program, account.uid, account.gid));
        match create_namespaces(prefix, job_paths) {
            Ok(Ok(namespaces)) => Ok(Self { guard, namespaces: Some(namespaces) }),
            Ok(Err(error)) => {
                Err(Exit::without_code(exit_cause_of(&error), format!("cannot give it a /tmp of its own: {error}")))
            }
            // A user can cause this, so it must not count as a fault of the node.
            Err(_) => Err(Exit::without_code(
                ExitCause::LaunchFailed,
                "a path that it names under /tmp or /dev/shm does not answer; check what is mounted there",
            )),
        }
    }

    pub fn namespaces(&self) -> Vec<PathBuf> {
        self.namespaces.as_ref().map(Namespaces::paths).unwrap_or_default()
    }

    /// Frees the task's ports and `/dev/shm`. Its `/tmp` may take long to remove, so that is left to the caller.
    pub fn close(self) -> Option<TmpFolder> {
        drop(self.guard);
        self.namespaces?.folder
    }
}

/// The outer error is a timeout. One thread does both steps, since starting a thread costs as much as either.
fn create_namespaces(prefix: String, job_paths: JobPaths) -> io::Result<io::Result<Namespaces>> {
    let (began, first_try) = (Instant::now(), (prefix.clone(), job_paths.clone()));
    let with_links = run_with_timeout(RESOLVE_TIMEOUT, move || {
        let resolved = first_try.1.resolved();
        (began.elapsed() < RESOLVE_TIMEOUT).then(|| Namespaces::create(&first_try.0, &resolved))
    });
    with_links
        .ok()
        .flatten()
        .map_or_else(|| run_with_timeout(MOUNT_TIMEOUT, move || Namespaces::create(&prefix, &job_paths)), Ok)
}

fn guard_ports<'a>(unit: &'a Unit, store: &Store, record: &TaskRecord, uid: u32) -> Result<Guard<'a>> {
    let mut rules = Rules { uid, closed_port: None, peers_port: None, open_port: None, admits_other_hosts: true };
    match (&record.assignment.role, &record.sandbox.tunnel) {
        (&Role::Rank { rank: 0, nodes: 1, master_port, .. }, _) => rules.closed_port = Some(master_port),
        (&Role::Rank { rank: 0, master_port, .. }, _) => rules.peers_port = Some(master_port),
        (Role::Rank { .. }, _) => {}
        (&Role::Replica { port, .. }, None) => (rules.open_port, rules.admits_other_hosts) = (Some(port), false),
        (&Role::Replica { port, .. }, Some(plan)) => {
            // The tunnel works for the replica, so it keeps off other tasks' CPUs. This fails if the task has none.
            let _ = Cpus(record.cpus.clone()).pin_this_process();
            let tunnel = tunnel::open(store, plan, port).context("cannot open its tunnel")?;
            store.write_tunnel(record.assignment.task, &tunnel)?;
            (rules.open_port, rules.closed_port, rules.admits_other_hosts) = (Some(tunnel.port), Some(port), false);
        }
    }
    // The ranks of a replica reach each other on ports of their own choosing, as training's do.
    if let Role::Replica { part: Some(part), .. } = &record.assignment.role {
        (rules.admits_other_hosts, rules.peers_port) = (true, (part.rank == 0).then_some(part.master_port));
    }
    Ok(unit.firewall()?.guard(&rules)?)
}
