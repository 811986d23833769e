//! A step: processes that a job starts on its own nodes.
//!
//! The coordinator authorises and records a step, and makes [`Call`]s to the shims, which keep count of the room. Each
//! shim starts a step daemon. The client then talks to the daemons directly, over the [`stream`], so a running step
//! needs neither the coordinator nor the agents.

pub mod stream;

use neap_spec::ids::TaskId;
use neap_spec::image::ImageOptions;
use serde::{Deserialize, Serialize};

use crate::api::{Share, SignalRequest};
use crate::tunnel::Fingerprint;

/// A call, as the coordinator sends it to an agent and the agent to the shim. The reply is a `Result<_, String>`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Request {
    pub format: u32,
    pub journal: String,
    pub task: TaskId,
    pub call: Call,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Call {
    /// Returns a [`Room`].
    Room,
    /// Starts a step daemon, unless the step has one, and returns a [`Daemon`].
    Start(Start),
    /// Stops a step that could not start on its other nodes.
    Abort { step: u32 },
    /// Returns whether any process got the signal.
    Signal(SignalRequest),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub step: u32,
    pub share: Share,
    pub overlap: bool,
    pub client: Fingerprint,
    /// The address at which the client will call.
    pub address: String,
    /// It is sent only to a shim whose room says that it runs images.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub image: Option<ImageOptions>,
}

/// What a task has, and what its steps leave of that.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Room {
    pub cores: u32,
    pub gpus: u32,
    pub free_cores: u32,
    pub free_gpus: u32,
    /// Whether the task has the most steps that it may.
    pub is_full: bool,
    #[serde(default)]
    pub runs_images: bool,
    pub steps: Vec<u32>,
}

impl Room {
    pub fn could_hold(&self, share: Share) -> bool {
        share.cores <= self.cores && share.gpus <= self.gpus
    }

    pub fn can_hold(&self, share: Share, overlap: bool) -> bool {
        let is_free = share.cores <= self.free_cores && share.gpus <= self.free_gpus;
        !self.is_full && self.could_hold(share) && (overlap || is_free)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Daemon {
    pub port: u16,
    pub key: Fingerprint,
    pub gpus: Vec<u32>,
}
