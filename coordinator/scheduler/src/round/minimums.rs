//! Which of a job's replicas are its minimum, and getting back those that it has lost.

use std::cmp::Reverse;

use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;

use crate::Scheduler;
use crate::event::{Event, Victim};
use crate::plan::{self, Plan, Request};
use crate::state::{Node, Task, TaskPhase};

impl Scheduler {
    /// Their quota was never released.
    pub(super) fn restore_lost_minimums(&mut self) {
        // For every job first, or one job's plan could take the surplus that is now another's minimum.
        for job in self.state.index.below_minimum.clone() {
            while self.state.jobs[&job].is_below_minimum()
                && let Some(task) = (self.fittest_surplus(job).into_iter())
                    .find(|task| self.state.may_join_minimum(&self.state.tasks[task], None))
            {
                self.emit(Event::Promoted { task });
            }
        }
        for job in self.state.index.below_minimum.clone() {
            while self.state.jobs[&job].is_below_minimum()
                && let Some(plan) =
                    plan::find(&self.state, &Request::replica(&self.state, &self.state.jobs[&job], Tier::Minimum))
            {
                self.place(job, Tier::Minimum, plan);
            }
        }
    }

    /// Replacements come last.
    fn fittest_surplus(&self, job: JobId) -> Vec<TaskId> {
        let state = &self.state;
        let mut surplus: Vec<&Task> = state.jobs[&job].surplus.iter().map(|task| &state.tasks[task]).collect();
        surplus.sort_by_key(|task| (state.is_replacement(task), Reverse(state.fitness(task))));
        surplus.into_iter().map(|task| task.id).collect()
    }

    /// Only surplus is ever a victim. So with the ready replicas as the minimum, a squeeze leaves that many ready.
    pub(super) fn make_fittest_the_minimum(&mut self, job: JobId) {
        let fitness = |scheduler: &Self, task: &TaskId| scheduler.state.fitness(&scheduler.state.tasks[task]);
        let unfit = self.state.jobs[&job].minimum.iter().filter(|task| fitness(self, task) < (true, true));
        let mut unfit: Vec<TaskId> = unfit.copied().collect();
        unfit.sort_by_key(|task| fitness(self, task));
        let fittest = if unfit.is_empty() { Vec::new() } else { self.fittest_surplus(job) };
        for (minimum, surplus) in unfit.into_iter().zip(fittest) {
            let task = &self.state.tasks[&surplus];
            if fitness(self, &surplus) <= fitness(self, &minimum) || self.state.is_replacement(task) {
                continue;
            }
            if self.state.may_join_minimum(task, self.state.tasks.get(&minimum)) {
                self.emit(Event::Swapped { minimum, surplus });
            } else {
                // The quota may come free without any event of this job's.
                self.replacing.insert(job);
            }
        }
    }

    /// Returns the replica to stop for `victim`: a less busy one of the minimum beside it, if there is one.
    pub(super) fn spare_if_busy(&mut self, victim: TaskId) -> TaskId {
        let (state, busy) = (&self.state, &self.state.tasks[&victim]);
        let node: &Node = &state.nodes[busy.node];
        let models =
            |task: &Task| task.resources.gpus.slots().map(|slot| &node.slots[slot].gpu.model).collect::<Vec<_>>();
        let is_its_equal = |task: &&Task| {
            (task.job, task.tier, &task.phase) == (busy.job, Tier::Minimum, &TaskPhase::Running)
                && state.fitness(task) == state.fitness(busy)
                && state.is_in_service(task)
                && models(task) == models(busy)
                && [task, busy].iter().all(|each| !state.jobs[&busy.job].model.is_paired(each.id))
        };
        let idler = state.tasks_on(busy.node).filter(|task| state.worth(task) < state.worth(busy)).filter(is_its_equal);
        let Some(idlest) = idler.min_by_key(|task| state.worth(task)).map(|task| task.id) else { return victim };
        self.emit(Event::Swapped { minimum: idlest, surplus: victim });
        idlest
    }

    pub(super) fn spare_busy_victims(&mut self, plan: &mut Plan) {
        for victim in &mut plan.victims {
            let Victim::Surplus(task) = victim else { continue };
            let spared = *task;
            *task = self.spare_if_busy(spared);
            let (from, to) = (&self.state.tasks[&spared], &self.state.tasks[task]);
            let moved = |slot| from.resources.gpus.slots().zip(to.resources.gpus.slots()).find(|&(old, _)| old == slot);
            for (_, gpus) in plan.seats.iter_mut().filter(|(node, _)| *node == from.node) {
                *gpus = gpus.slots().map(|slot| moved(slot).map_or(slot, |(_, new)| new)).collect();
            }
        }
    }
}
