//! Stops surplus that a lower maximum, load or limit no longer allows.

use std::cmp::Reverse;

use neap_policy::Limit;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;

use crate::Scheduler;
use crate::event::{Event, Victim};
use crate::holds::Charge;
use crate::plan::{Ledger, sparing_order};
use crate::state::{Job, Level, Sign, Total};

impl Scheduler {
    /// After the unready, replicas leave the emptiest nodes first, so that whole nodes come free.
    pub(crate) fn shrink_to_maximum(&mut self, id: JobId) {
        self.make_fittest_the_minimum(id);
        let is_too_large =
            |job: &Job| job.minimum.len() + job.surplus.len() > job.ceiling() as usize + job.model.replacing.len();
        let (state, job) = (&self.state, &self.state.jobs[&id]);
        if !is_too_large(job) {
            return;
        }
        let mut replicas: Vec<TaskId> = job.surplus.iter().copied().collect();
        replicas.sort_by_cached_key(|id| {
            let task = &state.tasks[id];
            let room = |level| state.nodes[task.node].room(level).gpus.count();
            let is_out_of_service = !state.nodes[task.node].takes_tasks();
            let is_unready = !state.is_ready(task);
            let node_worth: u64 = state.tasks_on(task.node).map(|each| state.worth(each)).sum();
            let node = (room(Level::WithoutSurplus), room(Level::Unpromised), Reverse(node_worth), task.node);
            (
                state.is_replacement(task),
                Reverse((is_unready, is_out_of_service, node)),
                state.worth(task),
                Reverse(task.id),
            )
        });
        for task in replicas {
            if is_too_large(&self.state.jobs[&id]) {
                self.shrink(task);
            }
        }
    }

    fn shrink(&mut self, task: TaskId) {
        let task = self.spare_if_busy(task);
        self.emit(Event::Shrunk { task });
    }

    pub(super) fn shrink_to_limits(&mut self, association: &Association) {
        let state = &self.state;
        if state.accounts[association].with_surplus.is_empty() {
            return;
        }
        let mut ledger = Ledger::of_association(state, association);
        // Where other work alone is over a limit, the most that can be done is to have no surplus add to it.
        let floor = |each: Charge| state.tally(association, each.scope, Total::PromisedWithoutSurplus).used(each.limit);
        let ceilings: Vec<u64> = ledger.charges().map(|charge| charge.allowed.max(floor(charge))).collect();
        let fits = |ledger: &Ledger| ledger.charges().zip(&ceilings).all(|(charge, &most)| charge.in_use <= most);
        if fits(&ledger) {
            return;
        }
        let lacks_hosts = ledger.charges().any(|charge| charge.limit == Limit::Nodes && charge.in_use > charge.allowed);
        let mut leaving = sparing_order(state, state.surplus_of(association), lacks_hosts);
        leaving.iter().for_each(|&task| ledger.count(Victim::Surplus(task), Sign::Add));
        leaving.retain(|&task| {
            ledger.count(Victim::Surplus(task), Sign::Remove);
            let must_leave = !fits(&ledger);
            if must_leave {
                ledger.count(Victim::Surplus(task), Sign::Add);
            }
            must_leave
        });
        leaving.into_iter().for_each(|task| self.shrink(task));
    }
}
