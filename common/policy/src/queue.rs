//! Queues: a priority, and the banks, nodes, times and limits that go with it.

use std::time::Duration;

use neap_spec::is_default;
use neap_spec::job::JobKind;
use neap_spec::text::suggest;
use neap_spec::units::optional_duration;
use serde::{Deserialize, Serialize};

use super::{Limit, Limits, Policy};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Queue {
    /// Whether jobs that name no queue go into this one.
    #[serde(skip_serializing_if = "is_default")]
    pub default: bool,
    pub priority: u32,
    /// The only kind of job that the queue accepts.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub kind: Option<JobKind>,
    /// The banks that may use the queue, with those below them. If empty, every bank may.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub banks: Vec<String>,
    /// The labels that a node needs to run the queue's jobs.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub labels: Vec<String>,
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    pub default_time: Option<Duration>,
    #[serde(with = "optional_duration", skip_serializing_if = "Option::is_none")]
    pub max_time: Option<Duration>,
    /// Limits from [`Limit::HOLDING`], which bind each association separately.
    #[serde(flatten)]
    pub limits: Limits,
}

impl Policy {
    /// The queue that a job of this bank goes into, if any.
    pub fn queue_for(&self, bank: &str, asked: Option<&str>) -> Result<Option<(&str, &Queue)>, String> {
        let admits = |queue: &Queue| queue.banks.is_empty() || queue.banks.iter().any(|each| self.is_under(bank, each));
        let open: Vec<&str> = self.queues.iter().filter(|(_, queue)| admits(queue)).map(|(name, _)| &**name).collect();
        let found = self.queues.iter().find(|(name, queue)| asked.map_or(queue.default, |asked| asked == *name));
        match (found, asked) {
            (Some((name, queue)), _) if admits(queue) => Ok(Some((name, queue))),
            (None, None) => Ok(None),
            (None, Some(asked)) if open.is_empty() => Err(format!("there is no queue {asked:?}; leave out --queue")),
            (None, Some(asked)) => Err(format!("there is no queue {asked:?}; {}", suggest(asked, &open))),
            (Some((name, queue)), _) => {
                let remedy = match open.is_empty() {
                    true => "use another --bank, or ask an administrator".to_owned(),
                    false => format!("give --queue one of: {}", open.join(", ")),
                };
                Err(format!("the queue {name} is for {}, and not the bank {bank}; {remedy}", queue.banks.join(", ")))
            }
        }
    }

    /// A queue's limit, or `None` if it is unlimited or the queue has been removed.
    pub fn queue_limit(&self, queue: &str, limit: Limit) -> Option<u64> {
        self.queues.get(queue)?.limits.get(&limit).and_then(|bound| bound.maximum())
    }
}
