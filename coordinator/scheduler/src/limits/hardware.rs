//! What the registered nodes could never run, and the rule of `cores_kept_per_gpu`.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::gpu_model::is_model;
use neap_spec::hardware::GpuType;
use neap_spec::states::Tier;
use neap_spec::text::counted;
use neap_spec::units::format_size;

use crate::state::{Demand, NodeType, State};

/// Why the registered nodes could not run the demand even if all were empty and in service. `None` if they could.
pub fn never_fits(state: &State, demand: &Demand) -> Option<String> {
    let nodes = state.nodes();
    for name in demand.shape.required_nodes() {
        let Some(node) = nodes.registered(name) else { return Some(format!("{name} is not in the cluster")) };
        let alone = BTreeMap::from([(NodeType::of(&nodes[node]), 1)]);
        if never_fits_on(state, &Demand { count: 1, ..demand.clone() }, &alone).is_some() {
            return Some(format!("it names {name}, which could not take a task of {}", demand.shape));
        }
    }
    let all = nodes.node_types_for(&demand.shape);
    match demand.shape.excluded_nodes().next() {
        None => never_fits_on(state, demand, &all),
        Some(_) if all.is_empty() => Some("it excludes every node".to_owned()),
        Some(_) => never_fits_on(state, demand, &all).map(|problem| format!("without its excluded nodes, {problem}")),
    }
}

fn never_fits_on(state: &State, demand: &Demand, all: &BTreeMap<NodeType, u64>) -> Option<String> {
    let shape = &demand.shape;
    // A model with no minimum must still have room for one replica.
    let (per_node, least) = (demand.most_per_node().max(1), u64::from(demand.count.max(demand.span)));
    let keeping_cores = |node_type: &NodeType| {
        tasks_keeping_cores(state, demand, node_type.gpus().len() as u64, node_type.cores.into())
    };
    let capacity = |node_type: &NodeType| node_type.capacity(shape).min(per_node).min(keeping_cores(node_type));
    let room: u64 = all.iter().map(|(node_type, &nodes)| capacity(node_type) * nodes).sum();
    if room >= least {
        return None;
    }
    let node_types: BTreeMap<&NodeType, &u64> =
        all.iter().filter(|(node_type, _)| node_type.has_labels_for(shape)).collect();
    let Some(most_gpus) = node_types.keys().map(|node_type| node_type.gpus_for(shape) as u64).max() else {
        let labels: BTreeSet<&str> = all.keys().flat_map(|node_type| &node_type.labels).map(String::as_str).collect();
        return Some(match all.is_empty() {
            true => "no node has joined the cluster yet (start `neap agent` on one)".to_owned(),
            false => {
                format!("no node is labelled {}, and the labels are {}", shape.constraint.join(" and "), listed(labels))
            }
        });
    };
    if let Some(fraction) = shape.fraction.as_ref().filter(|_| most_gpus == 0) {
        let describe = |gpu: GpuType| match (gpu.instance, gpu.memory) {
            (Some((profile, _)), _) => format!("{} MIG {profile}", gpu.model),
            (None, Some(memory)) => format!("{} with {}", gpu.model, format_size(memory)),
            (None, None) => format!("{} with unknown memory", gpu.model),
        };
        let all: BTreeSet<String> = node_types.keys().flat_map(|each| each.gpus()).map(describe).collect();
        let all = listed(all.iter().map(String::as_str).collect());
        let is_split = node_types.keys().flat_map(|each| each.gpus()).any(|gpu| gpu.instance.is_some());
        return Some(match shape.mig() {
            Some(_) if !is_split => format!("no GPU that it may use is split by MIG, and the cluster has {all}"),
            _ => format!("no GPU that it may use can give {}, and the cluster has {all}", fraction.kind),
        });
    }
    if most_gpus == 0 && !shape.accepts_any_gpu() {
        let models: BTreeSet<&str> = node_types.keys().flat_map(|each| each.gpus()).map(|gpu| gpu.model).collect();
        let is_absent = |wanted: &&str| !models.iter().any(|model| is_model(model, wanted));
        let problem = match shape.gpu_model.as_deref().filter(is_absent) {
            Some(wanted) => format!("no GPU's model has the words {wanted:?}"),
            None => format!("no GPU suits a task of {shape}"),
        };
        return Some(format!("{problem}, and the cluster has {}", listed(models)));
    }
    let too_large = |needed: String, most: String| format!("a task needs {needed}, and the most on a node is {most}");
    if most_gpus < shape.gpus.into() {
        return Some(too_large(counted(shape.gpus, "GPU"), most_gpus.to_string()));
    }
    let with_gpus = || node_types.keys().filter(|node_type| node_type.gpus_for(shape) as u64 >= shape.gpus.into());
    let most_cores = with_gpus().map(|node_type| node_type.cores).max()?;
    let Some(most_memory) =
        with_gpus().filter(|node_type| node_type.cores >= shape.cores).map(|node_type| node_type.memory).max()
    else {
        return Some(too_large(counted(shape.cores, "core"), most_cores.to_string()));
    };
    if most_memory < shape.memory {
        return Some(too_large(format!("{} of memory", format_size(shape.memory)), format_size(most_memory)));
    }
    let kept = match node_types.keys().any(|node_type| capacity(node_type) < node_type.capacity(shape).min(per_node)) {
        true => format!(", as cores_kept_per_gpu is {}", state.policy().scheduling.cores_kept_per_gpu),
        false => String::new(),
    };
    (room < least).then(|| match demand.is_training() {
        true => {
            format!("it needs {} with {shape}, and the cluster has {room}{kept}", counted(demand.count, "node"))
        }
        false if demand.span > 1 => format!(
            "it needs {} of {}, and the nodes could hold {room} of those {least} tasks{kept}",
            counted(per_node, "replica"),
            demand.describe_replica(),
        ),
        false if shape.fraction.is_some() => {
            format!(
                "its minimum is {} of {shape}, and the nodes could hold {room}{kept}",
                counted(demand.count, "replica")
            )
        }
        false => format!(
            "its minimum is {} of {shape} ({} in all), and the nodes could hold {room} ({}){kept}",
            counted(demand.count, "replica"),
            counted(demand.gpus(), "GPU"),
            counted(room * u64::from(shape.gpus), "GPU"),
        ),
    })
}

fn listed(names: BTreeSet<&str>) -> String {
    if names.is_empty() { "none".to_owned() } else { Vec::from_iter(names).join(", ") }
}

/// Whether `cores_kept_per_gpu` restricts the demand: it takes more cores per GPU than that, and is not surplus.
/// A task that takes its whole node leaves no GPU to keep cores for.
pub fn keeps_cores_from(state: &State, demand: &Demand) -> bool {
    let kept = u64::from(state.policy().scheduling.cores_kept_per_gpu);
    kept > 0
        && demand.tier != Tier::Surplus
        && !demand.shape.exclusive
        && u64::from(demand.shape.cores) > kept * u64::from(demand.shape.gpus)
}

/// How many tasks fit in `cores` while leaving `cores_kept_per_gpu` for each of the `gpus` that stays free.
pub fn tasks_keeping_cores(state: &State, demand: &Demand, gpus: u64, cores: u64) -> u64 {
    let (kept, shape) = (u64::from(state.policy().scheduling.cores_kept_per_gpu), &demand.shape);
    match keeps_cores_from(state, demand) {
        true => cores.saturating_sub(kept * gpus) / (u64::from(shape.cores) - kept * u64::from(shape.gpus)),
        false => u64::MAX,
    }
}
