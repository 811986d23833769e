//! What a request would do, found by doing it to a copy.

use std::collections::BTreeMap;

use neap_policy::Policy;
use neap_protocol::api::{DryRun, Effect, Submission};
use neap_spec::ids::JobId;
use neap_spec::states::JobState;

use crate::state::{Phase, State};
use crate::{Refusal, Scheduler};

/// These take a copy of the scheduler, so that the caller can let the real one go on.
impl Scheduler {
    pub fn try_submission(
        mut self,
        user: &str,
        submission: Submission,
        archived: &BTreeMap<JobId, JobState>,
    ) -> Result<DryRun, Refusal> {
        let before = self.state.sizes();
        let id = self.submit_after(user, submission, archived)?;
        self.round();
        let state = &self.state;
        let tasks = state.jobs.range(id..).flat_map(|(_, job)| state.tasks_of(job));
        let mut nodes: Vec<_> = tasks.map(|task| state.nodes[task.node].name.clone()).collect();
        nodes.sort();
        nodes.dedup();
        Ok(DryRun { job: state.job_view(id), nodes, why: self.explain(id), effects: self.effects(before) })
    }

    pub fn try_policy(mut self, policy: Policy) -> Vec<Effect> {
        let before = self.state.sizes();
        self.set_policy(policy);
        self.round();
        self.effects(before)
    }

    fn effects(&self, before: Vec<(JobId, JobState, u64)>) -> Vec<Effect> {
        let effect = |(id, from, had): (JobId, JobState, u64)| {
            let job = &self.state.jobs[&id];
            let (to, has) = (self.state.job_state(job), self.state.replicas_of(job).count() as u64);
            let reason = || match to {
                JobState::Held if job.phase == Phase::Waiting => {
                    self.why_held(job).into_iter().next().map(|reason| reason.message)
                }
                JobState::Stopping => job.message.clone(),
                _ => None,
            };
            ((from, had) != (to, has)).then(|| Effect {
                id,
                name: job.spec.name.clone(),
                user: job.association().user.to_string(),
                from,
                to,
                replicas: job.range().map(|_| (had, has)),
                reason: reason(),
            })
        };
        before.into_iter().filter_map(effect).collect()
    }
}

impl State {
    fn sizes(&self) -> Vec<(JobId, JobState, u64)> {
        let jobs = self.index.unfinished.iter().map(|job| &self.jobs[job]).filter(|job| job.elements.is_none());
        jobs.map(|job| (job.id, self.job_state(job), self.replicas_of(job).count() as u64)).collect()
    }
}
