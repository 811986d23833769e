//! How the events of inference change the state.

use std::mem;

use neap_protocol::wire::Health;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::states::{Milestone, Tier};

use super::{State, edit_shared};
use crate::state::{Allocation, LaunchId, ModelVersion, NodeId, Replica, ServingEvent, TaskPhase, Turn, Victim};

impl State {
    pub(super) fn apply_serving(&mut self, event: &ServingEvent) {
        match event {
            ServingEvent::GatewaySeen { gateway, url } => _ = self.gateways.insert(gateway.clone(), url.clone()),
            ServingEvent::GatewayGone { gateway } => _ = self.gateways.remove(gateway),
            ServingEvent::Probed { task, health } => self.note_health(*task, health),
            ServingEvent::DrainEnded { task } => self.edit_replica(*task, |task| task.replica.drain_until = None),
            ServingEvent::DrainOverdue { task } => self.cut_drain_short(*task),
            ServingEvent::Wanted { job, replicas } => self.edit_job(*job, |job| job.model.wanted = Some(*replicas)),
            ServingEvent::Updated { job, spec, candidate, below_minimum } => {
                self.edit_held_job(*job, |job| job.spec.clone_from(spec));
                if let Some(candidate) = candidate {
                    self.propose(*job, candidate, *below_minimum);
                }
                let version = candidate.as_ref().map(|_| format!("version {}", self.jobs[job].model.latest + 1));
                self.note_milestone(*job, Milestone::Changed, Some(version.unwrap_or("its settings".to_owned())));
                self.note_size(*job);
            }
            ServingEvent::Adopted { job } => {
                let model = &self.jobs[job].model;
                let fallbacks =
                    model.fallbacks.first().copied().into_iter().chain(model.has_listened.then_some(model.version));
                self.switch_version(*job, model.latest, fallbacks.collect());
            }
            ServingEvent::Proven { job } => self.job_mut(*job).model.fallbacks.clear(),
            ServingEvent::Reverted { job, reason } => {
                self.edit_held_job(*job, |job| job.model.failure = Some(reason.clone()));
                let mut fallbacks = self.jobs[job].model.fallbacks.clone();
                let version = fallbacks.pop().expect("it is on probation");
                self.switch_version(*job, version, fallbacks);
                self.job_mut(*job).message = Some(reason.clone());
                self.note_milestone(*job, Milestone::Changed, Some(reason.clone()));
            }
            ServingEvent::AbilityFound { job, can_continue } => {
                self.job_mut(*job).model.can_continue = Some(*can_continue)
            }
            ServingEvent::Sickened { task, problem } => {
                self.edit_task(*task, |task| {
                    (task.replica.is_sick, task.replica.is_ready, task.replica.problem) =
                        (true, false, Some(problem.clone()));
                });
                let task = &self.tasks[task];
                let (job, message) = (task.job, format!("{}: {problem}", self.describe_task(task)));
                self.edit_job(job, |job| job.message = Some(message));
            }
            ServingEvent::Listed { job, names } => self.set_listed_names(*job, names),
            ServingEvent::Called { run, batch } => self.calls.add(self.wall_time(), run, batch),
            ServingEvent::Abandoned { job, reason } => {
                self.edit_job(*job, |job| job.model.failure = Some(reason.clone()));
                self.job_mut(*job).message = Some(reason.clone());
            }
            ServingEvent::Replaced { old, launch, allocation, others, victims } => {
                self.replace(*old, *launch, &[std::slice::from_ref(allocation), others].concat(), victims)
            }
            ServingEvent::Awaited { job, is_awaited } => {
                let (now, turn) = (self.now, &mut self.job_mut(*job).model.turn);
                turn.awaited_since = is_awaited.then_some(now);
                turn.is_asked_for |= is_awaited;
            }
            ServingEvent::Idled { job, is_idle } => self.job_mut(*job).model.turn.is_idle = *is_idle,
        }
    }

    fn note_health(&mut self, id: TaskId, health: &Health) {
        self.edit_task(id, |task| {
            let replica = &mut task.replica;
            // A problem that was reported while the replica loaded is cleared once it is ready.
            if health.problem.is_some() || health.ready && !replica.was_ready {
                replica.problem.clone_from(&health.problem);
            }
            replica.is_ready = health.ready;
            replica.was_ready |= health.ready;
            replica.tunnel = health.tunnel;
        });
        let (now, model) = (self.now, &mut self.job_mut(self.tasks[&id].job).model);
        if health.ready {
            (model.has_listened, model.turn.awaited_since) = (true, None);
            if model.turn.ready_at.is_none() {
                model.turn.ready_at = Some(now);
                model.turn.loading_time = model.turn.began.map(|began| now.since(began));
            }
        }
    }

    /// Call this when a model that has no replica is given one.
    pub(super) fn begin_turn(&mut self, job: JobId) {
        // The job's revision stays, so that an earlier release's journal gives the revisions that it gave then.
        let (began, model) = (Some(self.now), &mut *edit_shared(&mut self.jobs, job).model);
        let is_asked_for = model.turn.awaited_since.is_some() || !model.has_listened;
        model.turn = Turn { began, ready_at: None, is_asked_for, is_idle: false, ..model.turn };
    }

    fn cut_drain_short(&mut self, id: TaskId) {
        let problem = "its --drain ran out before every gateway had released it, so requests may have been cut off";
        self.edit_replica(id, |task| task.replica.drain_until = None);
        self.edit_task(id, |task| task.replica.problem = Some(problem.to_owned()));
        let task = &self.tasks[&id];
        let (job, message) = (task.job, format!("{}: {problem}", self.describe_task(task)));
        self.job_mut(job).message = Some(message);
    }

    fn propose(&mut self, id: JobId, candidate: &ModelVersion, below_minimum: bool) {
        let in_use: Vec<u32> = self.tasks_of(&self.jobs[&id]).map(|task| task.replica.version).collect();
        self.edit_held_job(id, |job| {
            let model = &mut *job.model;
            model.others.retain(|version, _| in_use.contains(version) || model.fallbacks.contains(version));
            (model.latest, model.failure, model.may_go_below_minimum) = (model.latest + 1, None, below_minimum);
            model.others.insert(model.latest, candidate.clone());
        });
    }

    fn switch_version(&mut self, id: JobId, version: u32, fallbacks: Vec<u32>) {
        self.edit_held_job(id, |job| {
            let ModelVersion { program, probe } = job.model.others.remove(&version).expect("it has been kept");
            let program = mem::replace(&mut job.spec.program, program);
            let probe = mem::replace(&mut job.spec.serving.probe, probe);
            let model = &mut *job.model;
            model.others.insert(model.version, ModelVersion { program, probe });
            (model.version, model.fallbacks, model.can_continue) = (version, fallbacks, None);
            job.message = None;
        });
        for task in self.jobs[&id].tasks.clone() {
            if let TaskPhase::Planned(launch) = self.tasks[&task].phase {
                // The old version's crashes are not held against the new.
                self.edit_task(task, |task| {
                    let ranks = mem::take(&mut task.replica.ranks);
                    (task.replica, task.crashes) = (Replica { version, ranks, ..Replica::default() }, 0)
                });
                self.launches.entry(launch).and_modify(|launch| launch.not_before = self.now);
            }
        }
    }

    fn replace(&mut self, old: TaskId, launch: LaunchId, allocations: &[Allocation], victims: &[Victim]) {
        let (job, is_in_place) = (self.tasks[&old].job, victims.contains(&Victim::Surplus(old)));
        let tier = if is_in_place { self.tasks[&old].tier } else { Tier::Surplus };
        if is_in_place {
            // The successor takes over the old replica's share of the quota.
            self.edit_replica(old, |task| task.tier = Tier::Surplus);
        }
        self.place(launch, job, tier, allocations, victims);
        let (new, version) = (allocations[0].task, self.jobs[&job].model.target());
        self.edit_replica(new, |task| task.replica.version = version);
        if !is_in_place {
            self.edit_job(job, |job| _ = job.model.replacing.insert(new, old));
        }
    }

    /// Marks the inference jobs on a node as changed, since a replica's readiness depends on its node.
    pub(super) fn touch_models_on(&mut self, node: NodeId) {
        let jobs = self.tasks_on(node).map(|task| task.job).filter(|job| self.jobs[job].is_inference());
        let jobs: Vec<JobId> = jobs.collect();
        self.touched.models.extend(&jobs);
        self.touched.jobs.extend(jobs);
    }
}
