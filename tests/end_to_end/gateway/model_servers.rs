//! Serving the stand-in language model of `tests/replica/openai.rs`, and checking its replies.

use std::collections::BTreeSet;
use std::fs;

use model_stand_in::{Model, Reading, Server};
use serde_json::{Value, json};

use super::client::{GatewayClient, Pending, Reply};
use crate::cluster::{Cluster, eventually, succeed};

/// One request that reached a replica.
#[derive(Debug)]
pub struct Generation {
    pub version: String,
    pub pid: u32,
}

/// A streamed chat with the model `m`, from this `user`.
pub fn chat(user: &str) -> Value {
    let messages = json!([{"role": "user", "content": format!("Tell {user} a story")}]);
    let options = json!({"include_usage": true});
    json!({"model": "m", "user": user, "messages": messages, "max_tokens": 60, "stream": true, "stream_options": options})
}

/// Sets fields of a request, and removes those that are null.
pub fn with(mut request: Value, changes: Value) -> Value {
    let fields = request.as_object_mut().unwrap();
    fields.extend(changes.as_object().unwrap().clone());
    fields.retain(|_, value| !value.is_null());
    request
}

pub fn unstreamed(request: Value) -> Value {
    with(request, json!({"stream": null, "stream_options": null}))
}

impl Cluster {
    /// Serves version `one` as `m`, and waits until the gateway sends requests to that many replicas.
    #[track_caller]
    pub fn serve_model(&self, flags: &str, server: &str, replicas: usize) -> GatewayClient {
        succeed(self.with_replica(&format!("serve m {flags}"), &format!("one {server} m")));
        let front = self.gateway_client();
        self.await_serving(&front, replicas);
        front
    }

    /// Returns the process ids of the replicas.
    #[track_caller]
    pub fn await_serving(&self, front: &GatewayClient, replicas: usize) -> Vec<u32> {
        self.expect_ready("m", replicas as u64);
        eventually(|| {
            let earlier = self.generations("roll-call").len();
            (0..2 * replicas).for_each(|_| drop(front.ask(&chat("roll-call")).finish()));
            let pids: BTreeSet<u32> = self.generations("roll-call")[earlier..].iter().map(|each| each.pid).collect();
            if pids.len() == replicas { Ok(pids.into_iter().collect()) } else { Err(format!("{pids:?} answered")) }
        })
    }

    pub fn generations(&self, user: &str) -> Vec<Generation> {
        let log = self.read("generations");
        let lines = log.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n'));
        let of_user = lines.map(|line| line.split(' ').collect::<Vec<_>>()).filter(|words| words[0] == user);
        of_user.map(|words| Generation { version: words[2].to_owned(), pid: words[3].parse().unwrap() }).collect()
    }

    /// Sends a request, and waits until its replica has stopped in the middle of the reply. Returns that one's pid.
    #[track_caller]
    pub fn hold_reply(&self, front: &GatewayClient, request: &Value) -> (Pending, u32) {
        let user = request["user"].as_str().unwrap();
        self.touch(&format!("hold.{user}"));
        let mut pending = front.ask(request);
        let pid = self.pids(&format!("held.{user}"), 1)[0];
        if request["stream"] == true {
            pending.read_until(|received| received.contains(" w"));
        }
        (pending, pid)
    }

    pub fn set_fault(&self, pid_or_version: impl ToString, fault: &str) {
        fs::write(self.path("fault"), fault).unwrap();
        fs::rename(self.path("fault"), self.path(&format!("fault.{}", pid_or_version.to_string()))).unwrap();
    }
}

impl GatewayClient {
    pub fn ask(&self, request: &Value) -> Pending {
        let path = if request.get("prompt").is_some() { "/v1/completions" } else { "/v1/chat/completions" };
        self.begin_post(path, &request.to_string())
    }
}

impl Reply {
    pub fn reading(&self) -> Reading {
        Reading::of(&self.content())
    }

    /// Checks that this is what that version would have answered, undisturbed.
    #[track_caller]
    pub fn assert_whole(&self, request: &Value, version: &str, server: Server) {
        let (model, reading) = (Model { version: version.to_owned(), server }, self.reading());
        assert!(self.status == 200 && (request["stream"] != true || self.is_whole_stream()), "{self:?}");
        assert_eq!(reading, model.reading(request, &reading.ids[0]), "{request}");
    }

    /// Checks that a stream ends with an error, and that HTTP too shows it as incomplete.
    #[track_caller]
    pub fn assert_cut(&self, phrase: &str) {
        let reading = self.reading();
        assert!(!self.is_whole_stream() && !reading.is_done && reading.finish_reasons.is_empty(), "{self:?}");
        assert!(matches!(&reading.errors[..], [error] if error.contains(phrase)), "{self:?}");
    }
}
