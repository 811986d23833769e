//! `nodes`.

use std::collections::BTreeSet;

use anyhow::Result;
use neap_protocol::api::{GpuState, GpuView, NodeState, NodeView};
use neap_spec::hardware::{GpuProcess, ProcessOwner};
use neap_spec::units::format_size;

use super::Context;
use crate::print::{self, joined, or_dash};

pub async fn list(context: &Context, by_gpu: bool) -> Result<()> {
    let nodes: Vec<NodeView> = context.client.nodes().await?;
    context.show(&nodes, |nodes| {
        if by_gpu {
            let rows = nodes.iter().flat_map(|node| node.gpus.iter().map(move |gpu| gpu_row(node, gpu)));
            print::table(&["GPU", "MODEL", "STATE", "JOB", "MEMORY", "UTIL", "UUID", "PROCESSES"], rows)
        } else {
            print::table(&["NODE", "STATE", "GPUS", "MODEL", "CORES", "MEMORY", "NOTE"], nodes.iter().map(node_row))
        }
    })
}

fn node_row(node: &NodeView) -> Vec<String> {
    let in_state = |state| node.gpus.iter().filter(move |gpu| gpu.state == state);
    let mut notes: Vec<String> = node.simulated.then(|| "simulated".to_owned()).into_iter().collect();
    notes.extend((!node.labels.is_empty()).then(|| format!("labelled {}", node.labels.join(","))));
    notes.extend(node.reserved_for.map(|job| format!("reserved for job {job}")));
    let reservation = node.reservation.as_ref().filter(|_| node.state != NodeState::Drained);
    notes.extend(reservation.map(|name| format!("in the reservation {name}")));
    notes.extend(node.next_reservation.as_ref().map(|name| format!("later in the reservation {name}")));
    let planned = node.drain_at.as_ref().map(|at| format!("to be drained at {at}"));
    notes.extend(planned.into_iter().chain(node.drain_reason.clone()).reduce(|plan, reason| plan + ": " + &reason));
    let drained = node.gpus.iter().filter(|gpu| gpu.drained && gpu.reason.is_none());
    let drained = drained.map(|gpu| format!("GPU {} is drained", gpu.index));
    notes.extend(drained.chain(node.gpus.iter().filter_map(|gpu| {
        let state = match gpu.state {
            GpuState::Mig => "left out",
            GpuState::Busy if gpu.drained => "drained",
            state => state.word(),
        };
        Some(format!("GPU {} is {state}: {}", gpu.index, gpu.reason.as_ref()?))
    })));
    notes.extend(in_state(GpuState::Foreign).map(|gpu| {
        let foreign = gpu.activity.processes.iter().filter(|process| process.owner == ProcessOwner::Foreign);
        format!("GPU {} is held by {}", gpu.index, joined(foreign.map(describe_process), ", "))
    }));
    notes.extend(in_state(GpuState::Stuck).map(|gpu| format!("GPU {} is stuck", gpu.index)));
    notes.extend(node.note.clone());
    if !node.simulated && !node.unenforced.is_empty() {
        notes.push(format!("not enforced: {}", node.unenforced.join(", ")));
    }
    vec![
        node.name.to_string(),
        node.state.to_string(),
        format!("{}/{}", node.gpus.iter().filter(|gpu| gpu.job.is_some()).count(), node.gpus.len()),
        or_dash(Some(joined(node.gpus.iter().map(model).collect::<BTreeSet<_>>(), ", "))),
        format!("{}/{}", node.cores_used, node.cores),
        format!("{}/{}", format_size(node.memory_used_bytes), format_size(node.memory_bytes)),
        notes.join("; "),
    ]
}

fn model(gpu: &GpuView) -> String {
    gpu.mig.as_ref().map_or(gpu.model.clone(), |profile| format!("{} MIG {profile}", gpu.model))
}

fn gpu_row(node: &NodeView, gpu: &GpuView) -> Vec<String> {
    let memory = gpu.activity.memory_used.zip(gpu.memory);
    let whole = gpu.job.zip(gpu.tier).map(|(job, tier)| format!("{job} ({tier})"));
    let shares =
        gpu.shares.iter().map(|share| format!("{} ({}, {})", share.job, format_size(share.memory_bytes), share.tier));
    vec![
        format!("{}:{}", node.name, gpu.index),
        format!("{}{}", model(gpu), if node.simulated { " (simulated)" } else { "" }),
        match (&gpu.reason, gpu.idle_seconds) {
            (Some(reason), _) => format!("{} ({reason})", gpu.state),
            (None, Some(_)) => "idle".to_owned(),
            (None, None) => gpu.state.to_string(),
        },
        or_dash(Some(joined(shares, ", ")).filter(|all| !all.is_empty()).or(whole)),
        or_dash(memory.map(|(used, total)| format!("{}/{}", format_size(used), format_size(total)))),
        or_dash(gpu.activity.utilisation.map(|percent| format!("{percent}%"))),
        gpu.uuid.clone(),
        joined(gpu.activity.processes.iter().map(describe_process), ", "),
    ]
}

fn describe_process(process: &GpuProcess) -> String {
    let owner = match process.owner {
        ProcessOwner::Task => "",
        ProcessOwner::Foreign => ", foreign",
        ProcessOwner::Ignored => ", ignored",
    };
    format!("{} (pid {}{owner})", process.program.as_deref().unwrap_or("a process"), process.pid)
}
