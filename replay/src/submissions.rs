//! Turns a trace's jobs into submissions, and adds their users to the policy. The scheduler never sees a `duration`.

use neap_import::trace::TraceJob;
use neap_policy::{Bank, Bound, DEFAULT_BANK, Limit, Membership, Policy};
use neap_spec::hardware::Hardware;
use neap_spec::job::{JobKind, ReplicaRange};
use neap_spec::request::{JobRequest, RangeRequest};

/// The user and the bank of `--serve`. A policy that lists this user puts it under limits and quotas.
pub const SERVING_USER: &str = "inference";

pub fn user_of(job: &TraceJob) -> &str {
    job.user.as_deref().unwrap_or("anonymous")
}

/// Adds the banks and associations that the policy lacks.
pub fn with_trace_users(policy: &Policy, jobs: &[TraceJob]) -> Policy {
    let mut policy = policy.clone();
    for job in jobs {
        if let Some(bank) = job.bank.as_ref().filter(|bank| !policy.has_bank(bank)) {
            policy.banks.insert(bank.clone(), Bank::default());
        }
        policy.find_or_add_membership(user_of(job), job.bank.as_deref());
    }
    policy
}

pub fn add_serving_user(policy: &mut Policy) {
    if !policy.users.contains_key(SERVING_USER) {
        let limits = Limit::ALL.into_iter().map(|limit| (limit, Bound::Unlimited)).collect();
        let membership = Membership { bank: SERVING_USER.to_owned(), limits, ..Membership::default() };
        policy.banks.entry(SERVING_USER.to_owned()).or_default();
        policy.users.insert(SERVING_USER.to_owned(), vec![membership]);
    }
}

#[derive(Clone, Copy)]
pub struct NodeSize {
    gpus: u32,
    cores: u32,
}

impl NodeSize {
    /// The most GPUs and the most cores that any node has.
    pub fn largest(nodes: &[Hardware]) -> Self {
        let max = |amount: fn(&Hardware) -> u32| nodes.iter().map(amount).max().unwrap_or(0).max(1);
        Self { gpus: max(|node| node.gpus.iter().flatten().count() as u32), cores: max(|node| node.cores) }
    }
}

/// Spreads the job evenly over the fewest nodes that fit it, unless the trace gives more.
pub fn training(job: &TraceJob, policy: &Policy, NodeSize { gpus, cores }: NodeSize) -> JobRequest {
    let needs = [job.gpus.div_ceil(gpus), job.cores.unwrap_or(0).div_ceil(cores), job.nodes.unwrap_or(0)];
    let nodes = needs.into_iter().fold(1, u32::max);
    JobRequest {
        bank: job.bank.clone(),
        // The queues of another scheduler mean nothing under a policy that lacks them.
        queue: job.queue.clone().filter(|queue| policy.queues.contains_key(queue)),
        nodes: Some(nodes),
        gpus: Some(job.gpus.div_ceil(nodes)),
        cores: job.cores.map(|cores| cores.div_ceil(nodes).max(1)),
        time: job.time_limit.map(|seconds| format!("{seconds}s")),
        preemptible: Some(job.preemptible),
        command: Some(vec!["replay".into()]),
        ..JobRequest::default()
    }
}

pub fn serving(range: ReplicaRange, policy: &Policy) -> JobRequest {
    let bank = policy.users[SERVING_USER].first().map_or(DEFAULT_BANK, |membership| &membership.bank);
    let takes_inference = |name: &&String| {
        policy.queue_for(bank, Some(name)).is_ok_and(|found| found.is_some_and(|(_, queue)| queue.max_time.is_none()))
    };
    let default = policy.queues.iter().find(|(_, queue)| queue.default).map(|(name, _)| name);
    JobRequest {
        kind: JobKind::Inference,
        queue: default
            .and_then(|default| [default].into_iter().chain(policy.queues.keys()).find(takes_inference))
            .cloned(),
        range: RangeRequest { min_replicas: Some(range.min), max_replicas: Some(range.max), ..RangeRequest::default() },
        command: Some(vec!["model".into()]),
        ..JobRequest::default()
    }
}
