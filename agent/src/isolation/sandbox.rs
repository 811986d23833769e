//! What keeps a task apart from other users' programs: the agent's plan for it, and the shim's setting it up.

use std::path::PathBuf;
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result};
use neap_protocol::wire::Role;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::program::Program;
use serde::{Deserialize, Serialize};

use super::firewall::{Firewall, Rules};
use super::private_tmp::{Named, Namespaces};
use super::{Account, LiftedLimit};
use crate::shim::tunnel::{self, TunnelPlan};
use crate::store::{Store, TaskRecord, cause_of};

/// A job's folder may be on a filesystem that hangs. That is for its command to wait for, where it can be stopped.
const RESOLVE_TIMEOUT: Duration = Duration::from_secs(5);
const MOUNT_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Privacy {
    pub guards_ports: bool,
    /// A replica without one leaves its `$PORT` open, for the gateways.
    pub tunnel: Option<TunnelPlan>,
    /// The start of the name of the folder that is its `/tmp`. `None` leaves it the host's.
    pub tmp_prefix: Option<String>,
}

/// The task's namespaces, for as long as it has commands.
#[derive(Default)]
pub struct Enclosure(Option<Namespaces>);

impl Enclosure {
    /// The firewall and the tunnel last until the shim exits. A task that cannot have them does not start.
    pub fn build(store: &Store, record: &TaskRecord, program: &Program, account: &Account) -> Result<Self, Exit> {
        let Privacy { guards_ports, tmp_prefix, .. } = &record.privacy;
        if *guards_ports {
            let firewall = guard_ports(store, record, account.uid);
            // Closing it is slow, and would hold up the news of the task's end.
            std::mem::forget(firewall.map_err(|error| {
                let cause = error.downcast_ref().map_or(ExitCause::NodeFault, cause_of);
                Exit::without_code(cause, format!("cannot guard its ports: {error:#}"))
            })?);
        }
        let Some(prefix) = tmp_prefix.clone() else { return Ok(Self(None)) };
        let named = Named::by(program, account.uid, account.gid);
        let copy = named.clone();
        let named = on_own_thread(RESOLVE_TIMEOUT, || copy.resolved()).unwrap_or(named);
        match on_own_thread(MOUNT_TIMEOUT, move || Namespaces::create(&prefix, &named)) {
            Some(Ok(namespaces)) => Ok(Self(Some(namespaces))),
            Some(Err(error)) => {
                Err(Exit::without_code(cause_of(&error), format!("cannot give it a /tmp of its own: {error}")))
            }
            // A user can bring this about, and must not drain a node by it.
            None => Err(Exit::without_code(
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
    match (&record.assignment.role, &record.privacy.tunnel) {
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
    // Or a job could drain the node, by asking for too little memory for `nft`.
    let lifted = LiftedLimit::lift();
    let firewall = rules.install()?;
    lifted.map_or(Ok(()), LiftedLimit::restore)?;
    Ok(firewall)
}

/// `None` if it takes longer than that.
pub(super) fn on_own_thread<T: Send + 'static>(
    timeout: Duration,
    work: impl FnOnce() -> T + Send + 'static,
) -> Option<T> {
    let (sender, answer) = mpsc::channel();
    std::thread::Builder::new().spawn(move || drop(sender.send(work()))).ok()?;
    answer.recv_timeout(timeout).ok()
}
