//! The bodies of requests. That of a new job is a [`JobRequest`].

use std::collections::BTreeMap;

use neap_policy::{Bound, Limit};
use neap_spec::environment::CallerEnvironment;
use neap_spec::is_default;
use neap_spec::request::{JobRequest, Purpose};
use schemars::{JsonSchema, Schema};
use serde::{Deserialize, Serialize};

/// A request to run a finished job again. Each option that is given replaces the job's own.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = only_options_of(Purpose::Rerun))]
pub struct Rerun {
    #[serde(flatten)]
    pub request: JobRequest,
    /// Of an array, run only the elements that failed or were cancelled.
    pub failed: bool,
    /// What the new job inherits. It is needed once the job's inherited variables have been forgotten.
    #[serde(skip_serializing_if = "is_default")]
    pub caller: Option<CallerEnvironment>,
}

/// A change to a job. An option that is left out stays as it is, and an empty update restarts every replica.
/// A placed training job takes only `time`, `nice`, `name`, `comment`, `retries`, `notify` and `notify_to`.
/// A `time` like `+1h` or `-1h` is relative.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
#[schemars(transform = only_options_of(Purpose::Update))]
pub struct Update {
    #[serde(flatten)]
    pub request: JobRequest,
    /// What a new command inherits, where the job has not chosen otherwise.
    #[serde(skip_serializing_if = "is_default")]
    pub caller: Option<CallerEnvironment>,
    /// If there is no room for one more replica, go below the minimum rather than wait for room.
    pub below_minimum: bool,
    /// The options of a waiting training job to return to their defaults. `after` stands for all its dependencies.
    #[serde(skip_serializing_if = "is_default")]
    pub unset: Vec<String>,
}

/// A request to stop a job that has started, or take one that has just ended, and queue it again.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct Requeue {
    /// Leave it paused, until it is resumed.
    pub paused: bool,
}

impl From<JobRequest> for Update {
    fn from(request: JobRequest) -> Self {
        Self { request, ..Self::default() }
    }
}

/// Removes from a schema the options of a new job that `purpose` refuses, and the examples that use them.
fn only_options_of(purpose: Purpose) -> impl FnMut(&mut Schema) {
    move |schema| {
        schema.remove("examples");
        if let Some(properties) = schema.get_mut("properties").and_then(|properties| properties.as_object_mut()) {
            properties.retain(|name, _| purpose.takes(name) || !JobRequest::FIELDS.contains(&name.as_str()));
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LimitsChange {
    pub user: String,
    pub bank: Option<String>,
    /// `null` returns a limit to the policy's defaults.
    pub limits: BTreeMap<Limit, Option<Bound>>,
}
