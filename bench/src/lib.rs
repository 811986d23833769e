//! What the benchmarks have in common: simulated hardware, a mix of jobs, and reading a process's memory.

use neap_spec::capability::Capabilities;
use neap_spec::hardware::{Gpu, Hardware};
use neap_spec::ids::NodeName;
use neap_spec::request::JobRequest;
use neap_spec::text::OsText;

pub const MODEL: &str = "H100";
/// Nodes, GPUs on each, and how many jobs in 20 are like that.
const SHAPES: [(u32, u32, usize); 6] = [(1, 1, 8), (1, 2, 3), (1, 4, 3), (1, 8, 4), (2, 8, 1), (4, 8, 1)];
const TIME_LIMITS: [Option<&str>; 3] = [None, Some("4h"), Some("12h")];

pub fn node_name(number: usize) -> NodeName {
    format!("node-{number}").try_into().expect("it is a valid name")
}

/// Eight simulated GPUs.
pub fn hardware(node: &NodeName, model: &str) -> Hardware {
    let gpu = |index| Gpu { uuid: format!("SIMULATED-{node}-{index}"), index, model: model.into(), ..Gpu::default() };
    let gpus = Some((0..8).map(gpu).collect());
    Hardware {
        address: node.to_string(),
        cores: 64,
        memory: 1 << 40,
        gpus,
        simulated: true,
        capabilities: Capabilities::all(),
        ..Hardware::default()
    }
}

/// About 2 KB of variables, different for each user.
pub fn environment(user: &str) -> Vec<(OsText, OsText)> {
    let variable =
        |number| (format!("VARIABLE_{number}").as_str().into(), format!("/home/{user}/{number:030}").as_str().into());
    (0..32).map(variable).collect()
}

/// A random job. A quarter are preemptible, and no two have the same command.
pub fn mixed_job(user: &str, random: &mut fastrand::Rng) -> JobRequest {
    let mut shapes = SHAPES.iter().flat_map(|&(nodes, gpus, weight)| std::iter::repeat_n((nodes, gpus), weight));
    let (nodes, gpus) = shapes.nth(random.usize(..20)).expect("the shapes add up to 20");
    JobRequest {
        user: Some(user.to_owned()),
        nodes: Some(nodes),
        gpus: Some(gpus),
        gpu_model: Some(MODEL.to_owned()),
        time: TIME_LIMITS[random.usize(..TIME_LIMITS.len())].map(str::to_owned),
        preemptible: Some(random.u8(..4) == 0),
        command: Some(vec!["python".into(), "train.py".into(), format!("--seed={}", random.u32(..)).as_str().into()]),
        directory: Some(format!("/home/{user}").as_str().into()),
        environment: Some(environment(user)),
        ..JobRequest::default()
    }
}

/// Reads a field of `/proc/PID/status`, such as `VmRSS`. It is 0 for a process that is gone.
pub fn mebibytes(pid: u32, key: &str) -> f64 {
    let status = std::fs::read_to_string(format!("/proc/{pid}/status")).unwrap_or_default();
    let value = status.lines().find_map(|line| line.strip_prefix(key)?.split_whitespace().nth(1)?.parse::<f64>().ok());
    value.unwrap_or(0.0) / 1024.0
}
