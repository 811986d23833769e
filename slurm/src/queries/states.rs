//! Slurm's states of jobs and reasons for waiting, from neap's.

use anyhow::{Context, Result};
use neap_protocol::api::{Hold, JobRow};
use neap_spec::states::{EndReason, JobState};

/// A state's short and long names.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct State {
    pub code: &'static str,
    pub name: &'static str,
}

const fn state(code: &'static str, name: &'static str) -> State {
    State { code, name }
}

pub const PENDING: State = state("PD", "PENDING");
pub const RUNNING: State = state("R", "RUNNING");
pub const COMPLETING: State = state("CG", "COMPLETING");
pub const COMPLETED: State = state("CD", "COMPLETED");
pub const CANCELLED: State = state("CA", "CANCELLED");
pub const FAILED: State = state("F", "FAILED");
pub const TIMEOUT: State = state("TO", "TIMEOUT");
pub const NODE_FAIL: State = state("NF", "NODE_FAIL");
pub const OUT_OF_MEMORY: State = state("OOM", "OUT_OF_MEMORY");

const USED: [State; 9] =
    [PENDING, RUNNING, COMPLETING, COMPLETED, CANCELLED, FAILED, TIMEOUT, NODE_FAIL, OUT_OF_MEMORY];
/// A filter may name these, though no job of neap's is ever in one.
#[rustfmt::skip]
const UNUSED: [State; 15] = [
    state("S", "SUSPENDED"), state("PR", "PREEMPTED"), state("BF", "BOOT_FAIL"), state("DL", "DEADLINE"),
    state("CF", "CONFIGURING"), state("RS", "RESIZING"), state("RD", "RESV_DEL_HOLD"), state("RQ", "REQUEUED"),
    state("RF", "REQUEUE_FED"), state("RH", "REQUEUE_HOLD"), state("RV", "REVOKED"), state("SI", "SIGNALING"),
    state("SE", "SPECIAL_EXIT"), state("SO", "STAGE_OUT"), state("ST", "STOPPED"),
];

impl State {
    pub fn of(job: &JobRow) -> Self {
        match job.state {
            JobState::Held | JobState::Queued | JobState::Paused => PENDING,
            // It has been given nodes, but they are not free yet.
            JobState::Starting if job.run.is_none() => PENDING,
            JobState::Starting | JobState::Running => RUNNING,
            JobState::Stopping => COMPLETING,
            JobState::Succeeded => COMPLETED,
            JobState::Cancelled => CANCELLED,
            JobState::Failed => match job.end.as_ref().and_then(|end| end.reason) {
                Some(EndReason::TimeLimit) => TIMEOUT,
                Some(EndReason::OutOfMemory) => OUT_OF_MEMORY,
                Some(EndReason::NodeLost) => NODE_FAIL,
                _ => FAILED,
            },
        }
    }

    pub fn is_finished(self) -> bool {
        USED[3..].contains(&self)
    }
}

/// Reads a list of states, each by either name, or `all`.
pub fn parse(words: &[String]) -> Result<Vec<State>> {
    if words.iter().any(|word| word.eq_ignore_ascii_case("all")) {
        return Ok(USED.into());
    }
    let find = |word: &String| {
        let is_named = |state: &State| [state.code, state.name].iter().any(|name| name.eq_ignore_ascii_case(word));
        USED.into_iter().chain(UNUSED).find(is_named).with_context(|| {
            format!("Invalid job state specified: {word:.40}; use {}", USED.map(|state| state.name).join(", "))
        })
    };
    words.iter().map(find).collect()
}

/// Why a job is waiting, or why it failed.
pub fn reason(job: &JobRow) -> &'static str {
    match job.state {
        JobState::Paused => "JobHeldUser",
        JobState::Held | JobState::Queued if job.lacks_nodes => "ReqNodeNotAvail",
        JobState::Held => match job.holds.first() {
            Some(Hold::Dependency | Hold::Singleton) => "Dependency",
            Some(Hold::ArrayLimit) => "JobArrayTaskLimit",
            Some(Hold::BeginTime) => "BeginTime",
            Some(Hold::MaxRunningJobs) => "AssocMaxJobsLimit",
            Some(Hold::MaxResources) => "AssociationResourceLimit",
            Some(Hold::BankQuota) => "AssocGrpGRES",
            Some(Hold::Budget) => "AssocGrpGRESMinutes",
            Some(Hold::BehindHeldJob) | None => "Priority",
        },
        JobState::Queued if !job.is_next => "Priority",
        JobState::Queued | JobState::Starting if job.run.is_none() => "Resources",
        _ => match job.end.as_ref().and_then(|end| end.reason) {
            Some(EndReason::TimeLimit) => "TimeLimit",
            Some(EndReason::OutOfMemory) => "OutOfMemory",
            Some(EndReason::NodeLost) => "NodeDown",
            Some(EndReason::LaunchFailed) => "JobLaunchFailure",
            Some(EndReason::Dependency) => "DependencyNeverSatisfied",
            _ if job.state == JobState::Failed => "NonZeroExitCode",
            _ => "None",
        },
    }
}

/// Whether a waiting job would start if there were room and its limits allowed.
pub fn is_eligible(job: &JobRow) -> bool {
    let is_gate = |hold: &Hold| matches!(hold, Hold::Dependency | Hold::Singleton | Hold::ArrayLimit | Hold::BeginTime);
    job.state != JobState::Paused && !job.holds.iter().any(is_gate)
}
