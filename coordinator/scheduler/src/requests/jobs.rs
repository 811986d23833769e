//! Submitting, cancelling, pausing, resuming, requeueing and expediting jobs.

use neap_spec::exit::StopReason;
use neap_spec::ids::JobId;
use neap_spec::request::JobRequest;

use crate::admission::{self, FinalStates};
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
    archived: &FinalStates,
) -> Result<JobId, Refusal> {
    let is_paused = request.paused == Some(true);
    let spec = admission::admit(decider.state(), user, request)?;
    let job = JobId(decider.state().last_ids().job + 1);
    let ended = admission::ended_dependencies(decider.state(), job, &spec.after, archived)?;
    decider.emit(Event::Submitted { job, spec });
    ended.into_iter().for_each(|event| decider.emit(event));
    if is_paused {
        pause(decider, job)?;
    }
    Ok(job)
}

/// Cancels a job, and records who did, for the job and for each element that was not cancelled already.
pub fn cancel_as(decider: &mut Decider, job: JobId, user: &str) -> Result<(), Refusal> {
    let is_unclaimed =
        |job: &Job| !job.is_finished() && job.after_stop() != Some(&AfterStop::Finish(Outcome::Cancelled));
    let mut jobs = decider.state().live_elements(job, is_unclaimed);
    jobs.extend(is_unclaimed(&decider.state().jobs()[&job]).then_some(job));
    cancel(decider, job)?;
    if !jobs.is_empty() {
        decider.emit(Event::CancelledBy { jobs, user: user.to_owned() });
    }
    Ok(())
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
    let would_fail = |job: &Job| {
        job.spec.timing.run_once && matches!(job.phase, Phase::Started | Phase::Stopping(AfterStop::Requeue { .. }))
    };
    if would_fail(&state.jobs()[&job]) || !state.live_elements(job, would_fail).is_empty() {
        let remedy = "cancel it, or pause only what waits with --let-run";
        return Err(Refusal::Conflict(format!("job {job} may run only once, so it could not be resumed; {remedy}")));
    }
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

/// Pauses a job without stopping it: now if it is waiting, and otherwise when it would be queued again.
pub fn pause_later(decider: &mut Decider, id: JobId) -> Result<(), Refusal> {
    let job = &decider.state().jobs()[&id];
    match job.phase {
        Phase::Array => {
            let elements = decider.state().live_elements(id, |each| !each.is_over());
            return elements.into_iter().try_for_each(|each| pause_later(decider, each));
        }
        _ if job.is_inference() => {
            return Err(Refusal::Conflict(format!("job {id} is inference, which never ends; leave out --let-run")));
        }
        Phase::Started | Phase::Stopping(AfterStop::Requeue { .. }) if job.pauses_later => {}
        Phase::Started | Phase::Stopping(AfterStop::Requeue { .. }) => {
            decider.emit(Event::PauseDeferred { job: id, is_wanted: true })
        }
        _ => return pause(decider, id),
    }
    Ok(())
}

/// Stops a job that has started, or takes one that has finished, and puts it at the back of the queue.
pub fn requeue(decider: &mut Decider, id: JobId, is_paused: bool) -> Result<(), Refusal> {
    for job in admission::jobs_to_requeue(decider.state(), id)? {
        let is_pausing = decider.state().is_pausing(job);
        decider.emit(Event::Requeued { job, reason: StopReason::Requeued });
        // A job that requeues itself when it is signalled must not undo a pause by that.
        if is_paused || is_pausing {
            pause(decider, job)?;
        }
    }
    Ok(())
}

/// Puts a job, or an array's elements, ahead of all others until it starts, in place of any that was before.
pub fn expedite(decider: &mut Decider, id: JobId, is_wanted: bool) -> Result<(), Refusal> {
    let state = decider.state();
    let is_concerned = |job: &Job| match is_wanted {
        true => matches!(job.phase, Phase::Waiting | Phase::Gated | Phase::Paused),
        false => job.is_expedited,
    };
    let mut jobs = state.live_elements(id, is_concerned);
    jobs.extend(is_concerned(&state.jobs()[&id]).then_some(id));
    if jobs.is_empty() {
        return Err(Refusal::Conflict(match is_wanted {
            true => format!(
                "job {id} is {}, and only a job that waits can be put first",
                state.job_state(&state.jobs()[&id])
            ),
            false => format!("job {id} has not been put first, so there is nothing to undo"),
        }));
    }
    let earlier = if is_wanted { state.index().expedited.iter().copied().collect() } else { Vec::new() };
    if !earlier.is_empty() {
        decider.emit(Event::Expedited { jobs: earlier, is_first: false });
    }
    decider.emit(Event::Expedited { jobs, is_first: is_wanted });
    Ok(())
}

pub fn resume(decider: &mut Decider, job: JobId) -> Result<(), Refusal> {
    let is_paused = |job: &Job| matches!(job.phase, Phase::Paused | Phase::Stopping(AfterStop::Pause));
    let is_resumable = |job: &Job| is_paused(job) || job.pauses_later && !job.is_over();
    let mut paused = decider.state().live_elements(job, is_resumable);
    paused.extend(is_resumable(&decider.state().jobs()[&job]).then_some(job));
    if paused.is_empty() {
        let state = decider.state().job_state(&decider.state().jobs()[&job]);
        return Err(Refusal::Conflict(format!("job {job} is {state}, and only a paused job can be resumed")));
    }
    for job in paused {
        let is_paused = is_paused(&decider.state().jobs()[&job]);
        decider.emit(if is_paused { Event::Resumed { job } } else { Event::PauseDeferred { job, is_wanted: false } });
    }
    Ok(())
}
