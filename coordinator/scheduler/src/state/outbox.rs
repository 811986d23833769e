//! The notifications that have yet to be delivered. Snapshots store these types.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_spec::ids::{JobId, NodeName};
use neap_spec::job::Association;
use neap_spec::notify::Recipient;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

/// The most that may wait for one user's jobs, or for one administrator. A dead receiver must not fill the state.
const MAX_WAITING: u64 = 10_000;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Message {
    /// A word like `end` or `gpu-fault`.
    pub event: String,
    /// The job that it is about, with its owner. Without one, it is for the administrators.
    pub job: Option<(JobId, Association)>,
    pub node: Option<NodeName>,
    /// One line, and what more there is to say.
    pub summary: String,
    pub detail: String,
}

/// A message for one recipient.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Notice {
    /// By the wall clock.
    pub at: Time,
    pub to: Recipient,
    pub message: Message,
}

impl Notice {
    /// The job's user, or for an administrator's notice, its recipient. Each has bounds of its own.
    pub fn sender(&self) -> Arc<str> {
        self.message.job.as_ref().map_or_else(|| format!("to {}", self.to).into(), |(_, owner)| owner.user.clone())
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Outbox {
    /// By number, which counts up from 1.
    pub notices: BTreeMap<u64, Notice>,
    pub last_number: u64,
    /// How many were not kept, since too many were waiting.
    pub dropped: u64,
    waiting_by_sender: BTreeMap<Arc<str>, u64>,
}

impl Outbox {
    pub(super) fn add(&mut self, notice: Notice) {
        let waiting = self.waiting_by_sender.entry(notice.sender()).or_default();
        if *waiting >= MAX_WAITING {
            self.dropped += 1;
            return;
        }
        *waiting += 1;
        self.last_number += 1;
        self.notices.insert(self.last_number, notice);
    }

    pub(super) fn remove(&mut self, number: u64) {
        if let Some(notice) = self.notices.remove(&number) {
            super::Sign::Remove.apply_at(&mut self.waiting_by_sender, &notice.sender(), 1);
        }
    }
}
