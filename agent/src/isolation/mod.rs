//! Who a task runs as, what holds it to its GPUs, cores and memory, and what keeps others from its ports and files.

mod account;
mod cgroup;
pub mod core_sharing;
mod cpus;
mod firewall;
pub mod private_tmp;
mod sandbox;
mod self_test;

use std::os::unix::fs::MetadataExt;

pub use account::{Account, WantedUser};
use anyhow::{Context, Result, ensure};
pub use cgroup::{LiftedLimit, OomCounter};
pub use cpus::Cpus;
use neap_protocol::wire::{Assignment, Commands, Role};
use nix::unistd::geteuid;
use private_tmp::Folders;
pub use private_tmp::join as join_namespaces;
pub use sandbox::{Enclosure, Privacy};
pub use self_test::look_around;

use crate::config::{Config, RunAs};
use crate::launcher::systemd::{self, Unit, UnitMaker};
use crate::shim::tunnel::TunnelPlan;
use crate::store::Store;

pub struct Isolation {
    pub run_as: RunAs,
    allow_root: bool,
    pub cpus: Cpus,
    units: Option<UnitMaker>,
    address: String,
    /// Among `users`, `GPUs`, `cores`, `memory`, `ports` and `tmp`.
    pub unenforced: Vec<String>,
}

impl Isolation {
    /// `memory` is what the node offers.
    pub async fn detect(config: &Config, store: &Store, folder_id: &str, memory: u64) -> Result<Self> {
        let switches_user = config.run_as == RunAs::User && geteuid().is_root();
        if switches_user {
            check_only_root_writes(store)?;
        }
        let obstacle = match config.run_as {
            RunAs::Agent => Some("`run_as` is \"agent\""),
            RunAs::User if !switches_user => Some("the agent is not root, and so runs only its own account's jobs"),
            RunAs::User if !config.confine => Some("`confine` is false"),
            RunAs::User if !systemd::has_systemd() => Some("this host does not run systemd"),
            RunAs::User => None,
        };
        let cpus = Cpus::of_this_process();
        let units = obstacle.is_none().then(|| UnitMaker::new(config, folder_id, memory)).transpose()?;
        let mut gaps = match &units {
            Some(units) => self_test::run(units, store, &cpus)
                .await
                .context("cannot start a systemd unit; mend that, or set `confine = false` to run tasks without")?,
            None => Vec::new(),
        };
        if let Some(obstacle) = obstacle {
            let all = ["users", "GPUs", "cores", "memory", "ports", "tmp"].into_iter().skip(switches_user.into());
            gaps.extend(all.map(|what| (what.to_owned(), obstacle.to_owned())));
        }
        if gaps.is_empty() {
            tracing::info!("tasks run as their users, each confined in a systemd unit");
        }
        for alike in gaps.chunk_by(|one, other| one.1 == other.1) {
            let (what, reason) = (Vec::from_iter(alike.iter().map(|(what, _)| &**what)).join(", "), &alike[0].1);
            match config.run_as {
                RunAs::Agent => tracing::info!("not enforced: {what}, because {reason}"),
                RunAs::User => tracing::warn!("not enforced: {what}, because {reason}"),
            }
        }
        let (address, unenforced) = (config.address()?, gaps.into_iter().map(|(what, _)| what).collect());
        let isolation = Self { run_as: config.run_as, allow_root: config.allow_root, cpus, units, address, unenforced };
        isolation.tmp_folders().inspect(|folders| folders.remove_stale(|task| store.is_live(task)));
        Ok(isolation)
    }

    fn enforces(&self, limit: &str) -> bool {
        self.unenforced.iter().all(|what| what != limit)
    }

    pub fn guards_ports(&self) -> bool {
        self.enforces("ports")
    }

    fn tmp_folders(&self) -> Option<Folders> {
        self.units.as_ref().filter(|_| self.enforces("tmp")).map(|units| Folders { agent: units.suffix.clone() })
    }

    pub fn privacy(&self, list: &Commands, assignment: &Assignment) -> Privacy {
        let tunnel = match (&assignment.role, list.authority) {
            (&Role::Replica { spare_ports: Some([.., port]), .. }, Some(_)) if self.guards_ports() => {
                Some(TunnelPlan {
                    address: self.address.clone(),
                    port,
                    started_at: (list.position.era, list.position.sequence),
                })
            }
            _ => None,
        };
        Privacy {
            guards_ports: self.guards_ports(),
            tunnel,
            tmp_prefix: self.tmp_folders().map(|folders| folders.prefix(assignment.task)),
        }
    }

    /// The user to switch to, or `None` to run the task as the agent's account.
    pub fn user(&self, assignment: &Assignment) -> Option<WantedUser> {
        (self.run_as == RunAs::User)
            .then(|| WantedUser { name: assignment.user.to_string(), allow_root: self.allow_root })
    }

    /// A task then sees only its own GPUs, and CUDA counts them from 0.
    pub fn filters_devices(&self) -> bool {
        self.enforces("GPUs")
    }

    pub fn enforces_cores(&self) -> bool {
        self.enforces("cores")
    }

    pub fn unit(&self, assignment: &Assignment, minors: &[u32]) -> Option<Unit> {
        self.units.as_ref().map(|units| units.unit_for(assignment, minors))
    }
}

/// A task's record tells a shim, which is root, what to run and as whom.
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
