//! Submitting, cancelling, pausing and resuming jobs.

use std::collections::BTreeMap;

use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;

use crate::admission;
use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::state::{AfterStop, Event, Job, Outcome, Phase};

/// Admits a job and returns its id.
///
/// `archived` says how its dependencies ended, for those that have left memory. If one is missing there, or is not
/// named by its id, the refusal is [`Refusal::Retired`].
pub fn submit_after(
    decider: &mut Decider,
    user: &str,
    request: JobRequest,
    archived: &BTreeMap<JobId, JobState>,
) -> Result<JobId, Refusal> {
    let spec = admission::admit(decider.state(), user, request)?;
    let job = JobId(decider.state().last_ids().job + 1);
    let mut ended = Vec::new();
    for awaited in spec.after.iter().map(|dependency| dependency.job) {
        let state = match decider.state().jobs().get(&awaited) {
            Some(awaited) => decider.state().job_state(awaited),
            None => *archived.get(&awaited).ok_or(Refusal::Retired(awaited))?,
        };
        ended.extend(state.is_finished().then_some(Event::DependencyEnded { job, awaited, state }));
    }
    decider.emit(Event::Submitted { job, spec });
    ended.into_iter().for_each(|event| decider.emit(event));
    Ok(job)
}

pub fn cancel(decider: &mut Decider, job: JobId) -> Result<(), Refusal> {
    let state = decider.state();
    // A failing job with `--requeue` is queued again if one of its nodes turns out to be lost.
    let may_come_back = state.jobs()[&job].spec.lease.is_some();
    match &state.jobs()[&job].phase {
        Phase::Array => {
            return state.live_elements(job, |_| true).into_iter().try_for_each(|each| cancel(decider, each));
        }
        Phase::Finished(Outcome::Cancelled | Outcome::Unmet { .. })
        | Phase::Stopping(AfterStop::Finish(Outcome::Cancelled)) => {}
        Phase::Stopping(AfterStop::Finish(_)) if !may_come_back => {}
        Phase::Finished(_) => return Err(admission::too_late(state, job, "cancel")),
        _ => decider.emit(Event::Stopped {
            job,
            reason: StopReason::Cancelled,
            after_stop: AfterStop::Finish(Outcome::Cancelled),
        }),
    }
    Ok(())
}

pub fn pause(decider: &mut Decider, job: JobId) -> Result<(), Refusal> {
    let state = decider.state();
    match &state.jobs()[&job].phase {
        Phase::Array => {
            return state
                .live_elements(job, |each| !each.is_over())
                .into_iter()
                .try_for_each(|each| pause(decider, each));
        }
        Phase::Paused | Phase::Stopping(AfterStop::Pause) => {}
        Phase::Finished(_) | Phase::Stopping(AfterStop::Finish(_)) => {
            return Err(admission::too_late(state, job, "pause"));
        }
        _ => decider.emit(Event::Stopped { job, reason: StopReason::Paused, after_stop: AfterStop::Pause }),
    }
    Ok(())
}

pub fn resume(decider: &mut Decider, job: JobId) -> Result<(), Refusal> {
    let is_paused = |job: &Job| matches!(job.phase, Phase::Paused | Phase::Stopping(AfterStop::Pause));
    let mut paused = decider.state().live_elements(job, is_paused);
    paused.extend(is_paused(&decider.state().jobs()[&job]).then_some(job));
    if paused.is_empty() {
        let state = decider.state().job_state(&decider.state().jobs()[&job]);
        return Err(Refusal::Conflict(format!("job {job} is {state}, and only a paused job can be resumed")));
    }
    paused.into_iter().for_each(|job| decider.emit(Event::Resumed { job }));
    Ok(())
}
