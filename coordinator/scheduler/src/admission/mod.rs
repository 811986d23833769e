//! Admission: checks a new job or a change to one, and turns it into a spec or a refusal.

mod changes;
mod dependencies;
mod fraction;
mod program;
mod requeue;
mod rerun;
mod resolve;
mod serving;
mod shape;
mod sizing;
mod time_limit;
mod update_model;
mod update_training;

pub use changes::too_late;
pub use dependencies::{FinalStates, ended_dependencies};
use neap_policy::Limit;
use neap_protocol::api::ReservedName;
use neap_spec::job::{Association, JobSpec, Work};
use neap_spec::request::JobRequest;
use neap_spec::text::counted;
pub use program::check_program;
pub use requeue::jobs_to_requeue;
pub use rerun::{StoredRequest, guess_defaults, stored_request};
pub use resolve::check_dependencies;
pub use time_limit::Leeway;
pub use update_model::{abort_update, forecast_update, scale, update};
pub use update_training::amend;

use crate::refusal::Refusal;
use crate::state::{Demand, State};
use crate::{limits, view};

/// Resolves a request, and refuses the job if its name is taken, its user has too many, or it could never run.
pub fn admit(state: &State, user: &str, request: JobRequest) -> Result<JobSpec, Refusal> {
    resolve::check_webhooks(state, &request)?;
    let spec = resolve::resolve(state, user, request)?;
    if matches!(spec.work, Work::Inference(_)) {
        check_name_is_free(state, &spec.name, user)?;
    }
    check_active_jobs(state, &spec.association, spec.array.as_ref().map_or(1, |array| array.indices.count().into()))?;
    check_possible(state, &spec)?;
    Ok(spec)
}

fn check_active_jobs(state: &State, association: &Association, added: u64) -> Result<(), Refusal> {
    let active = state.accounts().get(association).map_or(0, |account| account.active_jobs);
    let most = state.policy().limit(association, Limit::ActiveJobs).filter(|_| added > 0);
    if let Some(most) = most.filter(|&most| active + added > most) {
        let (user, bank, jobs) = (&association.user, &association.bank, counted(active, "unfinished job"));
        let remedy = match added {
            1 => "; wait for one to end, or cancel one".to_owned(),
            _ => format!(", and this array would add {added}; submit a smaller one"),
        };
        return Err(Refusal::Conflict(format!(
            "max_active_jobs is {most}, and {user} has {jobs} in the bank {bank}{remedy}"
        )));
    }
    Ok(())
}

/// Refuses a job that is too big by itself, for a limit or for the registered nodes.
pub fn check_possible(state: &State, spec: &JobSpec) -> Result<(), Refusal> {
    let demand = Demand::of(spec).without_capabilities();
    let excesses = limits::excesses(state, &spec.association, &demand);
    let mut problems: Vec<String> = excesses
        .iter()
        .filter(|excess| limits::is_too_big_alone(excess))
        .map(|excess| format!("{}, and this job alone needs {}", limits::describe_limit(excess), excess.needed))
        .collect();
    problems.extend(limits::never_fits(state, &demand));
    if problems.is_empty() {
        return Ok(());
    }
    let mut advice = "`neap limits` and `neap nodes` show what you can ask for".to_owned();
    if sizing::is_unsplit(state, spec) {
        advice += ". --gpus is split only evenly, over the fewest nodes; give --nodes, or --total-gpus to round up";
    }
    Err(Refusal::Conflict(format!("this job could never run: {}; {advice}", problems.join("; "))))
}

fn check_name_is_free(state: &State, name: &str, asking: &str) -> Result<(), Refusal> {
    if let Some(job) = state.index().by_name.get(name) {
        let message =
            format!("job {job} is already called {name}; change it with `neap update`, or choose another name");
        return Err(Refusal::Conflict(message));
    }
    match view::reserved_name(state, name).filter(|reserved| reserved.user != asking) {
        None => Ok(()),
        Some(ReservedName { user, until, .. }) => Err(Refusal::Conflict(format!(
            "the name {name} is {user}'s until {until}, since their clients may still call it; choose another, or \
             ask them or an administrator to run `neap names release {name}`"
        ))),
    }
}
