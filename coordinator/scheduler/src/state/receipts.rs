//! What each recent idempotency key has done, so that a repeated request does nothing more.

use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::State;

const KEPT_FOR: Duration = Duration::from_secs(3600);
const MAX_KEPT: usize = 100_000;

/// The record of a request with an idempotency key.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Receipt {
    /// The user who sent the request. Each user has their own keys.
    pub caller: String,
    pub key: String,
    /// A checksum of the request, to notice a key that is used again for another.
    pub request: u32,
    /// The job that the request created or changed.
    pub job: JobId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Receipts {
    pub(super) oldest_first: VecDeque<(Time, Arc<Receipt>)>,
    by_key: BTreeSet<Arc<Receipt>>,
}

impl Receipts {
    pub fn find(&self, caller: &str, key: &str) -> Option<(u32, JobId)> {
        let least = Receipt { caller: caller.to_owned(), key: key.to_owned(), request: 0, job: JobId(0) };
        let next = self.by_key.range::<Receipt, _>(&least..).next()?;
        (next.caller == caller && next.key == key).then_some((next.request, next.job))
    }

    pub(super) fn add(&mut self, receipt: impl Into<Arc<Receipt>>, now: Time) {
        let receipt = receipt.into();
        self.by_key.insert(receipt.clone());
        self.oldest_first.push_back((now, receipt));
        while (self.oldest_first.len() > MAX_KEPT || self.oldest_first[0].0 + KEPT_FOR < now)
            && let Some((_, oldest)) = self.oldest_first.pop_front()
        {
            self.by_key.remove(&oldest);
        }
    }
}

impl State {
    /// The job that the caller's idempotency key has already acted on.
    pub fn receipt(&self, caller: &str, key: &str) -> Option<JobId> {
        self.receipts().find(caller, key).map(|(_, job)| job)
    }
}
