//! The forms in which a scan returns jobs.

use std::collections::VecDeque;
use std::sync::Arc;

use neap_protocol::api::{JobDetail, JobRow, JobView, Particulars, SharedRequest};
use neap_scheduler::{Listing, view};
use neap_spec::ids::JobId;

use crate::api::access::Caller;
use crate::engine::Committed;

pub trait Form: Clone + Send + Sync + 'static {
    type Item: Send + 'static;

    /// Returns the listing's first `most` jobs that are in memory.
    fn of_memory(&self, committed: &Committed, listing: &Listing, most: usize) -> VecDeque<(JobId, Self::Item)>;
    fn of_archive(&self, detail: JobDetail) -> Self::Item;
}

/// Whatever the function makes of each job's view.
#[derive(Clone)]
pub struct Views<F>(pub F);

impl<T: Send + 'static, F: Fn(JobView) -> T + Clone + Send + Sync + 'static> Form for Views<F> {
    type Item = T;

    fn of_memory(&self, committed: &Committed, listing: &Listing, most: usize) -> VecDeque<(JobId, T)> {
        view::list_jobs(committed.scheduler.state(), listing).take(most).map(|job| (job.id, self.0(job))).collect()
    }

    fn of_archive(&self, detail: JobDetail) -> T {
        self.0(detail.job)
    }
}

#[derive(Clone)]
pub struct Rows {
    /// The caller, if they asked for particulars.
    pub particulars_for: Option<Caller>,
}

impl Rows {
    fn particulars(&self, detail: impl FnOnce() -> JobDetail) -> Option<Box<Particulars>> {
        let (caller, detail) = (self.particulars_for.as_ref()?, detail());
        let is_for_owner = caller.may_act_as(&detail.job.user);
        Some(Particulars::new(detail, is_for_owner).into())
    }
}

impl Form for Rows {
    type Item = (Arc<SharedRequest>, JobRow);

    fn of_memory(&self, committed: &Committed, listing: &Listing, most: usize) -> VecDeque<(JobId, Self::Item)> {
        let complete = |(request, mut row): Self::Item| {
            row.particulars = self.particulars(|| committed.job_detail(row.id));
            (row.id, (request, row))
        };
        committed.scheduler.job_rows(listing, most).into_iter().map(complete).collect()
    }

    fn of_archive(&self, detail: JobDetail) -> Self::Item {
        let (request, row) = detail.finished_row();
        (request, JobRow { particulars: self.particulars(|| detail), ..row })
    }
}
