//! What keeps tasks apart: each one's user, CPUs, cgroup, firewall rules and private `/tmp`.

mod account;
pub mod cgroup;
pub mod core_sharing;
mod cpus;
pub mod device_filter;
mod firewall;
pub mod inherited;
pub mod private_tmp;
mod sandbox;
pub mod self_test;
pub mod task_cgroup;
mod unit;

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::mpsc;
use std::time::Duration;

pub use account::{Account, WantedUser};
use anyhow::{Result, ensure};
pub use cgroup::memory_in_use;
pub use cpus::Cpus;
use neap_protocol::wire::{Assignment, Commands, Role};
use neap_spec::units::format_duration;
use nix::unistd::{geteuid, gettid};
use private_tmp::TmpFolders;
pub use private_tmp::join as join_namespaces;
pub use sandbox::{Sandbox, SandboxPlan};
pub use task_cgroup::{CgroupPlan, TaskCgroup};
pub use unit::Unit;

use crate::config::{Config, RunAs};
use crate::shim::tunnel::TunnelPlan;
use crate::store::Store;

/// A kind of confinement that a launcher may enforce.
#[derive(Clone, Copy, PartialEq)]
pub enum Protection {
    /// A task can open only its own GPUs, which CUDA then numbers from 0.
    Gpus,
    Cores,
    Memory,
    /// Other users cannot connect to a task's ports.
    Ports,
    /// A task has a private `/tmp`, which is removed at its end.
    Tmp,
}

impl Protection {
    pub const ALL: [Self; 5] = [Self::Gpus, Self::Cores, Self::Memory, Self::Ports, Self::Tmp];

    /// The name in reports, and in the self-test's result.
    pub fn name(self) -> &'static str {
        match self {
            Self::Gpus => "GPUs",
            Self::Cores => "cores",
            Self::Memory => "memory",
            Self::Ports => "ports",
            Self::Tmp => "tmp",
        }
    }
}

/// The node's settings for isolation, whichever launcher is in use.
pub struct Isolation {
    pub run_as: RunAs,
    /// Whether each task runs as its own user.
    pub switches_user: bool,
    /// Why no launcher may confine tasks, if none may.
    pub why_unconfined: Option<&'static str>,
    pub cpus: Cpus,
    /// Keeps the cgroups and folders of two agents on one host apart.
    pub agent_tag: String,
    allow_root: bool,
    address: String,
}

impl Isolation {
    pub fn new(config: &Config, store: &Store, folder_id: &str) -> Result<Self> {
        let switches_user = config.run_as == RunAs::User && geteuid().is_root();
        if switches_user {
            check_only_root_writes(store)?;
        }
        let why_unconfined = match config.run_as {
            RunAs::Agent => Some("`run_as` is \"agent\""),
            RunAs::User if !switches_user => Some("the agent is not root, and so runs only its own account's jobs"),
            RunAs::User if !config.confine => Some("`confine` is false"),
            RunAs::User => None,
        };
        Ok(Self {
            run_as: config.run_as,
            switches_user,
            why_unconfined,
            cpus: Cpus::of_this_process(),
            agent_tag: folder_id.chars().take(8).collect(),
            allow_root: config.allow_root,
            address: config.address()?,
        })
    }

    pub fn tmp_folders(&self) -> TmpFolders {
        TmpFolders { agent: self.agent_tag.clone() }
    }

    /// Plans a task's sandbox, with the parts that its launcher `enforces`.
    pub fn plan_sandbox(
        &self,
        list: &Commands,
        assignment: &Assignment,
        enforces: impl Fn(Protection) -> bool,
    ) -> SandboxPlan {
        let guards_ports = enforces(Protection::Ports);
        let tunnel = match (&assignment.role, list.authority) {
            (&Role::Replica { spare_ports: Some([.., port]), .. }, Some(_)) if guards_ports => {
                let at = &list.position;
                Some(TunnelPlan { address: self.address.clone(), port, started_at: (at.era, at.sequence) })
            }
            _ => None,
        };
        let tmp_prefix = enforces(Protection::Tmp).then(|| self.tmp_folders().prefix(assignment.task));
        SandboxPlan { guards_ports, tunnel, tmp_prefix }
    }

    /// The user to switch to, or `None` to run the task as the agent's account.
    pub fn user(&self, assignment: &Assignment) -> Option<WantedUser> {
        (self.run_as == RunAs::User)
            .then(|| WantedUser { name: assignment.user.to_string(), allow_root: self.allow_root })
    }
}

/// Checks that only root can write the state folder, since a task's record tells a root shim what to run and as whom.
fn check_only_root_writes(store: &Store) -> Result<()> {
    for (folder, closed) in [(store.root().to_owned(), 0o022), (store.root().join("tasks"), 0o077)] {
        let (found, root) = (folder.metadata()?, store.root().display());
        ensure!(
            found.uid() == 0 && found.mode() & closed == 0,
            "{} is open to others than root; run `chown -R root: {root} && chmod -R go= {root}`",
            folder.display()
        );
    }
    Ok(())
}

/// Runs blocking work on a new thread, which is abandoned if it takes too long.
fn run_with_timeout<T: Send + 'static>(timeout: Duration, work: impl FnOnce() -> T + Send + 'static) -> io::Result<T> {
    let (sender, result) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(sender.send((work(), gettid()))))?;
    let late = |_| io::Error::other(format!("no answer in {}", format_duration(timeout)));
    let (done, id) = result.recv_timeout(timeout).map_err(late)?;
    // A shim forks quickly only while it has no other thread, and the kernel lists one for a moment after its end.
    let _ = thread.join();
    while Path::new(&format!("/proc/self/task/{id}")).exists() {
        std::thread::yield_now();
    }
    Ok(done)
}
