//! What is remembered of the past: finished jobs until they are archived, and idempotency keys.

use std::time::Duration;

use neap_protocol::api::JobDetail;
use neap_spec::ids::JobId;

use crate::event::Event;
use crate::{Receipt, Refusal, Scheduler, State};

/// However short a time they have been finished for.
const MOST_FINISHED_JOBS: usize = 2000;

impl State {
    /// The finished jobs that are due to leave memory, oldest first.
    pub fn jobs_to_retire(&self, retention: Duration) -> impl Iterator<Item = JobDetail> {
        let too_many = self.index.finished.len().saturating_sub(MOST_FINISHED_JOBS);
        let finished = self.index.finished.iter().enumerate();
        let due = finished.take_while(move |&(older, &(at, _))| older < too_many || at + retention <= self.now);
        due.map(|(_, &(_, job))| self.job_detail(job))
    }

    pub fn last_job(&self) -> JobId {
        JobId(self.last.job)
    }

    pub fn has_had_jobs(&self) -> bool {
        self.last.job > 0
    }
}

impl Scheduler {
    /// Call this once the archive holds them.
    pub fn retire(&mut self, mut jobs: Vec<JobId>) {
        jobs.retain(|job| self.state.jobs.get(job).is_some_and(|job| job.is_finished()));
        if !jobs.is_empty() {
            self.emit(Event::Retired { jobs });
        }
    }

    /// Does `act`, unless the caller's key has done it before. `request` is a checksum of what was asked.
    pub fn once(
        &mut self,
        caller: &str,
        key: &str,
        request: u32,
        act: impl FnOnce(&mut Self) -> Result<JobId, Refusal>,
    ) -> Result<JobId, Refusal> {
        match self.state.receipts.find(caller, key) {
            Some((earlier, job)) if earlier == request => Ok(job),
            Some((_, job)) => Err(Refusal::Conflict(format!(
                "this idempotency key was used for another request, about job {job}; make a new key for each request"
            ))),
            None => {
                let job = act(self)?;
                let receipt = Receipt { caller: caller.to_owned(), key: key.to_owned(), request, job };
                self.emit(Event::Receipted { receipt });
                Ok(job)
            }
        }
    }
}
