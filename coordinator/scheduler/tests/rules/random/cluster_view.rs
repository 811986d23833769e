//! The cluster as its API shows it, and sums over that. None of this uses the scheduler's own totals.

use std::collections::{BTreeMap, BTreeSet};

use neap_policy::{Limit, Policy};
use neap_protocol::api::{GpuState, Hold, JobView, NodeState, NodeView, TaskState, TaskView, WholeNode};
use neap_scheduler::{Scheduler, State, view};
use neap_spec::ids::JobId;
use neap_spec::job::{Association, JobKind};
use neap_spec::states::{JobState, Tier};

pub struct ClusterView {
    pub policy: Policy,
    pub jobs: BTreeMap<JobId, JobView>,
    /// The tasks that have not ended.
    pub tasks: Vec<(JobId, TaskView)>,
    pub nodes: Vec<NodeView>,
}

/// The work that a limit or a quota counts.
#[derive(Clone, Copy)]
pub enum Scope<'a> {
    Whole,
    Queue(&'a str),
    Model(&'a str),
}

pub type JobTask<'a> = &'a (JobId, TaskView);

pub fn is_promised((_, task): &JobTask) -> bool {
    task.state != TaskState::Stopping
}

pub fn is_non_preemptible((_, task): &JobTask) -> bool {
    matches!(task.tier, Tier::Guaranteed | Tier::Minimum)
}

/// Whether the job has yet to join the queue, so that the rules for holding and placing do not apply to it.
pub fn is_gated(job: &JobView) -> bool {
    matches!(job.holds[..], [Hold::Dependency | Hold::ArrayLimit | Hold::BeginTime | Hold::Singleton, ..])
}

/// Whether `why` says that the job keeps off some node or GPU model.
pub fn avoids_nodes(scheduler: &Scheduler, job: JobId) -> bool {
    scheduler.explain(job).reasons.iter().any(|each| each.message.starts_with("it keeps off"))
}

pub fn association(job: &JobView) -> Association {
    Association { user: job.user.as_str().into(), bank: job.bank.as_str().into() }
}

impl ClusterView {
    pub fn of(state: &State) -> Self {
        let jobs: BTreeMap<_, _> =
            view::job_views(state, false).into_iter().filter(|job| !is_gated(job)).map(|job| (job.id, job)).collect();
        let tasks =
            jobs.keys().flat_map(|&job| view::job_detail(state, job).tasks.into_iter().map(move |task| (job, task)));
        let tasks = tasks.filter(|(_, task)| task.state != TaskState::Ended).collect();
        Self { policy: state.policy().clone(), jobs, tasks, nodes: view::node_views(state) }
    }

    pub fn promised(&self) -> Vec<JobTask<'_>> {
        self.tasks.iter().filter(is_promised).collect()
    }

    /// The tasks of each of a model's replicas that is placed and not stopping.
    pub fn replicas(&self, job: JobId) -> Vec<Vec<JobTask<'_>>> {
        let mut replicas: BTreeMap<u32, Vec<JobTask>> = BTreeMap::new();
        for task in self.tasks.iter().filter(is_promised).filter(|(id, _)| *id == job) {
            replicas.entry(task.1.index).or_default().push(task);
        }
        replicas.into_values().collect()
    }

    pub fn limits<'a>(&'a self, job: &'a JobView) -> Vec<(Scope<'a>, Limit, u64)> {
        let (owner, queue) = (association(job), job.request.queue.as_deref());
        let whole = Limit::HOLDING.map(|limit| Some((Scope::Whole, limit, self.policy.limit(&owner, limit)?)));
        let in_queue =
            Limit::HOLDING.map(|limit| Some((Scope::Queue(queue?), limit, self.policy.queue_limit(queue?, limit)?)));
        let by_model = self.policy.model_limits(&owner).map(|(model, most)| (Scope::Model(model), Limit::Gpus, most));
        whole.into_iter().chain(in_queue).flatten().chain(by_model).collect()
    }

    pub fn quotas<'a>(&'a self, job: &'a JobView) -> Vec<(&'a str, Scope<'a>, u64)> {
        let whole = self.policy.quotas(&job.bank).map(|(bank, most)| (bank, Scope::Whole, most));
        whole
            .chain(self.policy.model_quotas(&job.bank).map(|(bank, model, most)| (bank, Scope::Model(model), most)))
            .collect()
    }

    /// Whether a quota on a GPU model applies. A replica on that model may then have to stay surplus, though the
    /// minimum is short.
    pub fn has_model_quota(&self, job: JobId) -> bool {
        self.policy.model_quotas(&self.jobs[&job].bank).next().is_some()
    }

    fn is_in(&self, scope: Scope, job: JobId) -> bool {
        !matches!(scope, Scope::Queue(queue) if self.jobs[&job].request.queue.as_deref() != Some(queue))
    }

    fn amounts(&self, (job, task): JobTask) -> WholeNode {
        let request = &self.jobs[job].request;
        task.whole_node.unwrap_or(WholeNode { cores: request.cores.into(), memory_bytes: request.memory_bytes })
    }

    fn gpus_in(&self, scope: Scope, task: &TaskView) -> u64 {
        let Scope::Model(model) = scope else { return task.gpus.len() as u64 };
        let gpus = self.nodes.iter().filter(|node| node.name == task.node).flat_map(|node| &node.gpus);
        gpus.filter(|gpu| task.gpus.contains(&gpu.index) && gpu.model.to_lowercase().contains(model)).count() as u64
    }

    /// What some tasks count towards an association's limit. Jobs count only if they have one of the tasks.
    pub fn usage(&self, tasks: &[JobTask], owner: &Association, scope: Scope, limit: Limit) -> u64 {
        let own = tasks.iter().filter(|(job, _)| association(&self.jobs[job]) == *owner && self.is_in(scope, *job));
        match limit {
            Limit::ActiveJobs | Limit::RunningJobs => own.map(|(job, _)| job).collect::<BTreeSet<_>>().len() as u64,
            Limit::Nodes => own.map(|(job, task)| (job, &task.node)).collect::<BTreeSet<_>>().len() as u64,
            Limit::Cores => own.map(|task| self.amounts(task).cores).sum(),
            Limit::Gpus => own.map(|(_, task)| self.gpus_in(scope, task)).sum(),
        }
    }

    /// Like [`Self::usage`], but a placed inference job counts even with no replica.
    pub fn placed_usage(&self, tasks: &[JobTask], owner: &Association, scope: Scope, limit: Limit) -> u64 {
        let is_empty_model = |job: &&JobView| {
            job.kind == JobKind::Inference
                && matches!(job.state, JobState::Starting | JobState::Running)
                && association(job) == *owner
                && self.is_in(scope, job.id)
                && tasks.iter().all(|(id, _)| *id != job.id)
        };
        let empty_models = self.jobs.values().filter(is_empty_model).count() as u64;
        self.usage(tasks, owner, scope, limit) + if limit == Limit::RunningJobs { empty_models } else { 0 }
    }

    pub fn quota_usage(&self, bank: &str, scope: Scope) -> u64 {
        let is_under = |(job, _): &JobTask| self.policy.lineage(&self.jobs[job].bank).any(|each| each == bank);
        self.tasks.iter().filter(is_non_preemptible).filter(is_under).map(|(_, task)| self.gpus_in(scope, task)).sum()
    }

    /// The GPU models whose limit or quota leaves no room for `gpus` more of the job's GPUs.
    pub fn barred_models<'a>(&'a self, job: &'a JobView, gpus: u64) -> Vec<&'a str> {
        let all: Vec<JobTask> = self.tasks.iter().collect();
        let limits = self.limits(job).into_iter();
        let limits =
            limits.map(|(scope, limit, most)| (scope, self.usage(&all, &association(job), scope, limit), most));
        let quotas =
            self.quotas(job).into_iter().map(|(bank, scope, most)| (scope, self.quota_usage(bank, scope), most));
        let model = |(scope, used, most)| match scope {
            Scope::Model(model) if used + gpus > most => Some(model),
            _ => None,
        };
        limits.chain(quotas).filter_map(model).collect()
    }

    /// How many tasks of a job would fit on a node beside `others`.
    pub fn room(&self, node: &NodeView, others: &[JobTask], job: &JobView, barred: &[&str]) -> u64 {
        if node.state != NodeState::Ready || !job.request.constraint.iter().all(|label| node.labels.contains(label)) {
            return 0;
        }
        let here = || others.iter().filter(|(_, task)| task.node == node.name);
        let request = &job.request;
        let has_all_its_nodes = Some(request.on_nodes.len() as u32) == request.nodes;
        if request.exclude_nodes.contains(&node.name)
            || has_all_its_nodes && !request.on_nodes.contains(&node.name)
            || request.exclusive && here().next().is_some()
        {
            return 0;
        }
        let gpus = (node.gpus.iter())
            .filter(|gpu| matches!(gpu.state, GpuState::Free | GpuState::Busy) && !gpu.drained)
            .filter(|gpu| request.gpu_model.as_ref().is_none_or(|model| gpu.model.to_lowercase().contains(model)))
            .filter(|gpu| !barred.iter().any(|model| gpu.model.to_lowercase().contains(model)))
            .filter(|gpu| here().all(|(_, task)| !task.gpus.contains(&gpu.index)));
        let cores = u64::from(node.cores).saturating_sub(here().map(|task| self.amounts(task).cores).sum());
        let memory = node.memory_bytes.saturating_sub(here().map(|task| self.amounts(task).memory_bytes).sum());
        [(gpus.count() as u64, request.gpus.into()), (cores, request.cores.into()), (memory, request.memory_bytes)]
            .into_iter()
            .filter_map(|(have, need): (u64, u64)| have.checked_div(need))
            .min()
            .unwrap()
    }
}
