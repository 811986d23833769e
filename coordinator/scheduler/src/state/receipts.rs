//! What each recent idempotency key has done, so that a repeated request does nothing more.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use neap_common::ids::JobId;
use neap_common::units::Time;
use serde::{Deserialize, Serialize};

const KEPT_FOR: Duration = Duration::from_secs(3600);
const MOST_KEPT: usize = 100_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Receipt {
    /// Keys are each caller's own.
    pub caller: String,
    pub key: String,
    /// A checksum of the request.
    pub request: u32,
    pub job: JobId,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Receipts {
    pub(super) oldest_first: VecDeque<(Time, Receipt)>,
    by_key: BTreeMap<(String, String), (u32, JobId)>,
}

impl Receipts {
    pub fn find(&self, caller: &str, key: &str) -> Option<(u32, JobId)> {
        self.by_key.get(&(caller.to_owned(), key.to_owned())).copied()
    }

    pub(super) fn add(&mut self, receipt: Receipt, now: Time) {
        self.by_key.insert((receipt.caller.clone(), receipt.key.clone()), (receipt.request, receipt.job));
        self.oldest_first.push_back((now, receipt));
        while (self.oldest_first.len() > MOST_KEPT || self.oldest_first[0].0 + KEPT_FOR < now)
            && let Some((_, oldest)) = self.oldest_first.pop_front()
        {
            self.by_key.remove(&(oldest.caller, oldest.key));
        }
    }
}
