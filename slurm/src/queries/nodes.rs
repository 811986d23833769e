//! Nodes and partitions as Slurm describes them, from neap's nodes and queues.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, ensure};
use neap_client::Client;
use neap_protocol::api::{GpuState, GpuView, NodeState, NodeView, QueueView};
use neap_spec::text::printable;
use neap_spec::units::parse_duration;

use super::NO_QUEUE;
use super::jobs::format_indices;
use super::tres::Tres;
use crate::hostlist;

/// Expands a list of nodes, each of which must exist. `localhost` is this host.
pub async fn named(client: &Client, list: Option<String>) -> Result<BTreeSet<String>> {
    let Some(list) = list else { return Ok(BTreeSet::new()) };
    let nodes = client.nodes().await?;
    let known: BTreeSet<&str> = nodes.iter().map(|node| node.name.as_str()).collect();
    let mut names = hostlist::expand(&list)?;
    ensure!(!names.is_empty(), "the list of nodes is empty; `sinfo -N` lists them");
    for name in &mut names {
        if name == "localhost" && !known.contains("localhost") {
            *name = nix::unistd::gethostname()?.to_string_lossy().split('.').next().unwrap_or_default().to_owned();
        }
        ensure!(known.contains(name.as_str()), "Invalid node name {name}; `sinfo -N` lists the nodes");
    }
    Ok(names.into_iter().collect())
}

/// Returns the nodes in Slurm's order, and the partitions. Without a default queue, there is one for jobs in no queue.
pub async fn fetch(client: &Client) -> Result<(Vec<Node>, Vec<Partition>)> {
    let (mut nodes, mut queues) = tokio::try_join!(client.nodes(), client.get::<Vec<QueueView>>("/v1/queues"))?;
    nodes.sort_by_cached_key(|node| hostlist::sort_key(node.name.as_str()));
    if queues.iter().all(|queue| !queue.default && queue.name != NO_QUEUE) {
        let nodes = nodes.iter().map(|node| node.name.clone()).collect();
        queues.insert(0, QueueView { name: NO_QUEUE.to_owned(), default: true, nodes, ..QueueView::default() });
    }
    let partition = |queue: QueueView| {
        let [default_time, max_time] =
            [&queue.default_time, &queue.max_time].map(|time| time.as_ref().and_then(|time| parse_duration(time).ok()));
        Partition { nodes: queue.nodes.iter().map(ToString::to_string).collect(), default_time, max_time, queue }
    };
    Ok((
        nodes.into_iter().zip(0..).map(|(view, position)| Node { view, position }).collect(),
        queues.into_iter().map(partition).collect(),
    ))
}

pub struct Partition {
    pub queue: QueueView,
    pub nodes: BTreeSet<String>,
    pub default_time: Option<Duration>,
    pub max_time: Option<Duration>,
}

pub struct Node {
    pub view: NodeView,
    /// Its place among all nodes, in Slurm's order.
    pub position: usize,
}

/// How much of a node is in use, or that it is down. Being drained is apart from this.
#[derive(Clone, Copy, PartialEq)]
pub enum Load {
    Idle,
    Mixed,
    Allocated,
    Down,
}

impl Node {
    pub fn name(&self) -> &str {
        self.view.name.as_str()
    }

    pub fn is_silent(&self) -> bool {
        self.view.state == NodeState::Silent
    }

    pub fn is_busy(&self) -> bool {
        self.view.cores_used > 0
    }

    pub fn is_out_of_service(&self) -> bool {
        self.view.drained || self.is_in_maintenance() || self.load() == Load::Down
    }

    pub fn is_reserved(&self) -> bool {
        self.view.reservation.is_some()
    }

    pub fn is_in_maintenance(&self) -> bool {
        self.view.state == NodeState::Drained && !self.view.drained
    }

    pub fn load(&self) -> Load {
        match self.view.state {
            NodeState::Silent | NodeState::Unfit => Load::Down,
            _ if !self.is_busy() => Load::Idle,
            _ if self.view.cores_used < self.view.cores.into() => Load::Mixed,
            _ => Load::Allocated,
        }
    }

    /// The state's short and long names in `sinfo`. A star marks a node that does not answer.
    pub fn state(&self) -> [String; 2] {
        let names = match self.load() {
            _ if self.view.drained && self.is_busy() => ["drng", "draining"],
            _ if self.view.drained => ["drain", "drained"],
            Load::Idle if self.is_in_maintenance() => ["maint", "maint"],
            Load::Idle if self.is_reserved() => ["resv", "reserved"],
            Load::Idle => ["idle", "idle"],
            Load::Mixed => ["mix", "mixed"],
            Load::Allocated => ["alloc", "allocated"],
            Load::Down => ["down", "down"],
        };
        names.map(|name| [name, if self.is_silent() { "*" } else { "" }].concat())
    }

    /// The state with all its flags, like `IDLE+DRAIN`.
    pub fn complete_state(&self) -> String {
        let load = match self.load() {
            Load::Idle => "IDLE",
            Load::Mixed => "MIXED",
            Load::Allocated => "ALLOCATED",
            Load::Down => "DOWN",
        };
        let flags = [
            (self.view.drained, "+DRAIN"),
            (self.is_in_maintenance(), "+MAINTENANCE"),
            (self.is_reserved(), "+RESERVED"),
            (self.is_silent(), "+NOT_RESPONDING"),
        ];
        [load].into_iter().chain(flags.into_iter().filter_map(|(is_set, flag)| is_set.then_some(flag))).collect()
    }

    /// Why the node is out of service.
    pub fn reason(&self) -> Option<String> {
        let general = match self.view.state {
            _ if self.view.drained || self.is_in_maintenance() => "Drained",
            NodeState::Silent => "Not responding",
            NodeState::Unfit => "Unfit",
            _ => return None,
        };
        let note = self.view.note.as_ref().filter(|_| self.view.state == NodeState::Unfit);
        Some(self.view.drain_reason.as_ref().or(note).map_or(general.to_owned(), |reason| printable(reason)))
    }

    pub fn features(&self) -> Option<String> {
        (!self.view.labels.is_empty()).then(|| self.view.labels.join(","))
    }

    pub fn total(&self) -> Tres {
        Tres {
            nodes: 1,
            cores: self.view.cores.into(),
            memory: self.view.memory_bytes,
            gpus: self.view.gpus.len() as u64,
        }
    }

    pub fn used(&self) -> Tres {
        let gpus = self.view.gpus.iter().filter(|gpu| is_used(gpu)).count() as u64;
        Tres { nodes: 1, cores: self.view.cores_used, memory: self.view.memory_used_bytes, gpus }
    }

    /// Like `gpu:h100:4`.
    pub fn gres(&self) -> Option<String> {
        self.by_type(|gpus| gpus.len().to_string())
    }

    /// Like `gpu:h100:2(IDX:0-1)`.
    pub fn gres_used(&self) -> Option<String> {
        self.by_type(|gpus| {
            let used: Vec<u32> = gpus.iter().filter(|gpu| is_used(gpu)).map(|gpu| gpu.index).collect();
            format!("{}(IDX:{})", used.len(), if used.is_empty() { "N/A".to_owned() } else { format_indices(&used) })
        })
    }

    fn by_type(&self, describe: impl Fn(&[&GpuView]) -> String) -> Option<String> {
        let mut types: BTreeMap<String, Vec<&GpuView>> = BTreeMap::new();
        self.view.gpus.iter().for_each(|gpu| types.entry(gpu_type(&gpu.model)).or_default().push(gpu));
        let types = types.iter().map(|(name, gpus)| format!("gpu:{name}:{}", describe(gpus)));
        types.reduce(|list, next| format!("{list},{next}"))
    }
}

fn is_used(gpu: &GpuView) -> bool {
    gpu.state == GpuState::Busy || gpu.job.is_some()
}

/// The word that a site would call a model by, which `--gres` then accepts: the first with a digit, like `h100`.
fn gpu_type(model: &str) -> String {
    let words: Vec<&str> = model.split(|each: char| !each.is_alphanumeric()).filter(|word| !word.is_empty()).collect();
    let name = match words.iter().position(|word| word.contains(|each: char| each.is_ascii_digit())) {
        Some(at) if at > 0 && words[at].starts_with(|each: char| each.is_ascii_digit()) => words[at - 1..=at].concat(),
        Some(at) => words[at].to_owned(),
        None => words.join("_"),
    };
    name.to_lowercase()
}

#[cfg(test)]
mod tests {
    use neap_spec::gpu_model::is_model;

    use super::gpu_type;

    #[test]
    fn a_gpus_type_selects_its_model() {
        for (model, name) in [
            ("NVIDIA H100 80GB HBM3", "h100"),
            ("NVIDIA A100-SXM4-40GB", "a100"),
            ("NVIDIA GeForce RTX 4090", "rtx4090"),
            ("Simulated GPU", "simulated_gpu"),
        ] {
            assert_eq!(gpu_type(model), name);
            assert!(is_model(model, name), "{model}");
        }
    }
}
