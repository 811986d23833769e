//! How each event changes the state. Nothing here makes a decision, so a later policy cannot rewrite history.

use std::sync::Arc;
use std::time::Duration;

use neap_policy::Policy;
use neap_spec::exit::StopReason;
use neap_spec::ids::{JobId, NodeName};
use neap_spec::job::{Association, Work};
use neap_spec::states::{Milestone, Tier};
use neap_spec::text::counted;
use neap_spec::units::format_duration;

use super::{State, edit_shared};
use crate::state::{
    AfterStop, Event, JobClass, Node, NodeId, Phase, Reservation, SingletonWait, Task, TaskPhase, Victim, set_member,
};

const IN_DOUBT: &str = "it was paused by a restore, since it may have run after the backup was taken";
const POLICIES_KEPT: usize = 5;

impl State {
    pub(crate) fn apply(&mut self, event: &Event) {
        self.touched.reservations = true;
        match event {
            Event::PolicySet { policy } => self.set_policy(policy),
            Event::ClockSet { offset } => self.set_clock(*offset),
            Event::NodeSeen { node, hardware, agent } => {
                let id = self.nodes.find(node).unwrap_or_else(|| self.add_node(node, hardware));
                self.rebuild_node(id, |node| {
                    node.set_hardware(hardware);
                    node.agent.clone_from(agent);
                });
                self.touch_models_on(id);
            }
            Event::NodeRemoved { node } => {
                self.rebuild_node(self.node_id(node), |node| (node.removed, node.online) = (true, false));
                self.planned_drains.remove(&self.node_id(node));
                self.touch_models_on(self.node_id(node));
            }
            Event::NodeOnline { node, online } => {
                self.edit_node(self.node_id(node), |node| {
                    node.online = *online;
                    node.clear_faults();
                });
                self.touch_models_on(self.node_id(node));
            }
            Event::NodeAbsent { node, absent } => self.edit_node(self.node_id(node), |node| node.absent = *absent),
            Event::Reconciled { node, task } => {
                self.edit_node(self.node_id(node), |node| _ = node.written_off.remove(task));
                self.touched.nodes.insert(self.node_id(node));
            }
            Event::Drained { node, gpu, drained, reason } => self.set_drained(node, gpu.as_deref(), *drained, reason),
            Event::DrainPlanned { node, at, reason } => {
                self.planned_drains.insert(self.node_id(node), *at);
                self.edit_node(self.node_id(node), |node| node.drain_reason.clone_from(reason));
            }
            Event::AdvanceReserved { name, reservation } => self.set_advance_reservation(name, reservation.clone()),
            Event::Evicted { job, message } => {
                self.note_preemption(Victim::Training(*job), *job);
                self.preempt(*job, message.clone());
            }
            Event::BudgetSpent { budget, is_spent } => {
                set_member(&mut self.spent_budgets, budget.clone(), *is_spent);
                self.touched.accounts.extend(self.index.waiting.iter().cloned());
            }
            Event::Expedited { jobs, is_first } => {
                for &job in jobs {
                    self.edit_held_job(job, |job| job.is_expedited = *is_first);
                    let detail = if *is_first { "put first" } else { "no longer first" };
                    self.note_milestone(job, Milestone::Changed, Some(detail.to_owned()));
                }
            }
            Event::Measured { measurements } => measurements.iter().for_each(|each| self.note_measurement(each)),
            Event::Idled { job, idleness, detail } => self.set_idleness(*job, *idleness, detail),
            Event::Announced { message } => self.add_notices(self.policy.notifications.administrators.clone(), message),
            Event::NoticesSettled { numbers } => numbers.iter().for_each(|&number| self.outbox.remove(number)),
            Event::Submitted { job, spec } => self.add_submitted(*job, spec),
            Event::DependencyEnded { job, awaited, state } => self.resolve_dependency(*job, *awaited, *state),
            Event::Admitted { jobs } => jobs.iter().for_each(|&job| self.admit_to_queue(job)),
            Event::BeginReached { job } => self.edit_job(*job, |job| job.gate.begin = None),
            Event::SingletonChecked { job, behind } => self
                .edit_job(*job, |job| job.gate.singleton = behind.map_or(SingletonWait::Over, SingletonWait::Behind)),
            Event::Retried { job, node } => {
                self.job_mut(*job).retries_used += 1;
                if let Some(node) = node.as_ref().map(|node| self.node_id(node)) {
                    self.edit_held_job(*job, |job| _ = job.failed_on.insert(node));
                }
            }
            Event::MarkedInDoubt { jobs } => self.mark_in_doubt(jobs),
            Event::PausedForDoubt { job } => self.pause_for_doubt(*job),
            Event::Amended { job, time_limit, nice } => self.amend(*job, *time_limit, *nice),
            Event::Edited { jobs, spec, changes, loses_place } => {
                jobs.iter().for_each(|&job| self.edit_options(job, spec, changes, *loses_place))
            }
            Event::Regated { job } => self.regate(*job),
            Event::Rescaled { job, range } => {
                self.edit_held_job(*job, |job| job.spec.work = Work::Inference(*range));
                let detail = format!("{} to {}", range.min, counted(range.max, "replica"));
                self.note_milestone(*job, Milestone::Changed, Some(detail));
                self.note_size(*job);
            }
            Event::Held { like } => self.edit_class_of(*like, |class| class.hold(None, None)),
            Event::HeldBehind { from } => {
                let (subclass, position) = (self.jobs[from].subclass(), self.jobs[from].queue_position());
                self.edit_class_of(*from, |class| class.hold(Some(subclass), Some(position)));
            }
            Event::Released { like, before, only_subclass } => {
                let subclass = only_subclass.then(|| self.jobs[like].subclass());
                self.edit_class_of(*like, |class| class.release(subclass, *before));
            }
            Event::Reserved { job, tasks_by_node, start, term } => {
                let tasks_by_node = tasks_by_node.iter().map(|(node, tasks)| (self.node_id(node), *tasks)).collect();
                let reservation = Reservation { tasks_by_node, start: *start, planned_at: self.now, term: *term };
                self.set_reservation(*job, Some(reservation));
            }
            Event::Unreserved { job } => self.set_reservation(*job, None),
            Event::Placed { launch, job, tier, allocations, victims } => {
                self.place(*launch, *job, *tier, allocations, victims)
            }
            Event::Withdrawn { launch } => self.withdraw(*launch),
            Event::Started { launch, ports } => self.start(*launch, ports),
            Event::ImagePinned { job, version, digest } => self.pin_image(*job, *version, digest),
            Event::Running { task } => {
                let now = self.now;
                self.edit_task(*task, |task| {
                    task.running_since = Some(now);
                    if task.phase == TaskPhase::Starting {
                        task.phase = TaskPhase::Running;
                    }
                });
                let Task { job, node, .. } = self.tasks[task];
                self.edit_node(node, Node::clear_faults);
                self.note_launch(job, node);
                self.note_if_running(job);
                self.note_size(job);
                if self.jobs[&job].is_inference() {
                    edit_shared(&mut self.jobs, job).faulty_nodes.clear();
                }
            }
            Event::Ended { task, exit, after_stop } => {
                let job = self.end_task(*task, exit);
                match (after_stop, &self.jobs[&job].phase) {
                    (Some(AfterStop::Pause), _) => self.pause_in_doubt(job),
                    (Some(after_stop), _) | (None, Phase::Stopping(after_stop)) => {
                        self.stop_job(job, after_stop.reason_after(exit), after_stop.clone())
                    }
                    _ => self.note_if_running(job),
                }
            }
            Event::StepStarted { job, step } => self.note_step(*job, step),
            Event::StepEnded { job, step, end } => self.note_step_end(*job, *step, *end),
            Event::Crashed { task, exit, successor, launch, crashes, at } => {
                self.restart_replica(*task, exit, (*successor, *launch), *crashes, *at)
            }
            Event::Stopped { job, reason, after_stop } => self.stop_job(*job, *reason, after_stop.clone()),
            Event::CancelledBy { jobs, user } => self.note_canceller(jobs, user),
            Event::Shrunk { task } => self.stop_task(*task, StopReason::Shrunk),
            Event::Evacuated { task, message } => {
                self.job_mut(self.tasks[task].job).message = Some(message.clone());
                self.stop_task(*task, StopReason::GpuFailed);
            }
            Event::Promoted { task } => {
                // A replacement that joins the minimum no longer replaces another replica.
                edit_shared(&mut self.jobs, self.tasks[task].job).model.replacing.remove(task);
                self.edit_replica(*task, |task| task.tier = Tier::Minimum);
            }
            Event::Swapped { minimum, surplus } => {
                self.edit_replica(*minimum, |task| task.tier = Tier::Surplus);
                self.edit_replica(*surplus, |task| task.tier = Tier::Minimum);
            }
            Event::Resumed { job } => {
                self.in_doubt.remove(job);
                self.last.position += 1;
                let (position, now) = (self.last.position, self.now);
                self.edit_job(*job, |job| {
                    (job.position, job.resumed_at, job.pauses_later) = (position, Some(now), false);
                    // The array's limit on running elements may have been reached meanwhile.
                    job.gate.is_shut |= job.spec.element.is_some();
                });
                self.note_milestone(*job, Milestone::Resumed, None);
                self.stop_job(*job, StopReason::Paused, AfterStop::Requeue { message: None });
            }
            Event::PauseDeferred { job, is_wanted } => self.defer_pause(*job, *is_wanted),
            Event::Requeued { job, reason } => self.requeue(*job, *reason),
            Event::Delayed { job, setbacks, until } => {
                let job = self.job_mut(*job);
                (job.setbacks, job.not_before) = (*setbacks, *until);
            }
            Event::Receipted { receipt } => self.receipts.add(receipt.clone(), self.now),
            Event::Retired { jobs } => jobs.iter().for_each(|&job| self.remove_finished_job(job)),
            Event::Restored { restoration, last_job, last_task } => {
                (self.restoration, self.last.job, self.last.task) = (Some(*restoration), last_job.0, last_task.0);
                let marked = |task: &Task| (task.id, Task { unconfirmed: task.is_occupying(), ..task.clone() });
                self.tasks = self.tasks.values().map(marked).collect();
            }
            Event::Confirmed { task } => {
                self.tasks.get_mut(task).into_iter().for_each(|task| task.unconfirmed = false);
                self.touched.jobs.insert(self.tasks[task].job);
            }
            Event::RestoreSettled { in_doubt } => {
                self.restoration = None;
                self.touched.nodes.extend(self.nodes.ids());
                in_doubt.iter().for_each(|&job| self.pause_in_doubt(job));
            }
            Event::GpuFailedUnder { job, since } => {
                let (now, faults) = (self.now, &mut self.job_mut(*job).gpu_faults);
                faults.retain(|at| at >= since);
                faults.push(now);
            }
            Event::PausedForGpuFaults { origin, jobs, message } => {
                self.job_mut(*origin).gpu_faults.clear();
                for &job in jobs {
                    self.stop_job(job, StopReason::GpuFailed, AfterStop::Pause);
                    self.job_mut(job).message = Some(message.clone());
                }
            }
            Event::PolicyKept => {
                self.replaced_policies.push_back(self.policy.clone());
                self.replaced_policies.drain(..self.replaced_policies.len().saturating_sub(POLICIES_KEPT));
            }
            Event::NameReleased { name } => self.release_name(name),
            Event::Serving(event) => self.apply_serving(event),
            Event::Access(event) => self.apply_access(event),
        }
    }

    fn set_policy(&mut self, policy: &Policy) {
        self.touched.budgets = true;
        // Most changes are to a few users' limits.
        if let Some(users) = self.policy.users_changed_in(policy) {
            for user in users {
                let first = Association { user: user.as_str().into(), bank: "".into() };
                let accounts = self.accounts.range(&first..).map(|(each, _)| each);
                self.touched.accounts.extend(accounts.take_while(|each| each.user == first.user).cloned());
                match policy.users.get(&user) {
                    Some(memberships) => Arc::make_mut(&mut self.policy).users.insert(user, memberships.clone()),
                    None => Arc::make_mut(&mut self.policy).users.remove(&user),
                };
            }
            return;
        }
        self.charge_everyone();
        self.policy = policy.clone().into();
        self.nodes.set_sharing(policy.scheduling.gpu_sharing);
        self.recount_quotas();
        self.touched.accounts.extend(self.accounts.keys().cloned());
        self.touched.rooms.extend(self.nodes.ids());
        // A bank may have moved into a reservation, or out of one.
        if !self.advance_reservations.is_empty() {
            self.touched.models.extend(self.index.by_name.values());
        }
    }

    fn amend(&mut self, id: JobId, limit: Option<Duration>, nice: Option<u32>) {
        self.edit_held_job(id, |job| {
            job.spec.nice = nice.unwrap_or(job.spec.nice);
            if let Work::Training { time_limit, .. } = &mut job.spec.work {
                *time_limit = limit.or(*time_limit);
            }
            job.spec.defaults.iter_mut().for_each(|defaults| defaults.time &= limit.is_none());
        });
        // The shims enforce the time limit, so their nodes need new commands.
        let nodes: Vec<NodeId> = self.tasks_of(&self.jobs[&id]).map(|task| task.node).collect();
        self.touched.nodes.extend(nodes);
        let limit = limit.map(|limit| format!("time limit {}", format_duration(limit)));
        let changes: Vec<String> = limit.into_iter().chain(nice.map(|nice| format!("nice {nice}"))).collect();
        self.note_milestone(id, Milestone::Changed, Some(changes.join(", ")));
    }

    fn pause_in_doubt(&mut self, job: JobId) {
        self.stop_job(job, StopReason::Paused, AfterStop::Pause);
        self.job_mut(job).message = Some(IN_DOUBT.to_owned());
    }

    pub(super) fn node_id(&self, name: &NodeName) -> NodeId {
        self.nodes.find(name).expect("events name known nodes")
    }

    /// A deferred job may have no class.
    fn edit_class_of(&mut self, job: JobId, change: impl FnOnce(&mut JobClass)) {
        let job = &self.jobs[&job];
        self.touched.accounts.insert(job.association().clone());
        let class = self.accounts.get_mut(job.association()).and_then(|account| account.classes.get_mut(&job.demand()));
        if let Some(class) = class {
            change(class);
        }
    }

    pub(super) fn hold_one(&mut self, job: JobId) {
        let (subclass, position) = (self.jobs[&job].subclass(), self.jobs[&job].queue_position());
        self.edit_class_of(job, |class| class.hold_one(subclass, position));
    }
}
