//! What a shim in a systemd unit keeps from one task to the next, so that confining a task starts no other program.

use std::cell::OnceCell;

use anyhow::Result;

use super::firewall::Firewall;
use super::task_cgroup::Subtree;

pub struct Unit {
    pub cgroups: Subtree,
    firewall: OnceCell<Firewall>,
}

impl Unit {
    pub fn enter() -> Result<Self> {
        Ok(Self { cgroups: Subtree::take()?, firewall: OnceCell::new() })
    }

    /// The unit's firewall, which the first call installs.
    pub fn firewall(&self) -> Result<&Firewall> {
        if let Some(firewall) = self.firewall.get() {
            return Ok(firewall);
        }
        Firewall::install(&self.cgroups).map(|new| self.firewall.get_or_init(|| new))
    }

    /// The prefix of a task's folder in `/tmp`. It names the unit, which removes its folders however the shim ends.
    pub fn tmp_prefix(unit: &str, tasks_prefix: &str) -> String {
        format!("{tasks_prefix}{unit}-")
    }
}
