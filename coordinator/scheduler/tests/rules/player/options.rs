//! The options on a line of a script.

use std::collections::BTreeMap;

use neap_spec::job::JobKind;
use neap_spec::program::RunOn;
use neap_spec::request::{JobRequest, RangeRequest, Totals};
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

    pub fn list(&mut self, key: &str) -> Vec<String> {
        self.take(key).unwrap_or_default().split_terminator(',').map(str::to_owned).collect()
    }

    pub fn flag(&mut self, key: &str) -> Option<bool> {
        self.take(key).map(|text| text.parse().unwrap())
    }

    pub fn size(&mut self, key: &str) -> Option<u64> {
        self.take(key).map(|size| parse_size(&size).unwrap())
    }

    pub fn submission(&mut self, verb: &str, name: &str) -> JobRequest {
        let (kind, request) = (if verb == "serve" { JobKind::Inference } else { JobKind::Training }, self.request());
        let name = request.name.clone().or(Some(name.to_owned()));
        JobRequest { kind, name, command: Some(vec!["work".into()]), ..request }
    }

    pub fn request(&mut self) -> JobRequest {
        JobRequest {
            name: self.take("name"),
            bank: self.take("bank"),
            gpus: self.number("gpus"),
            cores: self.number("cores"),
            memory_bytes: self.size("memory"),
            gpu_model: self.take("model"),
            gpu_memory_bytes: self.size("gpu_memory"),
            mig: self.take("mig"),
            image: self.take("image"),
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
            max_nodes: self.number("max_nodes"),
            exclusive: self.flag("exclusive"),
            on_nodes: self.list("on"),
            exclude_nodes: self.list("not_on"),
            begin: self.take("begin"),
            singleton: self.flag("singleton"),
            paused: self.flag("paused"),
            requeue_at_limit: self.flag("requeue_at_limit"),
            run_once: self.flag("run_once"),
            run_on: self.take("run_on_first").map(|_| RunOn::First),
            notify: self.list("notify"),
            notify_to: self.list("notify_to"),
            array_limit: self.number("array_limit"),
            totals: Totals {
                processes: self.number("processes"),
                processes_per_node: self.number("processes_per_node"),
                processes_per_gpu: self.number("processes_per_gpu"),
                cores_per_process: self.number("cores_per_process"),
                gpus_per_process: self.number("gpus_per_process"),
                total_gpus: self.number("total_gpus"),
                cores_per_gpu: self.number("cores_per_gpu"),
                memory_per_core: self.size("memory_per_core"),
                memory_per_gpu: self.size("memory_per_gpu"),
                all_memory: self.flag("all_memory"),
            },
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
