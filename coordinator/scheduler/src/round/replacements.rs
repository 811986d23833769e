//! Replaces replicas that are outdated, one at a time, and those on drained hardware, all at once.
//!
//! The new replica starts beside the old, as surplus, and the old one stops when the new one is up. Where there is
//! no room for that, an outdated replica makes way for its successor.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::Tier;
use neap_spec::units::format_duration;

use crate::Scheduler;
use crate::event::{Event, ServingEvent, Victim};
use crate::plan::{self, Plan};
use crate::state::{Job, LaunchId, Phase, State, Task, TaskPhase};

/// A replica of a job that never listens is taken to work once it has run for this long.
const WORKER_TRIAL: Duration = Duration::from_secs(5);

impl Scheduler {
    /// Comes before the passes, so that whatever they take from a job, its minimum is ready replicas.
    pub(super) fn finish_replacements(&mut self) {
        let mut jobs = std::mem::take(&mut self.state.touched.models);
        jobs.append(&mut self.replacing);
        for id in jobs {
            if self.state.jobs.get(&id).is_none_or(|job| job.phase != Phase::Started) {
                continue;
            }
            self.judge_candidate(id);
            for (new, old) in self.state.jobs[&id].model.replacing.clone() {
                self.hand_over(new, old);
            }
            self.shrink_to_maximum(id);
            let (state, job) = (&self.state, &self.state.jobs[&id]);
            if job.model.candidate().is_some() || state.replicas_of(job).any(|task| state.is_leaving(task)) {
                self.replacing.insert(id);
                let workers = state.replicas_of(job).filter(|task| state.is_worker(task));
                let trials = workers.filter_map(|task| Some(task.running_since? + WORKER_TRIAL));
                trials.filter(|&end| end > state.now).min().into_iter().for_each(|end| self.wake_by(end));
            }
        }
    }

    fn judge_candidate(&mut self, id: JobId) {
        let (state, job) = (&self.state, &self.state.jobs[&id]);
        let is_on_trial = |task: &&Task| Some(task.replica.version) == job.model.candidate();
        let Some(task) = state.replicas_of(job).find(is_on_trial) else { return };
        let limit = job.version(task.replica.version).1.startup_limit;
        match task.running_since.map(|since| since + limit) {
            _ if state.is_up(task) => self.emit(ServingEvent::Adopted { job: id }),
            Some(deadline) if deadline <= state.now => {
                let problem = task.replica.problem.as_deref().unwrap_or("it does not listen on $PORT");
                let (replica, limit) = (state.describe_task(task), format_duration(limit));
                self.abandon(id, &format!("{replica} was not ready within {limit} (--startup-limit): {problem}"));
            }
            Some(deadline) => self.wake_by(deadline),
            None => {}
        }
    }

    pub(crate) fn abandon(&mut self, job: JobId, problem: &str) {
        let model = &self.state.jobs[&job].model;
        let (new, old) = (model.latest + 1, model.version + 1);
        let reason = format!("version {new} never got ready, so version {old} stays; {problem}");
        self.emit(ServingEvent::Abandoned { job, reason });
    }

    fn hand_over(&mut self, new: TaskId, old: TaskId) {
        let state = &self.state;
        let (successor, predecessor) = (&state.tasks[&new], &state.tasks[&old]);
        let is_over_quota = predecessor.tier == Tier::Minimum && !state.may_join_minimum(successor, Some(predecessor));
        if state.is_leaving(successor) || !state.is_leaving(predecessor) || is_over_quota {
            self.emit(Event::Shrunk { task: new });
        } else if state.is_up(successor) {
            if (predecessor.tier, successor.tier) == (Tier::Minimum, Tier::Surplus) {
                self.emit(Event::Swapped { minimum: old, surplus: new });
            }
            self.emit(Event::Shrunk { task: old });
        }
    }

    pub(super) fn begin_replacements(&mut self) {
        // A job that the passes have changed is ranked again first, and the round comes back here.
        for id in &self.replacing - &self.state.touched.models {
            while let Some((old, Plan { seats, victims })) = self.next_replacement(&self.state.jobs[&id]) {
                let (launch, seat) = (LaunchId(self.state.last.launch + 1), self.seats(seats).remove(0));
                self.emit(ServingEvent::Replaced { old, launch, seat, victims });
            }
        }
    }

    fn next_replacement(&self, job: &Job) -> Option<(TaskId, Plan)> {
        let state = &self.state;
        if job.phase != Phase::Started {
            return None;
        }
        let is_unproven = |task: &Task| !state.is_outdated(task) && !state.is_up(task);
        let is_rolling = job.model.candidate().is_some()
            || state.replicas_of(job).any(|task| state.is_outdated(task) && state.is_up(task));
        if is_rolling && state.replicas_of(job).any(is_unproven) {
            return None;
        }
        let leaving = state.replicas_of(job).filter(|task| state.is_leaving(task) && !job.model.is_paired(task.id));
        let mut leaving: Vec<&Task> = leaving.collect();
        // An administrator is waiting for drained hardware. Otherwise, what is missed least goes first.
        leaving.sort_by_key(|task| {
            let (is_drained, is_minimum) = (state.is_on_drained(task), task.tier == Tier::Minimum);
            (!is_drained, is_minimum != is_drained, state.worth(task))
        });
        let mut beside = BTreeMap::new();
        let without_loss = leaving.iter().find_map(|old| {
            let mut beside = || {
                let plan = beside.entry((old.tier, state.models_barred_beside(old)));
                plan.or_insert_with_key(|(tier, barred)| self.room_beside(job, *tier, barred)).take()
            };
            let plan = match state.in_place_of(old) {
                Some(in_place) if !state.is_up(old) => Some(in_place),
                in_place => beside().or(in_place.filter(|_| state.can_spare(old))),
            };
            Some((old.id, plan?))
        });
        let with_loss = || leaving.iter().find_map(|old| Some((old.id, state.in_place_of(old)?)));
        without_loss.or_else(|| job.model.may_go_below_minimum.then(with_loss)?)
    }

    /// For a minimum replica this may stop other jobs' surplus. For surplus, it keeps clear of waiting training.
    pub(crate) fn room_beside(&self, job: &Job, tier: Tier, barred: &[String]) -> Option<Plan> {
        let (state, is_minimum) = (&self.state, tier == Tier::Minimum);
        let waiting = if is_minimum { Vec::new() } else { self.waiting_shapes() };
        plan::for_replacement(state, job, is_minimum, barred, &|node| is_minimum || !state.is_frozen(node, &waiting))
    }
}

impl State {
    /// The GPU models on which a replica could not take this one's place in the minimum, for their quotas.
    fn models_barred_beside(&self, old: &Task) -> Vec<String> {
        let spec = &self.jobs[&old.job].spec;
        let quotas = self.policy.model_quotas(&spec.association.bank).filter(|&(bank, model, quota)| {
            let added = u64::from(spec.shape.gpus) - self.gpus_of_model(old, model);
            old.tier == Tier::Minimum && added > 0 && self.model_quota_used(bank, model) + added > quota
        });
        quotas.map(|(_, model, _)| model.to_owned()).collect()
    }

    /// Whether a replica is known to work.
    pub(crate) fn is_up(&self, task: &Task) -> bool {
        self.is_ready(task) || task.phase == TaskPhase::Running && self.is_lasting_worker(task)
    }

    /// Whether it has been up at any time.
    pub(crate) fn has_worked(&self, task: &Task) -> bool {
        task.replica.was_ready || self.is_lasting_worker(task)
    }

    fn is_lasting_worker(&self, task: &Task) -> bool {
        self.is_worker(task) && task.running_since.is_some_and(|since| since + WORKER_TRIAL <= self.now)
    }

    /// Whether a job still has its minimum, and something to serve with, while this replica is replaced.
    pub(crate) fn can_spare(&self, task: &Task) -> bool {
        let has_another = || self.replicas_of(&self.jobs[&task.job]).any(|each| each.id != task.id && self.is_up(each));
        task.tier == Tier::Surplus && (!self.is_up(task) || has_another())
    }

    pub(crate) fn is_worker(&self, task: &Task) -> bool {
        let job = &self.jobs[&task.job];
        !job.model.has_listened && job.version(task.replica.version).1.path.is_none()
    }

    fn in_place_of(&self, old: &Task) -> Option<Plan> {
        let plan = || Plan { seats: vec![(old.node, old.resources.gpus)], victims: vec![Victim::Surplus(old.id)] };
        self.is_in_service(old).then(plan)
    }
}
