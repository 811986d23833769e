//! Which options each kind of request takes.

use super::JobRequest;
use crate::job::JobKind;

/// What a request is for. Each purpose takes only some of the options.
#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Submit(JobKind),
    Update,
    Rerun,
}

impl Purpose {
    /// Whether it takes this field of [`JobRequest`].
    pub fn takes(self, field: &str) -> bool {
        match field {
            "gpus" | "cores" | "memory_bytes" | "gpu_model" | "gpu_memory_bytes" | "mig" | "grace" | "env" => true,
            "image" | "mount" | "image_workdir" | "notify" | "notify_to" => true,
            "time" => self != Self::Submit(JobKind::Inference),
            "nodes" | "nice" | "command" | "directory" | "environment" | "clean_env" | "umask" => self != Self::Rerun,
            "name" | "comment" | "bank" | "queue" | "constraint" => self != Self::Rerun,
            "range" | "serving" => matches!(self, Self::Submit(JobKind::Inference) | Self::Update),
            "signal" | "signal_to" | "run_on" | "stdin" | "array" | "paused" | "truncate" | "input" => {
                self == Self::Submit(JobKind::Training)
            }
            "max_nodes" | "totals" | "exclusive" | "on_nodes" | "exclude_nodes" | "preemptible" | "requeue"
            | "requeue_at_limit" | "run_once" | "retries" | "begin" | "singleton" | "after" | "after_any"
            | "after_failure" | "after_start" | "after_each" => {
                matches!(self, Self::Submit(JobKind::Training) | Self::Update)
            }
            "array_limit" => self == Self::Update,
            _ => matches!(self, Self::Submit(_)),
        }
    }

    /// Refuses an update or a rerun that gives an option which it cannot change.
    pub fn check(self, request: &JobRequest) -> Result<(), String> {
        match request.given().find(|field| !self.takes(field)) {
            Some(field) => Err(format!("`{field}` cannot be changed; leave it out, or submit a new job")),
            None => Ok(()),
        }
    }
}
