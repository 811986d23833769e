//! Each task's CPUs: its own, and those that it borrows as other tasks come and go.

use std::collections::BTreeSet;

use neap_protocol::wire::{Assignment, TaskStatus};

use super::machine::Machine;
use crate::config::RunAs;
use crate::isolation::core_sharing::{self, Allotments, Claim};

impl Machine {
    /// A new task's own, and those that it borrows at first.
    pub(super) fn choose_cpus(&self, assignment: &Assignment) -> (Vec<usize>, Vec<usize>) {
        if self.isolation.run_as != RunAs::User {
            return Default::default();
        }
        let (mut claims, near) = (self.claims(), self.near(&assignment.gpus));
        let taken: BTreeSet<usize> = claims.iter().flat_map(|claim| claim.own).copied().collect();
        let own = self.isolation.cpus.choose(assignment.cores as usize, &near, &taken);
        claims.push(Claim { own: &own, near: if assignment.borrows_cores { near } else { Vec::new() }, borrowed: &[] });
        let borrowed = self.lend(&claims).pop().unwrap_or_default();
        (own, borrowed)
    }

    /// Shares the unreserved cores out again, and has the tasks moved whose share has changed.
    pub fn share_cores(&mut self) {
        let mut allotments = Allotments::new();
        if self.tasks.pinnings().any(|(_, pinning)| pinning.borrowed.is_some()) {
            let loans: Vec<_> = self.tasks.pinnings().map(|(task, _)| task).zip(self.lend(&self.claims())).collect();
            loans.into_iter().for_each(|(task, loan)| self.tasks.set_borrowed(task, loan));
        }
        for (task, pinning) in self.tasks.pinnings() {
            // One that is still launching may have no unit or process to move yet.
            let is_running = self.tasks.known().get(&task).is_some_and(|known| known.status == TaskStatus::Running);
            if let Some(borrowed) = pinning.borrowed.as_ref().filter(|_| is_running) {
                let unit = pinning.unit.clone().filter(|_| self.isolation.enforces_cores());
                allotments.insert(task, ([&pinning.own[..], borrowed].concat(), unit));
            }
        }
        self.allotments.send_replace(allotments);
    }

    fn claims(&self) -> Vec<Claim<'_>> {
        let claims = self.tasks.pinnings().map(|(task, pinning)| Claim {
            own: &pinning.own,
            near: pinning.borrowed.iter().flat_map(|_| self.near(self.tasks.gpus_of(task))).collect(),
            borrowed: pinning.borrowed.as_deref().unwrap_or_default(),
        });
        claims.collect()
    }

    fn near(&self, gpus: &[String]) -> Vec<&[usize]> {
        gpus.iter().map(|gpu| self.discovery.usable(gpu, &self.tasks).map_or(&[][..], |seen| &seen.near_cpus)).collect()
    }

    fn lend(&self, claims: &[Claim]) -> Vec<Vec<usize>> {
        let (hardware, ..) = self.discovery.snapshot(&self.tasks);
        // While the driver is silent, only the borrowers' own GPUs are known.
        let gpus = hardware.gpus.map_or(0, |gpus| gpus.len()).max(claims.iter().map(|claim| claim.near.len()).sum());
        core_sharing::lend(&self.isolation.cpus, hardware.cores as usize, gpus, claims)
    }
}
