//! The options on a line of a script.

use std::collections::BTreeMap;

use neap_spec::job::JobKind;
use neap_spec::request::{JobRequest, RangeRequest};
use neap_spec::units::parse_size;

/// `KEY=VALUE` words. A word alone is `true`.
pub struct Options<'a>(pub BTreeMap<&'a str, &'a str>);

impl Options<'_> {
    pub fn take(&mut self, key: &str) -> Option<String> {
        self.0.remove(key).map(str::to_owned)
    }

    pub fn number(&mut self, key: &str) -> Option<u32> {
        self.take(key).map(|text| text.parse().unwrap())
    }

    pub fn submission(&mut self, verb: &str, name: &str) -> JobRequest {
        JobRequest {
            kind: if verb == "serve" { JobKind::Inference } else { JobKind::Training },
            name: Some(name.to_owned()),
            bank: self.take("bank"),
            gpus: self.number("gpus"),
            cores: self.number("cores"),
            memory_bytes: self.take("memory").map(|size| parse_size(&size).unwrap()),
            gpu_model: self.take("model"),
            queue: self.take("queue"),
            constraint: self.take("constraint"),
            signal: self.take("signal"),
            nice: self.number("nice"),
            grace: self.take("grace"),
            nodes: self.number("nodes"),
            time: self.take("time"),
            preemptible: self.take("preemptible").map(|_| true),
            requeue: self.take("requeue").map(|_| true),
            array: self.take("array"),
            retries: self.number("retries"),
            range: self.range(),
            serving: self.serving(),
            command: Some(vec!["work".into()]),
            ..JobRequest::default()
        }
    }

    pub fn range(&mut self) -> RangeRequest {
        RangeRequest {
            min_gpu: self.number("min_gpu"),
            max_gpu: self.number("max_gpu"),
            min_replicas: self.number("min"),
            max_replicas: self.number("max"),
        }
    }
}
