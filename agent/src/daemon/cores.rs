//! Assigns CPUs to tasks: those that each has reserved, and a share of the unreserved ones.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_protocol::wire::{Assignment, TaskStatus};
use neap_spec::ids::TaskId;
use tokio::sync::watch;

use super::machine::Machine;
use crate::config::RunAs;
use crate::isolation::Cpus;
use crate::isolation::core_sharing::{self, Claim};
use crate::launcher::TaskHandle;
use crate::processes;
use crate::store::Store;

impl Machine {
    /// Returns a new task's reserved CPUs, and the ones that it borrows at first.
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

    /// Redistributes the unreserved CPUs, and publishes the result for [`apply_allotments`].
    pub fn share_cores(&mut self) {
        let mut allotments = Allotments::new();
        if self.tasks.cpus_by_task().any(|(_, task_cpus)| task_cpus.borrowed.is_some()) {
            let loans: Vec<_> =
                self.tasks.cpus_by_task().map(|(task, _)| task).zip(self.lend(&self.claims())).collect();
            loans.into_iter().for_each(|(task, loan)| self.tasks.set_borrowed(task, loan));
        }
        for (task, task_cpus) in self.tasks.cpus_by_task() {
            // A task that is still launching may have no cgroup or process to move yet.
            let is_running = self.tasks.known().get(&task).is_some_and(|known| known.status == TaskStatus::Running);
            if let Some(borrowed) = task_cpus.borrowed.as_ref().filter(|_| is_running)
                && let Some(handle) = self.tasks.handle(task)
            {
                let (cpus, at_start) = ([&task_cpus.own[..], borrowed].concat(), task_cpus.at_start.clone());
                allotments.insert(task, Allotment { cpus, at_start, handle });
            }
        }
        self.allotments.send_replace(allotments);
    }

    fn claims(&self) -> Vec<Claim<'_>> {
        let claims = self.tasks.cpus_by_task().map(|(task, task_cpus)| Claim {
            own: &task_cpus.own,
            near: task_cpus.borrowed.iter().flat_map(|_| self.near(self.tasks.gpus_of(task))).collect(),
            borrowed: task_cpus.borrowed.as_deref().unwrap_or_default(),
        });
        claims.collect()
    }

    fn near(&self, gpus: &[String]) -> Vec<&[usize]> {
        gpus.iter().map(|gpu| self.discovery.usable(gpu, &self.tasks).map_or(&[][..], |seen| &seen.near_cpus)).collect()
    }

    fn lend(&self, claims: &[Claim]) -> Vec<Vec<usize>> {
        let (hardware, ..) = self.discovery.snapshot(&self.tasks);
        // While the driver does not answer, only the borrowers' own GPUs are known.
        let gpus = hardware.gpus.map_or(0, |gpus| gpus.len()).max(claims.iter().map(|claim| claim.near.len()).sum());
        core_sharing::lend(&self.isolation.cpus, hardware.cores as usize, gpus, claims)
    }
}

/// The CPUs of each running task that borrows.
pub type Allotments = BTreeMap<TaskId, Allotment>;

#[derive(Clone)]
pub struct Allotment {
    cpus: Vec<usize>,
    at_start: Vec<usize>,
    handle: Arc<dyn TaskHandle>,
}

/// Moves tasks to their CPUs whenever those change. Finding their threads is slow, so this is outside the agent's loop.
pub async fn apply_allotments(store: Store, mut wanted: watch::Receiver<Allotments>) {
    let mut done = Allotments::new();
    while wanted.changed().await.is_ok() {
        let next = wanted.borrow_and_update().clone();
        for (&task, Allotment { cpus, at_start, handle }) in &next {
            if done.get(&task).map_or(at_start, |had| &had.cpus) == cpus {
                continue;
            }
            let (store, cpus, handle) = (store.clone(), Cpus(cpus.clone()), handle.clone());
            let apply = move || {
                handle.set_cpus(&cpus.0);
                pin(task, &store, &cpus);
            };
            let _ = tokio::task::spawn_blocking(apply).await;
        }
        done = next;
    }
}

/// Pins all of a task's threads. The second pass catches threads started during the first.
fn pin(task: TaskId, store: &Store, cpus: &Cpus) {
    for _ in 0..2 {
        processes::of_task(task, store)
            .into_iter()
            .flat_map(processes::threads)
            .for_each(|thread| _ = cpus.pin(thread));
    }
}
