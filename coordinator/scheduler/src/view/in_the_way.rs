//! Naming the jobs that a waiting job waits for.

use std::collections::BTreeSet;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::text::listed;

use super::standing::soonest_nodes;
use crate::limits;
use crate::plan::{self, Request};
use crate::state::{Job, State, UsageBasis};

const MAX_NAMED: usize = 5;

/// Names the jobs that use the limits and quotas which hold this one.
pub fn name_limit_users(state: &State, job: &Job) -> Option<String> {
    let (association, demand) = (job.association(), job.demand());
    let mut checks = limits::checks(state, association, &demand, UsageBasis::holding(demand.tier));
    let excesses = limits::excesses_among(state, &demand, &checks);
    checks.retain(|check| excesses.contains(&check.as_excess()));
    let counts = |other: &&Job| checks.iter().any(|check| limits::usage_by(state, check, association, other) > 0);
    format_jobs(limits::jobs_counted(state, job, &checks).filter(counts).map(|other| other.id).collect())
}

/// Names the jobs that must end on the nodes where the request should fit soonest.
pub fn name_node_users(state: &State, request: &Request) -> Option<String> {
    let mut request = request.clone();
    let (tasks_by_node, _) = soonest_nodes(state, &request).or_else(|| {
        // Preemptible training cannot reserve nodes from guaranteed work, but waits for that work all the same.
        request.demand.tier = request.demand.is_training().then_some(Tier::Guaranteed)?;
        soonest_nodes(state, &request)
    })?;
    let jobs =
        tasks_by_node.iter().flat_map(|(&node, &tasks)| plan::jobs_in_the_way(state, &request.demand, node, tasks));
    format_jobs(jobs.map(|(_, other)| other.id).collect())
}

/// Formats the jobs as `job 4 is`, or `jobs 4, 7 and 9 are`.
fn format_jobs(jobs: BTreeSet<JobId>) -> Option<String> {
    let mut names: Vec<String> = jobs.iter().take(MAX_NAMED).map(JobId::to_string).collect();
    names.extend((jobs.len() > MAX_NAMED).then(|| format!("{} more", jobs.len() - MAX_NAMED)));
    let names = listed(names.iter().map(String::as_str));
    match jobs.len() {
        0 => None,
        1 => Some(format!("job {names} is")),
        _ => Some(format!("jobs {names} are")),
    }
}
