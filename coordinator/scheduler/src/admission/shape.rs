//! The options that make a task's [`Shape`]: resolving them, giving them back, and updating them.

use std::collections::BTreeSet;
use std::sync::Arc;

use neap_spec::ids::{NodeName, check_label};
use neap_spec::job::{Defaults, JobKind, JobSpec, NodeLists, Shape};
use neap_spec::labels::parse_constraint;
use neap_spec::nonzero;
use neap_spec::request::{JobRequest, Totals};

use super::fraction::{add_fraction, asks_for_fraction};
use crate::state::State;

pub fn resolve_shape(state: &State, request: &JobRequest) -> Result<Shape, String> {
    let gpus = request.gpus.unwrap_or((request.kind == JobKind::Inference || asks_for_fraction(request)).into());
    let cores = request.cores.unwrap_or(state.default_cores(gpus));
    if cores == 0 {
        return Err("a task needs at least 1 core; raise --cores, or leave it out".to_owned());
    }
    if let Some(model) = &request.gpu_model {
        check_label("--gpu-model", model)?;
        let Totals { total_gpus, gpus_per_process, processes_per_gpu, .. } = request.totals;
        if gpus == 0 && total_gpus.max(gpus_per_process).max(processes_per_gpu).unwrap_or(0) == 0 {
            return Err("--gpu-model is given, but no GPU is asked for; add --gpus".to_owned());
        }
    }
    let gpu_model = request.gpu_model.as_ref().map(|model| model.to_lowercase().into());
    let constraint = request.constraint.as_deref().map(parse_constraint).transpose()?.unwrap_or_default();
    let (memory, exclusive) = (request.memory_bytes.unwrap_or(0), request.exclusive == Some(true));
    let node_lists = node_lists(state, request)?;
    Ok(Shape { gpus, cores, memory, gpu_model, constraint, exclusive, node_lists, ..Shape::default() })
}

fn node_lists(state: &State, request: &JobRequest) -> Result<Option<Arc<NodeLists>>, String> {
    // A removed node is still known, so that a job which excludes it can be updated or run again.
    let known = |text: &String| {
        let name = NodeName::try_from(text.clone())?;
        state
            .nodes()
            .find(&name)
            .map(|_| name)
            .ok_or_else(|| format!("there is no node {text}; `neap nodes` lists them"))
    };
    let required: BTreeSet<NodeName> = request.on_nodes.iter().map(known).collect::<Result<_, _>>()?;
    let excluded: BTreeSet<NodeName> = request.exclude_nodes.iter().map(known).collect::<Result<_, _>>()?;
    if let Some(name) = required.intersection(&excluded).next() {
        return Err(format!("{name} is in both --on-nodes and --exclude-nodes; take it out of one"));
    }
    Ok(nonzero(NodeLists { required, excluded, is_complete: false }).map(Arc::new))
}

/// The inverse of [`resolve_shape`]. It leaves out what came from the policy and the queue.
pub fn shape_request(shape: &Shape, defaults: &Defaults) -> JobRequest {
    let own_labels = shape.constraint.iter().filter(|label| !defaults.labels.contains(label));
    JobRequest {
        gpus: Some(shape.gpus),
        cores: (!defaults.cores).then_some(shape.cores),
        memory_bytes: nonzero(shape.memory),
        gpu_model: shape.gpu_model.as_deref().map(str::to_owned),
        gpu_memory_bytes: shape.gpu_memory(),
        mig: shape.mig().map(str::to_owned),
        constraint: own_labels.cloned().reduce(|labels, label| format!("{labels},{label}")),
        exclusive: nonzero(shape.exclusive),
        on_nodes: shape.required_nodes().map(ToString::to_string).collect(),
        exclude_nodes: shape.excluded_nodes().map(ToString::to_string).collect(),
        ..JobRequest::default()
    }
}

/// A job's shape after an update. Its labels stay as they are.
pub fn updated_shape(state: &State, spec: &JobSpec, defaults: &Defaults, asked: &JobRequest) -> Result<Shape, String> {
    let old = &spec.shape;
    let (gpus, mut current) = (asked.gpus.unwrap_or(old.gpus), shape_request(old, defaults));
    // Default cores are worked out again for a new number of GPUs, but not for a new policy.
    let has_same_fraction = asked.gpu_memory_bytes.is_none_or(|memory| nonzero(memory) == old.gpu_memory())
        && asked.mig.as_deref().is_none_or(|profile| nonzero(profile) == old.mig());
    current.cores = current.cores.or((gpus == old.gpus && has_same_fraction).then_some(old.cores));
    // The options that choose GPUs go with the last GPU.
    current.gpu_model.take_if(|_| gpus == 0);
    current.constraint = None;
    let request = asked.clone().merge(current);
    let mut shape = Shape { constraint: old.constraint.clone(), ..resolve_shape(state, &request)? };
    add_fraction(state, &request, &spec.association, &mut shape)?;
    // Likewise a fraction's charge is not worked out again for new hardware.
    if has_same_fraction && shape.fraction.is_some() && shape.gpu_model == old.gpu_model {
        shape.fraction.clone_from(&old.fraction);
    }
    Ok(shape)
}
