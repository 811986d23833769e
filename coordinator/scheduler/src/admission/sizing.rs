//! Turns a job's totals into a number of nodes and one shape for all of them: the fewest nodes that could hold it.
//!
//! A job with a range of nodes also takes those that are free when it is submitted. An amount that does not divide evenly is
//! rounded up on every node.

use std::sync::Arc;

use neap_spec::job::{JobKind, JobSpec, NodeLists, Shape, Sizing};
use neap_spec::request::{JobRequest, Totals};
use neap_spec::states::Tier;
use neap_spec::text::counted;

use crate::limits;
use crate::refusal::Refusal;
use crate::state::{Demand, ReclaimLevel, State};

/// A training job's number of nodes, and the shape on each.
pub struct Size {
    pub nodes: u32,
    pub shape: Shape,
    /// `None` if the request gave both itself.
    pub sizing: Option<Arc<Sizing>>,
}

/// `shape` has what the request asks of each node, with the queue's labels.
pub fn resolve_size(
    state: &State,
    request: &JobRequest,
    shape: Shape,
    fits_limits: impl Fn(&Shape, u32) -> bool,
) -> Result<Size, Refusal> {
    let JobRequest { nodes, max_nodes, gpus, cores, memory_bytes: memory, totals, .. } = *request;
    let named = shape.required_nodes().count() as u32;
    let least = nodes.unwrap_or(named.max(1));
    if least < named {
        let named = counted(named, "node");
        return Err(Refusal::Invalid(format!("--on-nodes names {named}, and --nodes is {least}; raise it")));
    }
    let mut sizing = Sizing { nodes, max_nodes, gpus, cores, memory, totals, processes: None };
    if totals == Totals::default() && max_nodes.is_none() {
        let split = nodes.is_none().then(|| split_gpus(state, &sizing, &shape, least)).flatten();
        return Ok(match split {
            Some((nodes, shape)) => Size { nodes, shape, sizing: Some(sizing.into()) },
            None => Size { nodes: least, shape: on_nodes(shape, least), sizing: None },
        });
    }
    let asked = Asked::new(&sizing).map_err(Refusal::Invalid)?;
    let allowed = max_nodes.or(nodes).unwrap_or(u32::MAX);
    let (least, most) = asked.range(least, allowed).map_err(Refusal::Invalid)?;
    let registered = state.nodes().node_types().values().sum::<u64>() as u32;
    let mut widest: Option<(u32, Shape)> = None;
    for nodes in least..=most.min(registered.max(least)) {
        let base = &shape;
        let Some(shape) = asked.shape_on(state, base, nodes) else { continue };
        if could_run(state, &shape, nodes) {
            let free = if may_spread(state, request) { free_nodes(state, base, &shape, most) } else { 0 };
            let mut wider =
                (nodes + 1..=free).rev().filter_map(|more| Some((more, asked.shape_on(state, base, more)?)));
            let (nodes, shape) = wider.find(|(more, shape)| fits_limits(shape, *more)).unwrap_or((nodes, shape));
            sizing.processes = asked.processes_on(nodes);
            return Ok(Size { nodes, shape, sizing: Some(sizing.into()) });
        }
        // More nodes of the same shape would not help, and would only confuse the refusal.
        let amounts = |shape: &Shape| (shape.gpus, shape.cores, shape.memory);
        if widest.as_ref().is_none_or(|(_, last)| amounts(last) != amounts(&shape)) {
            widest = Some((nodes, shape));
        }
    }
    let Some((nodes, shape)) = widest else {
        let nodes = counted(most.min(registered.max(least)), "node");
        return Err(Refusal::Invalid(format!(
            "over {nodes}, the processes need more GPUs or cores than --gpus and --cores give each node; raise those, \
             or leave them out"
        )));
    };
    let problem = limits::never_fits(state, &demand(&shape, nodes)).unwrap_or_default();
    let more = if most == allowed && most < registered { "allow more nodes, or " } else { "" };
    Err(Refusal::Conflict(format!(
        "this job could never run: over {}, {problem}; {more}ask for less, as `neap nodes` shows",
        counted(nodes, "node")
    )))
}

/// Whether the job gave a range of nodes and could start now, so that it may have more than the fewest. A `max_nodes`
/// of `u32::MAX` is no range: it only lets the totals raise `--nodes`.
fn may_spread(state: &State, request: &JobRequest) -> bool {
    let waits = request.dependencies().next().is_some()
        || request.begin.is_some()
        || request.array.is_some()
        || [request.paused, request.singleton].contains(&Some(true));
    request.max_nodes.is_some_and(|most| most < u32::MAX) && !waits && state.reservations().is_empty()
}

/// How many nodes, up to `most`, are free for a task of `shape`. `base` has the lists of nodes as they were asked for.
fn free_nodes(state: &State, base: &Shape, shape: &Shape, most: u32) -> u32 {
    let shape = Shape { node_lists: base.node_lists.clone(), ..shape.clone() };
    let free = state.nodes().fitting(&shape, ReclaimLevel::Idle).filter(|id| !state.planned_drains().contains_key(id));
    free.take(most as usize).count() as u32
}

/// Splits more GPUs than any suitable node has over the fewest nodes, if they divide evenly.
fn split_gpus(state: &State, sizing: &Sizing, shape: &Shape, least: u32) -> Option<(u32, Shape)> {
    let node_types = (shape.gpus > 1 && shape.fraction.is_none()).then(|| state.nodes().node_types_for(shape))?;
    let most = node_types.keys().filter(|each| each.has_labels_for(shape)).map(|each| each.gpus_for(shape)).max()?;
    let nodes = (1..shape.gpus).contains(&(most as u32)).then(|| shape.gpus.div_ceil(most as u32).max(least))?;
    let gpus = shape.gpus / nodes;
    let cores = sizing.cores.unwrap_or(state.default_cores(gpus));
    let split = on_nodes(Shape { gpus, cores, ..shape.clone() }, nodes);
    (shape.gpus.is_multiple_of(nodes) && could_run(state, &split, nodes)).then_some((nodes, split))
}

/// Whether the job left its nodes to admission, and still asks one node for GPUs that only several have together.
pub fn is_unsplit(state: &State, spec: &JobSpec) -> bool {
    let gpus = || state.nodes().node_types().iter().map(|(each, &nodes)| (each.gpus_for(&spec.shape) as u64, nodes));
    let (asked, all) = (u64::from(spec.shape.gpus), gpus().map(|(each, nodes)| each * nodes).sum());
    spec.work.kind() == JobKind::Training
        && state.defaults_of(spec).nodes
        && asked <= all
        && gpus().all(|(each, _)| each < asked)
}

/// Records whether the required nodes are all that a job of this many needs.
fn on_nodes(mut shape: Shape, nodes: u32) -> Shape {
    if let Some(lists) = &mut shape.node_lists {
        let NodeLists { required, is_complete, .. } = Arc::make_mut(lists);
        *is_complete = required.len() == nodes as usize;
    }
    shape
}

fn demand(shape: &Shape, count: u32) -> Demand {
    Demand { tier: Tier::Guaranteed, shape: shape.clone(), count, span: 1, queue: None }
}

fn could_run(state: &State, shape: &Shape, nodes: u32) -> bool {
    limits::never_fits(state, &demand(shape, nodes)).is_none()
}

/// A job's totals, with those that they imply filled in. An amount of GPUs is never zero here.
struct Asked {
    totals: Totals,
    gpus_per_node: Option<u32>,
    cores_per_node: Option<u32>,
    memory_per_node: Option<u64>,
}

impl Asked {
    fn new(sizing: &Sizing) -> Result<Self, String> {
        check_totals(sizing)?;
        let (mut totals, gpus_per_node) = (sizing.totals, sizing.gpus.filter(|&gpus| gpus > 0));
        totals.total_gpus.take_if(|gpus| *gpus == 0);
        totals.gpus_per_process.take_if(|gpus| *gpus == 0);
        match (totals.processes, totals.total_gpus, totals.gpus_per_process, totals.processes_per_gpu) {
            (_, _, Some(_), Some(_)) => return Err("give --gpus-per-process or --processes-per-gpu, not both".into()),
            (None, Some(gpus), Some(each), _) if gpus.is_multiple_of(each) => totals.processes = Some(gpus / each),
            (None, Some(gpus), Some(each), _) => {
                return Err(format!("--total-gpus is {gpus}, and must be a multiple of a process's {each}"));
            }
            (Some(processes), Some(gpus), Some(each), _) if processes.saturating_mul(each) > gpus => {
                return Err(format!("{processes} processes with {each} each need more than --total-gpus; raise it"));
            }
            (None, Some(gpus), _, Some(each)) => totals.processes = Some(gpus.saturating_mul(each)),
            (Some(processes), None, _, Some(each)) if gpus_per_node.is_none() => {
                totals.total_gpus = Some(processes.div_ceil(each));
            }
            (None, None, _, Some(_)) if gpus_per_node.is_none() => {
                return Err("--processes-per-gpu needs --gpus, --total-gpus or --processes; add one".into());
            }
            _ => {}
        }
        let by_gpus = gpus_per_node.zip(totals.processes_per_gpu).map(|(gpus, each)| gpus.saturating_mul(each));
        totals.processes_per_node = totals.processes_per_node.into_iter().chain(by_gpus).min();
        Ok(Self { totals, gpus_per_node, cores_per_node: sizing.cores, memory_per_node: sizing.memory })
    }

    /// Narrows the numbers of nodes to those that the totals allow.
    fn range(&self, least: u32, most: u32) -> Result<(u32, u32), String> {
        if most < least {
            return Err(format!("--max-nodes is {most}, and the job needs {}; raise it", counted(least, "node")));
        }
        let Totals { processes, processes_per_node, total_gpus, .. } = self.totals;
        let by_processes = processes.zip(processes_per_node).map(|(all, each)| all.div_ceil(each));
        let by_gpus = total_gpus.zip(self.gpus_per_node).map(|(all, each)| all.div_ceil(each));
        let needed = by_processes.max(by_gpus).unwrap_or(1);
        if needed > most {
            return Err(format!(
                "with so few on each node, the totals need {needed} nodes, and the job may have {most}; raise --nodes"
            ));
        }
        let (least, enough) = (least.max(needed), [processes, total_gpus, by_gpus].into_iter().flatten().min());
        match enough.filter(|&enough| enough < least) {
            None => Ok((least, most.min(enough.unwrap_or(most)))),
            Some(enough) => Err(format!(
                "the job has {least} nodes, and its processes or GPUs are only enough for {enough}; ask for fewer nodes"
            )),
        }
    }

    fn processes_on(&self, nodes: u32) -> Option<u32> {
        self.totals.processes.or(self.totals.processes_per_node.map(|each| each.saturating_mul(nodes)))
    }

    /// The shape that spreads the totals over this many nodes. `None` if the amounts for each node are too small.
    fn shape_on(&self, state: &State, base: &Shape, nodes: u32) -> Option<Shape> {
        let totals = &self.totals;
        let processes = self.processes_on(nodes).map_or(1, |all| all.div_ceil(nodes));
        let gpus_needed = processes.saturating_mul(totals.gpus_per_process.unwrap_or(0));
        let gpus = self.gpus_per_node.unwrap_or(gpus_needed.max(totals.total_gpus.unwrap_or(0).div_ceil(nodes)));
        let by_processes = processes.saturating_mul(totals.cores_per_process.unwrap_or(1));
        let cores_needed = by_processes.max(gpus.saturating_mul(totals.cores_per_gpu.unwrap_or(0)));
        let has_chosen = totals.cores_per_process.or(totals.cores_per_gpu).is_some();
        let usual = if base.fraction.is_some() { base.cores } else { state.default_cores(gpus) };
        let cores = self.cores_per_node.unwrap_or(cores_needed.max(if has_chosen { 0 } else { usual }));
        let by_cores = totals.memory_per_core.map(|each| each.saturating_mul(cores.into()));
        let by_gpus = totals.memory_per_gpu.map(|each| each.saturating_mul(gpus.into()));
        let memory = self.memory_per_node.or(by_cores).or(by_gpus).unwrap_or(0);
        let mut shape = on_nodes(Shape { gpus, cores, memory, ..base.clone() }, nodes);
        if totals.all_memory == Some(true) {
            let node_types = state.nodes().node_types_for(&shape);
            let suitable = node_types.keys().filter(|node_type| node_type.capacity(&shape) > 0);
            shape.memory = suitable.map(|node_type| node_type.memory).min().unwrap_or(0);
        }
        (gpus >= gpus_needed && cores >= cores_needed).then_some(shape)
    }
}

fn check_totals(Sizing { totals, memory, .. }: &Sizing) -> Result<(), String> {
    let counts = [
        ("--processes", totals.processes),
        ("--processes-per-node", totals.processes_per_node),
        ("--processes-per-gpu", totals.processes_per_gpu),
        ("--cores-per-process", totals.cores_per_process),
        ("--cores-per-gpu", totals.cores_per_gpu),
    ];
    if let Some((flag, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
        return Err(format!("{flag} must be at least 1; raise it, or leave it out"));
    }
    let sizes = [*memory, totals.memory_per_core, totals.memory_per_gpu].into_iter().flatten().count();
    if sizes + usize::from(totals.all_memory == Some(true)) > 1 {
        return Err("give only one of --memory, --memory-per-core, --memory-per-gpu and --all-memory".to_owned());
    }
    Ok(())
}
