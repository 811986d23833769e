//! Decides which jobs may be queued again on demand.

use neap_spec::ids::JobId;
use neap_spec::program::RunOn;

use super::{check_active_jobs, check_possible};
use crate::refusal::Refusal;
use crate::state::{AfterStop, Job, Outcome, Phase, State};

/// The job itself, or those of an array's elements that have started and can run again.
pub fn jobs_to_requeue(state: &State, id: JobId) -> Result<Vec<JobId>, Refusal> {
    let asked = &*state.jobs()[&id];
    let jobs: Vec<&Job> = match asked.elements {
        Some(_) => state.elements_of(asked).filter(|element| obstacle(state, element).is_none()).collect(),
        None => match obstacle(state, asked) {
            None => vec![asked],
            Some(obstacle) => return Err(Refusal::Conflict(format!("job {id} {obstacle}"))),
        },
    };
    if jobs.is_empty() {
        let remedy = format!("`neap jobs --array {id}` lists them");
        return Err(Refusal::Conflict(format!("no element of job {id} has started and can run again; {remedy}")));
    }
    // A finished job comes back only if a new one like it would be accepted.
    let finished: Vec<&&Job> = jobs.iter().filter(|job| job.is_finished()).collect();
    if let Some(job) = finished.first() {
        let (owner, policy) = (job.association(), state.policy());
        policy.association(&owner.user, Some(&owner.bank)).map_err(Refusal::Conflict)?;
        if let Some(queue) = job.spec.queue.as_deref() {
            policy.queue_for(&owner.bank, Some(queue)).map_err(Refusal::Conflict)?;
        }
        check_active_jobs(state, owner, finished.len() as u64)?;
        check_possible(state, &job.spec)?;
    }
    Ok(jobs.iter().map(|job| job.id).collect())
}

/// Why the job cannot be queued again, as the end of a sentence.
fn obstacle(state: &State, job: &Job) -> Option<&'static str> {
    let whole = state.array_or_self(job);
    let program = &whole.spec.program;
    let had_a_client = program.is_attached || program.stdin.is_some();
    let has_met = |job: &Job| job.gate.is_clear() && job.gate.unmet.is_none();
    Some(match &job.phase {
        _ if job.is_inference() => "is inference; `neap update` with no option restarts its replicas",
        _ if program.terminal.is_some() => "has a terminal; start another with `neap run --pty`",
        _ if program.run_on() == RunOn::None => "is an allocation, which has no command to run again; ask for another",
        Phase::Gated | Phase::Waiting | Phase::Placed | Phase::Array => "is waiting to start already",
        Phase::Paused => "is paused; `neap resume` queues it",
        // Otherwise a job could undo its own cancellation from a handler of SIGTERM.
        Phase::Stopping(AfterStop::Finish(Outcome::Cancelled)) => "is being cancelled; try again once it has stopped",
        _ if job.spec.timing.run_once => "may run only once; `neap rerun` submits a new job like it, once it has ended",
        _ if job.is_over() && (state.is_in_doubt(job.id) || state.has_written_off_task(job)) => {
            "may still be running on a lost node, or have succeeded there; if you are sure, use `neap rerun`"
        }
        Phase::Started | Phase::Stopping(_) => return None,
        Phase::Finished(_) if job.attempt == 0 || !has_met(job) || !has_met(whole) => {
            "ended while it was waiting; submit it again, with `neap rerun`"
        }
        Phase::Finished(_) if had_a_client || program.has_forgotten || state.is_in_doubt(whole.id) => {
            "cannot be run again as it was; `neap rerun` submits a new job like it"
        }
        Phase::Finished(_) => return None,
    })
}
