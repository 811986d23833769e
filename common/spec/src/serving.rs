//! How an inference job is served: when a replica is ready, and how requests wait for it and leave it.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Serving {
    pub probe: Probe,
    /// The longest that requests in flight may keep a replica from SIGTERM.
    pub drain: Duration,
    /// The longest that a request waits for a ready replica.
    pub max_wait: Duration,
    pub public: bool,
    /// The paths of a model server that anyone may reach, beside its inference routes.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub expose: Vec<String>,
    pub target_concurrency: Option<u32>,
    /// How long the load must stay low before replicas are given back.
    pub cooldown: Duration,
    /// How many nodes each replica spans, with a task of the job's shape on each.
    pub nodes: u32,
    /// Whether the minimum's replicas are kept on different nodes where they can be.
    pub spread: bool,
    /// The users, and the banks after `@`, who may call the model.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub share: Vec<String>,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub caller_limits: CallerLimits,
    #[serde(skip_serializing_if = "crate::is_default")]
    pub no_hand_over: bool,
}

crate::shared_default!(Serving);

impl Default for Serving {
    fn default() -> Self {
        Self {
            probe: Probe::default(),
            drain: Duration::from_secs(30),
            max_wait: Duration::from_secs(60),
            public: false,
            expose: Vec::new(),
            target_concurrency: None,
            cooldown: Duration::from_secs(120),
            nodes: 1,
            spread: false,
            share: Vec::new(),
            caller_limits: CallerLimits::default(),
            no_hand_over: false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Probe {
    /// Without one, a replica is ready while it listens, and is never restarted for not listening.
    pub path: Option<String>,
    pub startup_limit: Duration,
    pub unready_limit: Duration,
}

impl Default for Probe {
    fn default() -> Self {
        Self { path: None, startup_limit: Duration::from_secs(20 * 60), unready_limit: Duration::from_secs(60) }
    }
}

/// How many requests each caller may have in flight or waiting.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct CallerLimits {
    pub default: Option<u32>,
    pub by_user: BTreeMap<String, u32>,
}

impl CallerLimits {
    /// The limits as `--caller-limit` takes them.
    pub fn words(&self) -> Vec<String> {
        let by_user = self.by_user.iter().map(|(user, limit)| format!("{user}={limit}"));
        self.default.iter().map(u32::to_string).chain(by_user).collect()
    }

    pub fn of(&self, caller: &str) -> Option<u32> {
        self.by_user.get(caller).copied().or(self.default)
    }
}
