//! Checks shared by the requests that change an existing job.

use neap_spec::ids::JobId;
use neap_spec::job::JobSpec;

use super::check_possible;
use crate::refusal::Refusal;
use crate::state::{Demand, State};

/// Refuses unless the job is an unfinished inference job.
pub fn check_is_live_model(state: &State, id: JobId, verb: &str) -> Result<(), Refusal> {
    let job = &state.jobs()[&id];
    let done = format!("{}ed", verb.trim_end_matches('e'));
    let training = || Refusal::Conflict(format!("job {id} is a training job, and only inference can be {done}"));
    job.replica_range().ok_or_else(training)?;
    if job.is_over() {
        return Err(too_late(state, id, verb));
    }
    Ok(())
}

/// A job's shape and minimum can change only while it holds no resources.
pub fn check_resize(state: &State, id: JobId, new: &JobSpec) -> Result<(), Refusal> {
    let job = &state.jobs()[&id];
    let fixed = if new.serving.nodes != job.span() { "nodes" } else { "GPUs, cores and memory" };
    let needs_more = !job.spec.shape.capabilities.contains(new.shape.capabilities);
    let fixed = if needs_more && new.shape.fraction == job.spec.shape.fraction { "use of an image" } else { fixed };
    if (&new.shape, new.serving.nodes) != (&job.spec.shape, job.span()) && job.stage().is_some() {
        return Err(Refusal::Conflict(format!(
            "job {id}'s {fixed} cannot change while it is placed; pause it, update it once it has \
             stopped, then resume it"
        )));
    }
    if Demand::of(new) == job.demand() {
        return Ok(());
    }
    if job.is_placed() {
        let advice = "pause it, scale it, then resume it";
        return Err(Refusal::Conflict(format!("job {id}'s minimum cannot change while it is placed; {advice}")));
    }
    check_possible(state, new)
}

pub fn too_late(state: &State, job: JobId, verb: &str) -> Refusal {
    let ending = state.job_state(&state.jobs()[&job]);
    Refusal::Conflict(format!("job {job} is over ({ending}), so there is nothing to {verb}"))
}
