//! The only ways to change a job, a task or a node. Each keeps every total and index in step.

use std::sync::Arc;

use neap_policy::Limit;
use neap_spec::hardware::Hardware;
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::job::Association;
use neap_spec::states::Tier;

use super::{State, edit_shared};
use crate::state::{
    AfterStop, Job, Node, NodeId, Phase, ReclaimLevel, Reservation, Sharer, Sign, Stage, Task, UsageBasis, set_member,
};

impl State {
    pub(super) fn add_job(&mut self, mut shared: Arc<Job>) {
        let job = Arc::make_mut(&mut shared);
        let id = job.id;
        self.terms.share(&mut job.spec.terms);
        if let Some((known, _)) = self.accounts.get_key_value(job.association()) {
            job.spec.association = known.clone();
        }
        let recent = &mut self.accounts.entry(job.association().clone()).or_default().programs;
        recent.share(&mut job.spec.program);
        recent.share_name(&mut job.spec.name);
        self.jobs.insert(id, shared);
        self.touched.jobs.insert(id);
        self.count_job(id, Sign::Add);
    }

    pub(super) fn remove_finished_job(&mut self, id: JobId) {
        self.count_job(id, Sign::Remove);
        for task in self.jobs.remove(&id).iter().flat_map(|job| &job.ended_tasks) {
            self.tasks.remove(task);
        }
    }

    /// Changes a job. If it is waiting, it ends up queued even if it was held, and loses its reservation.
    pub(super) fn edit_job(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        self.set_reservation(id, None);
        self.count_job(id, Sign::Remove);
        change(self.job_mut(id));
        self.count_job(id, Sign::Add);
        self.touched.rooms.extend(self.jobs[&id].tasks.iter().filter_map(|task| Some(self.tasks.get(task)?.node)));
    }

    /// Changes a job and leaves it held if it was, so that a change cannot take it past the jobs held before it.
    pub(super) fn edit_held_job(&mut self, id: JobId, change: impl FnOnce(&mut Job)) {
        let was_held = self.is_held(&self.jobs[&id]);
        self.edit_job(id, change);
        if was_held {
            self.hold_one(id);
        }
    }

    pub(super) fn set_reservation(&mut self, id: JobId, reservation: Option<Reservation>) {
        if self.reservations.remove(&id).is_some() || reservation.is_some() {
            self.reservations.extend(reservation.map(|reservation| (id, reservation)));
            self.touched.accounts.insert(self.jobs[&id].association().clone());
        }
    }

    /// A job, for changing only the fields that no total or index depends on.
    pub(super) fn job_mut(&mut self, id: JobId) -> &mut Job {
        self.touched.jobs.insert(id);
        let job = edit_shared(&mut self.jobs, id);
        job.revision += 1;
        job
    }

    fn count_job(&mut self, id: JobId, sign: Sign) {
        let job = &self.jobs[&id];
        let (demand, association, adds) = (job.demand(), job.association(), sign == Sign::Add);
        self.touched.accounts.insert(association.clone());
        let account = self.accounts.entry(association.clone()).or_default();
        if !job.is_finished() {
            sign.apply(&mut account.active_jobs, job.elements.is_none().into());
            set_member(&mut self.index.unfinished, id, adds);
            job.gate.awaited_jobs().for_each(|awaited| set_member(&mut self.index.awaited, (awaited, id), adds));
            job.gate.begin.iter().for_each(|&begin| set_member(&mut self.index.begins, (begin, id), adds));
            if job.is_inference() && adds {
                self.index.by_name.insert(job.spec.name.to_string(), id);
            } else if job.is_inference() {
                self.index.by_name.remove(&*job.spec.name);
            }
        }
        if let Some(order) = job.finish_order() {
            set_member(&mut self.index.finished, order, adds);
        }
        if let Some(stage) = job.stage() {
            set_member(&mut account.placed, id, adds);
            account.totals_counting(demand.tier, stage).for_each(|usage| sign.apply(&mut usage.jobs, 1));
        }
        if job.idle.is_some() {
            set_member(&mut self.index.idle, id, adds);
        }
        if job.is_expedited {
            set_member(&mut self.index.expedited, id, adds);
        }
        if job.is_placed() && job.is_preemptible() {
            set_member(&mut self.index.preemptible, (job.placed_by, id), adds);
        }
        if demand.is_training() && matches!(job.phase, Phase::Stopping(AfterStop::Requeue { .. })) {
            set_member(&mut self.index.requeueing, id, adds);
        }
        if let Some(deadline) = job.deadline() {
            set_member(&mut self.index.time_limits, (deadline, id), adds);
        }
        if job.phase == Phase::Waiting {
            account.set_waiting(&demand, job.subclass(), job.queue_position(), adds);
            set_member(&mut self.index.waiting, association.clone(), !account.classes.is_empty());
        }
        set_member(&mut self.index.gates_due, id, adds && job.is_gate_due());
        if let Some(element) = job.spec.element.filter(|_| !job.is_finished()) {
            let (phase, is_awaiting, has_started) = (job.phase.clone(), !job.gate.is_clear(), job.has_started());
            let array = self.job_mut(element.array);
            if let Some(live) = array.elements.as_mut().map(|elements| &mut elements.live) {
                live.set_for(&phase, is_awaiting).into_iter().for_each(|set| set_member(set, id, adds));
                sign.apply(&mut live.unstarted, (!has_started).into());
            }
            let is_due = array.is_gate_due();
            set_member(&mut self.index.gates_due, element.array, is_due);
        }
        self.index_replicas(id);
    }

    fn index_replicas(&mut self, id: JobId) {
        let job = &self.jobs[&id];
        let account = self.accounts.get_mut(job.association()).expect("every job has an account");
        set_member(&mut self.touched.models, id, job.is_inference() && !job.is_finished());
        set_member(&mut account.with_surplus, id, !job.surplus.is_empty());
        set_member(&mut self.index.with_surplus, id, !job.surplus.is_empty());
        set_member(&mut self.index.below_minimum, id, job.is_below_minimum());
        set_member(&mut self.index.below_maximum, id, job.is_below_maximum());
        let (bank, missing) = (job.association().bank.clone(), job.missing_gpus());
        if missing != job.missing_gpus_charged {
            let before = std::mem::replace(&mut self.job_mut(id).missing_gpus_charged, missing);
            self.charge_quota(&bank, missing, Sign::Add);
            self.charge_quota(&bank, before, Sign::Remove);
        }
    }

    fn charge_quota(&mut self, bank: &str, gpus: u64, sign: Sign) {
        if gpus > 0 {
            self.policy.lineage(bank).for_each(|bank| sign.apply_at(&mut self.quota_used, &bank.to_owned(), gpus));
            self.touched.banks.extend(self.policy.quotas(bank).map(|(bank, _)| bank.to_owned()));
            self.touched.banks.extend(self.policy.model_quotas(bank).map(|(bank, ..)| bank.to_owned()));
        }
    }

    pub(super) fn add_task(&mut self, task: Task) {
        self.replace_task(task.id, Some(task));
    }

    pub(super) fn edit_task(&mut self, id: TaskId, change: impl FnOnce(&mut Task)) {
        let mut task = self.tasks[&id].clone();
        change(&mut task);
        self.replace_task(id, Some(task));
    }

    /// Changes each task of a replica.
    pub(super) fn edit_replica(&mut self, id: TaskId, change: impl Fn(&mut Task)) {
        self.part_ids(id).into_iter().for_each(|part| self.edit_task(part, &change));
    }

    /// Removes a task that was never started.
    pub(super) fn remove_task(&mut self, id: TaskId) {
        self.replace_task(id, None);
    }

    fn replace_task(&mut self, id: TaskId, new: Option<Task>) {
        let old = self.tasks.remove(&id);
        if let Some(job) = old.as_ref().map(|old| old.job)
            && self.jobs.get(&job).is_some_and(|job| !job.model.replacing.is_empty())
            && !new.as_ref().is_some_and(Task::is_promised)
        {
            edit_shared(&mut self.jobs, job).model.replacing.retain(|&new, &mut old| id != new && id != old);
        }
        let versions = [(Sign::Remove, &old), (Sign::Add, &new)];
        let live = || versions.iter().filter_map(|&(sign, task)| Some((sign, task.as_ref()?, task.as_ref()?.stage()?)));
        let Some((node, job)) = live().next().map(|(_, task, _)| (task.node, task.job)) else { return };
        let sharer = self.jobs[&job].spec.shape.share().map(|(_, owner)| owner.clone());
        // One edit removes the old task and adds the new, so that its resources never look idle in between.
        self.edit_node(node, |node| {
            live().for_each(|(sign, task, _)| count_on_node(node, task, sharer.as_ref(), sign))
        });
        for (sign, task, stage) in live() {
            self.count_task(task, stage, sign);
            if stage != Stage::Planned {
                self.touched.nodes.insert(node);
            }
        }
        self.tasks.extend(new.map(|task| (id, task)));
    }

    fn count_task(&mut self, task: &Task, stage: Stage, sign: Sign) {
        let adds = sign == Sign::Add;
        if let Some(until) = task.replica.drain_until.filter(|_| task.is_first()) {
            set_member(&mut self.index.draining, (until, task.id), adds);
        }
        // The tasks of a replica that spans nodes share its number, also with a successor that waits for them to go.
        let shares_index = |other: &TaskId| self.tasks.get(other).is_some_and(|other| other.index == task.index);
        let is_taken = adds || !task.replica.ranks.is_empty() && self.jobs[&task.job].tasks.iter().any(shares_index);
        let job = self.job_mut(task.job);
        set_member(&mut job.tasks, task.id, adds);
        set_member(&mut job.vacant, task.index, !is_taken);
        match task.tier {
            _ if !task.is_first() => {}
            Tier::Minimum if task.is_promised() => set_member(&mut job.minimum, task.id, adds),
            Tier::Surplus if task.is_promised() => set_member(&mut job.surplus, task.id, adds),
            _ => {}
        }
        let association = job.association().clone();
        let now = self.wall_time();
        let account = self.accounts.get_mut(&association).expect("every job has an account");
        if task.is_occupying() {
            account.charge(now, self.policy.priority.half_life);
            sign.apply(&mut account.gpus_by_tier[task.tier as usize], task.gpus_held().0);
        }
        account.totals_counting(task.tier, stage).for_each(|usage| usage.count_task(task, sign));
        sign.apply(&mut account.stopping_tasks, (stage == Stage::Stopping).into());
        if task.tier == Tier::Preemptible && stage != Stage::Stopping {
            sign.apply(&mut account.borrowed_gpus, task.size().gpus.0);
        }
        if UsageBasis::HoldingGuaranteed.counts(task.tier, stage) {
            self.charge_quota(&association.bank, task.size().gpus.0, sign);
        }
        self.touched.accounts.insert(association);
        self.index_replicas(task.job);
    }

    /// Adds up the quotas again, after the tree of banks may have changed.
    pub(super) fn recount_quotas(&mut self) {
        self.quota_used.clear();
        let running = self
            .accounts
            .iter()
            .map(|(owner, account)| (owner, account[UsageBasis::HoldingGuaranteed].used(Limit::Gpus)));
        let missing = self
            .index
            .below_minimum
            .iter()
            .map(|job| &self.jobs[job])
            .map(|job| (job.association(), job.missing_gpus()));
        let charges: Vec<_> = running.chain(missing).map(|(owner, gpus)| (owner.bank.clone(), gpus)).collect();
        charges.into_iter().for_each(|(bank, gpus)| self.charge_quota(&bank, gpus, Sign::Add));
    }

    pub(super) fn edit_node(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let (change, were_out) = (self.with_idle_history(change), self.nodes[id].slots_out_of_service());
        self.nodes.edit(id, change);
        self.touched.rooms.insert(id);
        self.touched.nodes.extend((self.nodes[id].slots_out_of_service() != were_out).then_some(id));
    }

    pub(super) fn add_node(&mut self, name: &NodeName, hardware: &Hardware) -> NodeId {
        self.touched.accounts.extend(self.index.waiting.iter().cloned());
        self.nodes.register(name, hardware, self.policy.scheduling.gpu_sharing)
    }

    /// Changes a node's hardware, or whether it is registered.
    pub(super) fn rebuild_node(&mut self, id: NodeId, change: impl FnOnce(&mut Node)) {
        let (change, were_out) = (self.with_idle_history(change), self.nodes[id].slots_out_of_service());
        self.touched.rooms.insert(id);
        // The fewest hosts that could take a minimum may have changed.
        if self.nodes.rebuild(id, change) {
            self.touched.accounts.extend(self.index.waiting.iter().cloned());
        }
        self.touched.nodes.extend((self.nodes[id].slots_out_of_service() != were_out).then_some(id));
    }

    /// Wraps a change to a node so that it also updates the node's usable GPUs and its history of idle room.
    fn with_idle_history<F: FnOnce(&mut Node)>(&self, change: F) -> impl FnOnce(&mut Node) + use<F> {
        let (now, delay) = (self.now, self.policy.scheduling.grow_delay);
        move |node| {
            let before = node.room(ReclaimLevel::Idle);
            change(node);
            node.recount_gpus();
            node.note_idle_room(before, now, delay);
        }
    }

    /// Marks as changed each of the user's associations that has a job waiting.
    pub(super) fn touch_accounts_of(&mut self, user: &Arc<str>) {
        let first = Association { user: user.clone(), bank: "".into() };
        self.touched.accounts.extend(self.index.waiting.range(first..).take_while(|each| each.user == *user).cloned());
    }
}

/// `sharer` is the owner of a task that has a share.
fn count_on_node(node: &mut Node, task: &Task, sharer: Option<&Association>, sign: Sign) {
    node.sharers.by_task.remove(&task.id);
    if let Some(owner) = sharer.filter(|_| sign == Sign::Add).cloned() {
        let (is_promised, is_occupying) = (task.is_promised(), task.is_occupying());
        node.sharers.by_task.insert(task.id, Sharer { gpu: task.resources.slots(), owner, is_promised, is_occupying });
    }
    let counted = |total| if sign == Sign::Add { total + task.resources } else { total - task.resources };
    set_member(&mut node.tasks, task.id, sign == Sign::Add);
    if task.is_promised() {
        let tier = task.effective_tier() as usize;
        node.promised[tier] = counted(node.promised[tier]);
    }
    if task.is_occupying() {
        node.occupied = counted(node.occupied);
    }
}
