//! How events change tasks, from being placed to being gone.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::amount::Amount;
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::notify::Occasion;
use neap_spec::program::RunOn;
use neap_spec::states::{Milestone, Tier};
use neap_spec::units::Time;

use super::State;
use crate::state::{
    AfterStop, Allocation, DailyUsage, Launch, LaunchId, Outcome, Phase, Replica, RunTime, SchedulingGate, Task,
    TaskPhase, Victim,
};

/// How many ended tasks a job keeps, besides one for each rank or replica. A model may be resized and restarted for
/// years.
const EARLIER_TASKS_KEPT: usize = 1000;

impl State {
    pub(super) fn place(
        &mut self,
        launch: LaunchId,
        job: JobId,
        tier: Tier,
        allocations: &[Allocation],
        victims: &[Victim],
    ) {
        let mut after: Vec<TaskId> = victims.iter().flat_map(|&victim| self.tasks_of_victim(victim)).collect();
        for &victim in victims {
            if tier != Tier::Surplus || self.jobs[&job].model.turn.awaited_since.is_some() {
                self.note_preemption(victim, job);
            }
            match victim {
                Victim::Surplus(task) => self.stop_task(task, StopReason::Preempted),
                Victim::Training(victim) => {
                    // The victim loses its age, or it would gather nodes first, only to lose them again.
                    if tier == Tier::Preemptible && !self.jobs[&victim].is_demoted() {
                        let now = self.now;
                        self.edit_job(victim, |victim| victim.resumed_at = Some(now));
                    }
                    self.preempt(victim, format!("preempted by job {job}"));
                }
            }
        }
        after.retain(|task| self.tasks.contains_key(task));
        if self.jobs[&job].phase == Phase::Waiting {
            let (now, run_time) = (self.now, self.run_time(&self.jobs[&job]));
            let has_steady_runs = self.has_steady_runs(&self.jobs[&job]);
            self.edit_job(job, |job| {
                job.phase = Phase::Placed;
                job.placed_at = now;
                job.expected = matches!(run_time, RunTime::History { .. }).then(|| run_time.expected());
                job.has_steady_runs = has_steady_runs;
                job.placed_by = launch;
                job.started_at = None;
                (job.undisturbed, job.must_run_again) = (true, false);
            });
        }
        let owner = &self.jobs[&job];
        let (span, has_none) = (owner.span() as usize, owner.minimum.is_empty() && owner.surplus.is_empty());
        if owner.is_inference() && has_none && !allocations.is_empty() {
            self.begin_turn(job);
        }
        for parts in allocations.chunks(span) {
            let owner = self.job_mut(job);
            let index = owner.vacant.first().copied().unwrap_or_else(|| {
                owner.starts.push(0);
                owner.starts.len() as u32 - 1
            });
            // A job with no replica to replace tries its candidate version on its first replica.
            let version =
                if has_none && allocations.len() == span { owner.model.target() } else { owner.model.version };
            let ranks: Vec<TaskId> = parts.iter().filter(|_| span > 1).map(|part| part.task).collect();
            for allocation in parts {
                let node = self.node_id(&allocation.node);
                self.add_task(Task {
                    id: allocation.task,
                    job,
                    node,
                    resources: self.nodes[node].resources_for(&self.jobs[&job].spec.shape, allocation.gpus),
                    fraction: self.jobs[&job].spec.shape.fraction.as_ref().map(|fraction| fraction.charge),
                    tier,
                    phase: TaskPhase::Planned(launch),
                    index,
                    attempt: 0,
                    listener: None,
                    running_since: None,
                    crashes: 0,
                    unconfirmed: false,
                    replica: Replica { version, ranks: ranks.clone(), ..Replica::default() },
                    is_demoted: false,
                    cores_measured: None,
                });
            }
        }
        let tasks = allocations.iter().map(|allocation| allocation.task).collect();
        let not_before = self.now.max(self.jobs[&job].not_before);
        self.add_launch(launch, Launch { job, tasks, after, not_before });
    }

    pub(super) fn note_preemption(&mut self, victim: Victim, by: JobId) {
        let (job, figures) = match victim {
            Victim::Surplus(task) => {
                let Some(task) = self.tasks.get(&task).filter(|task| task.is_occupying() && task.job != by) else {
                    return;
                };
                (&self.jobs[&task.job], DailyUsage { replicas_preempted: 1, ..DailyUsage::default() })
            }
            Victim::Training(job) if self.jobs[&job].phase == Phase::Started => {
                let job = &self.jobs[&job];
                let run = job.started_at.map_or(0, |start| self.wall_time().since(start.wall).as_millis() as u64);
                // Whole nodes may have more GPUs than the job asked for, and a rank may have ended.
                let asked = if job.spec.shape.fraction.is_none() { job.gpus() } else { 0 };
                let gpus = Amount::whole(asked).max(Amount(self.tasks_of(job).map(|task| task.gpus_held().0).sum()));
                (job, DailyUsage { preemptions: 1, lost_gpu_ms: gpus.times(run).rounded_up(), ..DailyUsage::default() })
            }
            Victim::Training(_) => return,
        };
        let (id, association) = (job.id, job.association().clone());
        self.note_today(&association, &figures);
        if matches!(victim, Victim::Surplus(_)) {
            self.note_milestone(id, Milestone::Squeezed, Some(format!("by job {by}")));
        }
    }

    fn add_launch(&mut self, id: LaunchId, launch: Launch) {
        self.last.launch = id.0;
        self.last.task = launch.tasks.last().map_or(self.last.task, |task| task.0);
        self.launches.insert(id, launch);
    }

    pub(super) fn withdraw(&mut self, launch: LaunchId) {
        let job = self.launches[&launch].job;
        if self.jobs[&job].placed_by == launch {
            self.stop_job(job, StopReason::Sibling, AfterStop::Requeue { message: None });
            self.job_mut(job).has_moved = true;
        } else {
            self.drop_launch(launch);
        }
    }

    fn drop_launch(&mut self, launch: LaunchId) {
        for task in self.launches.remove(&launch).into_iter().flat_map(|launch| launch.tasks) {
            self.remove_task(task);
        }
    }

    pub(super) fn start(&mut self, id: LaunchId, ports: &[u16]) {
        let launch = self.launches.remove(&id).expect("events name known launches");
        if self.jobs[&launch.job].placed_by == id {
            self.edit_job(launch.job, |job| {
                job.phase = Phase::Started;
                (job.attempt, job.has_moved) = (job.attempt + 1, false);
                (job.is_expedited, job.has_idled) = (false, false);
            });
            self.note_milestone(launch.job, Milestone::Started, Some(self.describe_start(&launch)));
            let job = &self.jobs[&launch.job];
            if job.attempt == 1 {
                let wait = match SchedulingGate::of(&job.spec).is_clear() && job.spec.element.is_none() {
                    true => self.wall_time().since(job.submitted_at.wall),
                    false => self.now.since(job.waiting_since()),
                };
                let wait_ms = wait.as_millis() as u64;
                let figures =
                    DailyUsage { jobs_started: 1, wait_ms, longest_wait_ms: wait_ms, ..DailyUsage::default() };
                self.note_today(&job.association().clone(), &figures);
            }
        }
        let is_training = self.jobs[&launch.job].is_training();
        for (&task, &port) in launch.tasks.iter().zip(ports) {
            let host = self.tasks[if is_training { &launch.tasks[0] } else { &task }].node;
            let (index, is_first) = (self.tasks[&task].index as usize, self.tasks[&task].is_first());
            let starts = &mut self.job_mut(launch.job).starts[index];
            *starts += u32::from(is_first);
            let attempt = *starts;
            self.edit_task(task, |task| {
                task.phase = TaskPhase::Starting;
                task.attempt = attempt;
                task.listener = Some((host, port));
            });
        }
        self.note_if_running(launch.job);
    }

    pub(super) fn pin_image(&mut self, id: JobId, version: u32, digest: &str) {
        let job = self.job_mut(id);
        let versions = Vec::from_iter(job.model.others.keys().copied().chain([job.model.version]));
        job.image_digests.retain(|each, _| versions.contains(each));
        job.image_digests.insert(version, digest.to_owned());
        // The tasks that wait for the digest get it with their nodes' next commands.
        let job = &self.jobs[&id];
        let jobs = job.elements.iter().flat_map(|elements| &elements.live.placed).chain([&id]);
        let nodes: Vec<_> = jobs.flat_map(|each| self.tasks_of(&self.jobs[each])).map(|task| task.node).collect();
        self.touched.nodes.extend(nodes);
    }

    fn describe_start(&self, launch: &Launch) -> String {
        let attempt = self.jobs[&launch.job].attempt;
        let nodes: BTreeSet<_> = launch.tasks.iter().map(|task| &self.nodes[self.tasks[task].node].name).collect();
        match (nodes.first(), nodes.len()) {
            (None, _) => format!("attempt {attempt}"),
            (Some(node), 1) => format!("attempt {attempt}, on {node}"),
            (Some(node), count) => format!("attempt {attempt}, on {node} and {} more", count - 1),
        }
    }

    pub(super) fn note_if_running(&mut self, id: JobId) {
        let (job, now) = (&self.jobs[&id], self.moment());
        // A short script can end before the job's other nodes have reported.
        let awaits_all = self.array_or_self(job).spec.program.run_on() != RunOn::First;
        let is_awaited = |task: &Task| {
            task.phase == TaskPhase::Starting && task.tier != Tier::Surplus && (awaits_all || task.index == 0)
        };
        if job.phase == Phase::Started && job.started_at.is_none() && !self.tasks_of(job).any(is_awaited) {
            self.edit_job(id, |job| (job.started_at, job.faulty_nodes) = (Some(now), Default::default()));
            if let Some(element) = self.jobs[&id].spec.element {
                self.job_mut(element.array).started_at.get_or_insert(now);
            }
            self.notify_of_running(id);
            self.notify_of_start(id);
        }
    }

    pub(super) fn end_task(&mut self, task: TaskId, exit: &Exit) -> JobId {
        self.note_exit(task, exit);
        self.note_final_use(task, exit);
        let Task { job: id, node, replica: Replica { version, .. }, .. } = self.tasks[&task];
        let is_replica = self.jobs[&id].is_inference();
        if is_replica && self.has_worked(&self.tasks[&task]) && version == self.jobs[&id].model.version {
            self.job_mut(id).model.has_served = Some(version);
        }
        let is_unexpected = is_replica && self.tasks[&task].is_promised();
        self.stop_other_parts(task, exit);
        self.edit_task(task, |task| {
            (task.phase, task.replica.drain_until) = (TaskPhase::Ended(exit.clone()), None);
            if is_unexpected {
                task.replica.problem =
                    exit.message.clone().or(exit.code.map(|code| format!("exited with code {code}")));
            }
        });
        if exit.cause == ExitCause::NodeLost {
            let grace = self.jobs[&id].spec.grace;
            self.edit_node(node, |node| _ = node.written_off.insert(task, grace));
        } else if exit.cause == ExitCause::NodeFault && self.nodes[node].online {
            let user = self.jobs[&id].association().user.clone();
            self.edit_node(node, |node| {
                node.faults += 1;
                node.faulted_users.insert(user);
            });
            self.job_mut(id).faulty_nodes.insert(node);
        }
        if exit.lost_output != Default::default() {
            let array = self.jobs[&id].spec.element.map(|element| element.array);
            array.into_iter().chain([id]).for_each(|job| *self.job_mut(job).lost_output += exit.lost_output);
        }
        let job = self.job_mut(id);
        job.ended_tasks.push_back(task);
        job.undisturbed &= exit.is_success();
        if job.ended_tasks.len() > job.starts.len() * job.span() as usize + EARLIER_TASKS_KEPT
            && let Some(oldest) = job.ended_tasks.pop_front()
        {
            self.tasks.remove(&oldest);
        }
        if self.jobs[&id].idle.is_some() && self.jobs[&id].tasks.is_empty() {
            self.edit_job(id, |job| job.idle = None);
        }
        self.note_size(id);
        self.close_steps(id);
        id
    }

    /// A replica cannot answer without one of its tasks, so the others stop with no drain.
    fn stop_other_parts(&mut self, ending: TaskId, exit: &Exit) {
        let is_lost = matches!(exit.cause, ExitCause::Lost | ExitCause::NodeLost | ExitCause::NodeFault);
        let reason = if is_lost { StopReason::NodeFailed } else { StopReason::Sibling };
        for part in self.part_ids(ending).into_iter().filter(|&part| part != ending) {
            self.edit_task(part, |part| {
                part.replica.drain_until = None;
                if part.is_promised() {
                    (part.phase, part.replica.problem) = (TaskPhase::Stopping(reason), None);
                }
            });
        }
    }

    /// Stops a task, and the rest of its replica.
    pub(super) fn stop_task(&mut self, id: TaskId, reason: StopReason) {
        match self.tasks.get(&id).map(|task| &task.phase) {
            Some(&TaskPhase::Planned(launch)) => self.drop_launch(launch),
            Some(TaskPhase::Starting | TaskPhase::Running) => {
                let drain = self.jobs[&self.tasks[&id].job].spec.serving.drain;
                let may_have_requests =
                    self.tasks[&self.tasks[&id].first()].replica.was_ready && !self.gateways.is_empty();
                let until = (may_have_requests && !drain.is_zero()).then_some(self.now + drain);
                self.edit_replica(id, |task| {
                    (task.phase, task.replica.drain_until) = (TaskPhase::Stopping(reason), until);
                    task.replica.problem.take_if(|_| !task.replica.is_sick);
                })
            }
            Some(TaskPhase::Stopping(_) | TaskPhase::Ended(_)) | None => {}
        }
    }

    /// Stops a job's tasks. `after_stop` takes effect now if there are none, and otherwise when the last one ends.
    pub(super) fn stop_job(&mut self, id: JobId, reason: StopReason, after_stop: AfterStop) {
        if self.jobs[&id].is_placed() {
            self.drop_launch(self.jobs[&id].placed_by);
            for task in self.jobs[&id].tasks.clone() {
                self.stop_task(task, reason);
            }
        }
        let (now, job) = (self.moment(), &self.jobs[&id]);
        let ends_a_run = job.tasks.is_empty() && job.stage().is_some() && job.is_training();
        if let Some(start) = job.started_at.filter(|_| ends_a_run) {
            if matches!(after_stop, AfterStop::Finish(_)) {
                self.note_run(&job.association().clone(), job.gpus(), now.steady.since(start.steady));
            }
            self.spend_age(id);
        }
        let job = &self.jobs[&id];
        let is_paused_now = job.pauses_later && job.tasks.is_empty() && matches!(after_stop, AfterStop::Requeue { .. });
        let (may_fail_instead, has_run) = (job.spec.timing.run_once, job.phase == Phase::Started);
        let is_change = !matches!(&self.jobs[&id].phase, Phase::Stopping(known) if *known == after_stop);
        match &after_stop {
            AfterStop::Requeue { message: Some(message) } if is_change && !may_fail_instead => {
                self.note_milestone(id, Milestone::Requeued, Some(message.clone()));
                if has_run {
                    let summary = if reason == StopReason::Preempted { "was preempted" } else { "was stopped" };
                    let summary = format!("{summary}, and is queued again");
                    self.notify_if_asked(id, &[Occasion::Preempt], Occasion::Preempt.word(), &summary, message);
                }
            }
            AfterStop::Pause if is_change => self.note_milestone(id, Milestone::Paused, None),
            _ => {}
        }
        if is_paused_now {
            self.note_milestone(id, Milestone::Paused, None);
        }
        self.edit_job(id, |job| {
            if let AfterStop::Requeue { message: Some(message) } = &after_stop {
                job.message = Some(message.clone());
            }
            job.pauses_later &= !job.tasks.is_empty();
            job.idle = None;
            if job.stage().is_some() && job.is_preemptible() && matches!(after_stop, AfterStop::Requeue { .. }) {
                job.stopped_at = now.steady;
            }
            job.phase = match after_stop {
                after_stop if !job.tasks.is_empty() => Phase::Stopping(after_stop),
                AfterStop::Requeue { .. } if is_paused_now => Phase::Paused,
                AfterStop::Requeue { .. } if job.gate.is_shut => Phase::Gated,
                AfterStop::Requeue { .. } => Phase::Waiting,
                AfterStop::Pause => Phase::Paused,
                AfterStop::Finish(outcome) => {
                    (job.finished_at, job.is_expedited) = (Some(now), false);
                    Phase::Finished(outcome)
                }
            };
        });
        if let Phase::Finished(outcome) = self.jobs[&id].phase.clone() {
            self.keep_name(id);
            if outcome == Outcome::Succeeded && self.jobs[&id].elements.is_none() {
                self.note_success(id);
            }
            self.notify_of_end(id, &outcome);
            self.notify_dependents(id, &outcome);
        }
    }

    /// Ends a crashed replica, and gives its resources to a successor that starts at `at`.
    pub(super) fn restart_replica(
        &mut self,
        task: TaskId,
        exit: &Exit,
        (id, launch): (TaskId, LaunchId),
        crashes: u32,
        at: Time,
    ) {
        let (first, parts) = (self.tasks[&task].first(), self.part_ids(task));
        let renamed = |each: TaskId| if each == first { id } else { each };
        let pairs = &self.jobs[&self.tasks[&task].job].model.replacing;
        let pairs: BTreeMap<_, _> = pairs.iter().map(|(&new, &old)| (renamed(new), renamed(old))).collect();
        let job = self.end_task(task, exit);
        let predecessor = self.tasks[&task].clone();
        let model = &self.jobs[&job].model;
        let failed_trial = model.failure.clone().filter(|_| predecessor.replica.version == model.latest);
        let message = failed_trial.unwrap_or_else(|| self.describe_exit(&predecessor, exit));
        let problem = predecessor.replica.problem.as_ref().map(|problem| format!("at its last start: {problem}"));
        let version = model.candidate().filter(|&each| each == predecessor.replica.version).unwrap_or(model.version);
        let tasks: Vec<TaskId> = (id.0..).map(TaskId).take(parts.len()).collect();
        let ranks = if parts.len() > 1 { tasks.clone() } else { Vec::new() };
        for (&id, part) in tasks.iter().zip(&parts) {
            let problem = problem.clone().filter(|_| *part == task && version == predecessor.replica.version);
            self.add_task(Task {
                id,
                phase: TaskPhase::Planned(launch),
                crashes,
                listener: None,
                running_since: None,
                unconfirmed: false,
                cores_measured: None,
                replica: Replica { version, problem, ranks: ranks.clone(), ..Replica::default() },
                ..self.tasks[part].clone()
            });
        }
        let after = parts.into_iter().filter(|&part| part != task).collect();
        self.add_launch(launch, Launch { job, tasks, after, not_before: at });
        if !pairs.is_empty() {
            self.edit_job(job, |job| job.model.replacing = pairs);
        }
        self.job_mut(job).message = Some(message);
        self.note_if_running(job);
    }
}
