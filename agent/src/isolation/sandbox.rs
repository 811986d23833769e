//! A task's sandbox: its firewall, tunnel and namespaces. The agent plans it, and the shim builds it.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_protocol::wire::Role;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::program::Program;
use serde::{Deserialize, Serialize};

use super::firewall::{Firewall, Rules};
use super::private_tmp::{JobPaths, Namespaces};
use super::{Account, LiftedLimit, run_with_timeout};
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

/// Keeps the task's namespaces alive, for its commands to join.
#[derive(Default)]
pub struct Sandbox(Option<Namespaces>);

impl Sandbox {
    /// Builds the sandbox, whose firewall and tunnel last until the shim exits. A failure keeps the task from starting.
    pub fn build(store: &Store, record: &TaskRecord, program: &Program, account: &Account) -> Result<Self, Exit> {
        let SandboxPlan { guards_ports, tmp_prefix, .. } = &record.sandbox;
        if *guards_ports {
            let firewall = guard_ports(store, record, account.uid);
            // Closing the firewall is slow, and would delay the report of the task's exit.
            std::mem::forget(firewall.map_err(|error| {
                let cause = error.downcast_ref().map_or(ExitCause::NodeFault, exit_cause_of);
                Exit::without_code(cause, format!("cannot guard its ports: {error:#}"))
            })?);
        }
        let Some(prefix) = tmp_prefix.clone() else { return Ok(Self(None)) };
        let job_paths = JobPaths::of(program, account.uid, account.gid);
        let copy = job_paths.clone();
        let job_paths = run_with_timeout(RESOLVE_TIMEOUT, || copy.resolved()).unwrap_or(job_paths);
        match run_with_timeout(MOUNT_TIMEOUT, move || Namespaces::create(&prefix, &job_paths)) {
            Ok(Ok(namespaces)) => Ok(Self(Some(namespaces))),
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
        self.0.as_ref().map(Namespaces::paths).unwrap_or_default()
    }
}

fn guard_ports(store: &Store, record: &TaskRecord, uid: u32) -> Result<Firewall> {
    let mut rules = Rules { uid, closed_port: None, peers_port: None, open_port: None, admits_other_hosts: true };
    match (&record.assignment.role, &record.sandbox.tunnel) {
        (&Role::Rank { rank: 0, nodes: 1, master_port, .. }, _) => rules.closed_port = Some(master_port),
        (&Role::Rank { rank: 0, master_port, .. }, _) => rules.peers_port = Some(master_port),
        (Role::Rank { .. }, _) => {}
        (&Role::Replica { port, .. }, None) => (rules.open_port, rules.admits_other_hosts) = (Some(port), false),
        (&Role::Replica { port, .. }, Some(plan)) => {
            let tunnel = tunnel::open(store, plan, port).context("cannot open its tunnel")?;
            store.write_tunnel(record.assignment.task, &tunnel)?;
            (rules.open_port, rules.closed_port, rules.admits_other_hosts) = (Some(tunnel.port), Some(port), false);
        }
    }
    // The ranks of a replica reach each other on ports of their own choosing, as training's do.
    if let Role::Replica { part: Some(part), .. } = &record.assignment.role {
        (rules.admits_other_hosts, rules.peers_port) = (true, (part.rank == 0).then_some(part.master_port));
    }
    // Otherwise a job could drain the node, by asking for too little memory to run `nft`.
    let lifted = LiftedLimit::lift();
    let firewall = rules.install()?;
    lifted.map_or(Ok(()), LiftedLimit::restore)?;
    Ok(firewall)
}
