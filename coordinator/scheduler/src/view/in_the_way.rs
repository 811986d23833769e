//! The jobs that a waiting job waits for, by name.

use std::collections::BTreeSet;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::text::listed;

use super::standing::soonest_seats;
use crate::limits;
use crate::plan::{self, Request};
use crate::state::{Job, State, Total};

const MOST_NAMED: usize = 5;

/// The jobs that use the limits and quotas which hold this one.
pub fn using_its_limits(state: &State, job: &Job) -> Option<String> {
    let (association, demand) = (job.association(), job.demand());
    let mut checks = limits::checks(state, association, &demand, Total::holding(demand.tier));
    let excesses = limits::excesses_among(state, &demand, &checks);
    checks.retain(|check| excesses.contains(&check.as_excess()));
    let counts = |other: &&Job| checks.iter().any(|check| limits::usage_by(state, check, association, other) > 0);
    named(limits::jobs_counted(state, job, &checks).filter(counts).map(|other| other.id).collect())
}

/// The jobs that must leave the nodes which should have the request's room soonest.
pub fn on_its_nodes(state: &State, request: &Request) -> Option<String> {
    let mut request = request.clone();
    let (seats, _) = soonest_seats(state, &request).or_else(|| {
        // Preemptible training gathers nothing from guaranteed work, but waits for it all the same.
        request.demand.tier = request.demand.is_training().then_some(Tier::Guaranteed)?;
        soonest_seats(state, &request)
    })?;
    let jobs = seats.iter().flat_map(|(&node, &tasks)| plan::jobs_in_the_way(state, &request.demand, node, tasks));
    named(jobs.map(|(_, other)| other.id).collect())
}

/// `job 4 is`, or `jobs 4, 7 and 9 are`.
fn named(jobs: BTreeSet<JobId>) -> Option<String> {
    let mut names: Vec<String> = jobs.iter().take(MOST_NAMED).map(JobId::to_string).collect();
    names.extend((jobs.len() > MOST_NAMED).then(|| format!("{} more", jobs.len() - MOST_NAMED)));
    let names = listed(names.iter().map(String::as_str));
    match jobs.len() {
        0 => None,
        1 => Some(format!("job {names} is")),
        _ => Some(format!("jobs {names} are")),
    }
}
