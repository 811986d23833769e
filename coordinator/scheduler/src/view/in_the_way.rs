//! The jobs that a waiting job waits for, by name.

use std::collections::BTreeSet;

use neap_spec::ids::JobId;
use neap_spec::states::Tier;
use neap_spec::text::listed;

use crate::plan::{self, Request};
use crate::state::{Job, State, Total};

const MOST_NAMED: usize = 5;

impl State {
    /// The jobs that use the limits and quotas which hold this one.
    pub(super) fn using_its_limits(&self, job: &Job) -> Option<String> {
        let (association, demand) = (job.association(), job.demand());
        let mut charges = self.charges(association, &demand, Total::holding(demand.tier));
        let excesses = self.excesses_among(&demand, &charges);
        charges.retain(|charge| excesses.contains(&charge.as_excess()));
        let counts = |other: &&Job| charges.iter().any(|charge| self.part_in(charge, association, other) > 0);
        named(self.jobs_counted(job, &charges).filter(counts).map(|other| other.id).collect())
    }

    /// The jobs that must leave the nodes which should have the request's room soonest.
    pub(super) fn on_its_nodes(&self, request: &Request) -> Option<String> {
        let mut request = request.clone();
        let (seats, _) = self.soonest_seats(&request).or_else(|| {
            // Preemptible training gathers nothing from guaranteed work, but waits for it all the same.
            request.demand.tier = request.demand.is_training().then_some(Tier::Guaranteed)?;
            self.soonest_seats(&request)
        })?;
        let jobs = seats.iter().flat_map(|(&node, &tasks)| plan::in_the_way(self, &request.demand, node, tasks));
        named(jobs.map(|(_, other)| other.id).collect())
    }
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
