//! `--simulate`, and its nodes for `neap up` and `neap replay`.

use std::str::FromStr;

use anyhow::{Result, anyhow, ensure};
use neap_agent::{Config, Simulated};
use neap_spec::capability::Capabilities;
use neap_spec::hardware::{Gpu, Hardware, MAX_GPUS_PER_NODE};
use neap_spec::ids::{NodeName, check_label};
use neap_spec::labels::parse_labels;
use neap_spec::text::suggest;
use neap_spec::units::parse_size;

const MAX_NODES: u32 = 100_000;
/// Under `neap up`, each simulated node is a process.
const MAX_AGENTS: u32 = 1000;

#[derive(Clone, Debug, PartialEq)]
pub struct Simulation {
    nodes: u32,
    cores: u32,
    memory: u64,
    gpus: Simulated,
    labels: Vec<String>,
}

impl FromStr for Simulation {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let mut spec = Self { nodes: 2, cores: 64, memory: 512 << 30, gpus: Simulated::default(), labels: Vec::new() };
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (key, value) =
                pair.split_once('=').ok_or_else(|| format!("{pair:?} is not KEY=VALUE; try nodes=2,gpus=8"))?;
            let (key, value) = (key.trim(), value.trim());
            let number = |least: u32, most: u32| {
                let number = value.parse().ok().filter(|number| (least..=most).contains(number));
                number.ok_or_else(|| format!("{key} must be a whole number from {least} to {most}, not {value:?}"))
            };
            match key {
                "nodes" => spec.nodes = number(1, MAX_NODES)?,
                "gpus" => spec.gpus.gpus = number(0, MAX_GPUS_PER_NODE as u32)? as u8,
                "cores" => spec.cores = number(1, 1 << 20)?,
                "memory" => spec.memory = parse_size(value)?,
                "gpu-memory" => spec.gpus.memory = Some(parse_size(value)?),
                "model" => spec.gpus.model = check_label("model", value).map(|()| value.to_owned())?,
                "label" => spec.labels = parse_labels(spec.labels.iter().map(String::as_str).chain([value]))?,
                _ => {
                    return Err(format!(
                        "unknown key `{key}`; {}",
                        suggest(key, &["nodes", "gpus", "cores", "memory", "model", "gpu-memory", "label"])
                    ));
                }
            }
        }
        Ok(spec)
    }
}

/// Returns the agents' configurations for `neap up`. With nothing simulated, the only node is this host.
pub fn agent_configs(simulations: &[Simulation]) -> Result<Vec<(NodeName, Config)>> {
    let name = |text: String| NodeName::try_from(text).map_err(|problem| anyhow!(problem));
    if simulations.is_empty() {
        // A node's files share a folder with the other services' files, so it cannot take one of their names.
        let host =
            neap_agent::default_name().ok().filter(|host| !["nats", "coordinator", "gateway"].contains(&host.as_str()));
        return Ok(vec![(host.map_or_else(|| name("local".to_owned()), Ok)?, Config::default())]);
    }
    let nodes = each_node(simulations, MAX_AGENTS)?;
    // The simulated nodes share one disk, so they split the reserve.
    let count: u64 = simulations.iter().map(|spec| u64::from(spec.nodes)).sum();
    let output_reserve = Some((neap_agent::DEFAULT_OUTPUT_RESERVE / count.max(1)).next_multiple_of(1 << 20));
    let config = |spec: &Simulation| Config {
        output_reserve,
        cores: Some(spec.cores),
        memory: Some(spec.memory),
        simulate: Some(spec.gpus.clone()),
        labels: spec.labels.clone(),
        ..Config::default()
    };
    (1..).zip(nodes).map(|(number, spec)| Ok((name(format!("sim-{number}"))?, config(spec)))).collect()
}

pub fn hardware(simulations: &[Simulation]) -> Result<Vec<Hardware>> {
    let node = |(number, spec): (u32, &Simulation)| {
        let Simulated { model, memory, .. } = &spec.gpus;
        let gpu = |index| Gpu {
            uuid: format!("sim-{number}-{index}"),
            index,
            model: model.clone(),
            memory: *memory,
            ..Gpu::default()
        };
        Hardware {
            cores: spec.cores,
            memory: spec.memory,
            gpus: Some((0..spec.gpus.gpus.into()).map(gpu).collect()),
            simulated: true,
            labels: spec.labels.clone(),
            capabilities: Capabilities::all(),
            ..Hardware::default()
        }
    };
    Ok((1..).zip(each_node(simulations, MAX_NODES)?).map(node).collect())
}

fn each_node(simulations: &[Simulation], most: u32) -> Result<impl Iterator<Item = &Simulation>> {
    let nodes: u64 = simulations.iter().map(|spec| u64::from(spec.nodes)).sum();
    ensure!(nodes <= most.into(), "--simulate asks for {nodes} nodes, and this command takes {most}; ask for fewer");
    Ok(simulations.iter().flat_map(|spec| std::iter::repeat_n(spec, spec.nodes as usize)))
}
