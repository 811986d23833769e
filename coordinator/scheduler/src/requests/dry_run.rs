//! Dry runs: what a request would do, found by doing it to a copy of the scheduler.

use std::collections::BTreeMap;

use neap_policy::Policy;
use neap_protocol::api::{DryRun, Effect};
use neap_spec::ids::JobId;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;

use super::jobs::submit_after;
use super::policy::set_policy;
use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::round::{self, Context, LimitReservations};
use crate::state::{Phase, State};
use crate::view;

pub fn try_submission(
    decider: &mut Decider,
    context: &mut Context,
    user: &str,
    request: JobRequest,
    archived: &BTreeMap<JobId, JobState>,
) -> Result<DryRun, Refusal> {
    let before = job_sizes(decider.state());
    let id = submit_after(decider, user, request, archived)?;
    round::run(decider, context);
    let state = decider.state();
    let tasks = state.jobs().range(id..).flat_map(|(_, job)| state.tasks_of(job));
    let mut nodes: Vec<_> = tasks.map(|task| state.nodes()[task.node].name.clone()).collect();
    nodes.sort();
    nodes.dedup();
    Ok(DryRun {
        job: view::job_view(state, id),
        nodes,
        why: view::explain(state, context, id),
        effects: effects(state, &context.holds.reserved_limits, before),
    })
}

pub fn try_policy(decider: &mut Decider, context: &mut Context, policy: Policy) -> Vec<Effect> {
    let before = job_sizes(decider.state());
    set_policy(decider, &mut context.candidates.fair_shares, policy);
    round::run(decider, context);
    effects(decider.state(), &context.holds.reserved_limits, before)
}

fn effects(state: &State, reserved_limits: &LimitReservations, before: Vec<(JobId, JobState, u64)>) -> Vec<Effect> {
    let effect = |(id, from, had): (JobId, JobState, u64)| {
        let job = &state.jobs()[&id];
        let (to, has) = (state.job_state(job), state.replicas_of(job).count() as u64);
        let reason = || match to {
            JobState::Held if job.phase == Phase::Waiting => {
                view::why_held(state, reserved_limits, job).into_iter().next().map(|reason| reason.message)
            }
            JobState::Stopping => job.message.clone(),
            _ => None,
        };
        ((from, had) != (to, has)).then(|| Effect {
            id,
            name: job.spec.name.to_string(),
            user: job.association().user.to_string(),
            from,
            to,
            replicas: job.replica_range().map(|_| (had, has)),
            reason: reason(),
        })
    };
    before.into_iter().filter_map(effect).collect()
}

fn job_sizes(state: &State) -> Vec<(JobId, JobState, u64)> {
    let jobs = state.index().unfinished.iter().map(|job| &state.jobs()[job]).filter(|job| job.elements.is_none());
    jobs.map(|job| (job.id, state.job_state(job), state.replicas_of(job).count() as u64)).collect()
}
