//! Chooses a step's nodes among its job's.

use neap_protocol::api::{MAX_PROCESSES_PER_NODE, Share, StepRequest, TaskView};
use neap_protocol::step::Room;
use neap_spec::ids::{JobId, MAX_NAME_LENGTH};
use neap_spec::text::{counted, printable};

/// Returns the tasks that the step may use, or why it can never start.
pub fn candidates<'a>(job: JobId, tasks: &'a [TaskView], request: &StepRequest) -> Result<Vec<&'a TaskView>, String> {
    let StepRequest { name, shares, nodes, required, .. } = request;
    if name.chars().count() > MAX_NAME_LENGTH || printable(name) != **name {
        return Err(format!("a step's name may have {MAX_NAME_LENGTH} characters, and no control characters"));
    }
    if shares.is_empty() || shares.iter().any(|share| !(1..=MAX_PROCESSES_PER_NODE).contains(&share.processes)) {
        return Err(format!("a step needs a node, and from 1 to {MAX_PROCESSES_PER_NODE} processes on each"));
    }
    if let Some(node) = nodes.iter().chain(required).find(|&node| tasks.iter().all(|task| task.node != *node)) {
        return Err(format!("job {job} is not running on {node}; `neap show {job}` lists its nodes"));
    }
    let is_required = |task: &&TaskView| required.contains(&task.node);
    let needed = tasks.iter().filter(is_required).count();
    if needed > shares.len() {
        return Err(format!("the step names {needed} nodes, and runs on only {}; name fewer", shares.len()));
    }
    let is_allowed = |task: &TaskView| needed < shares.len() && (nodes.is_empty() || nodes.contains(&task.node));
    let candidates: Vec<&TaskView> = tasks.iter().filter(|task| is_required(task) || is_allowed(task)).collect();
    if candidates.len() < shares.len() {
        let (asked, has) = (counted(shares.len() as u64, "node"), candidates.len());
        return Err(format!("the step asks for {asked}, and job {job} has {has} for it; ask for fewer"));
    }
    Ok(candidates)
}

/// Gives each share the first node, in the order of ranks, on which it `fits`. Returns positions in `candidates`.
pub fn choose(
    candidates: &[&TaskView],
    request: &StepRequest,
    fits: impl Fn(usize, Share) -> bool,
) -> Option<Vec<usize>> {
    let is_required = |task: &TaskView| request.required.contains(&task.node);
    let mut optional = request.shares.len() - candidates.iter().filter(|task| is_required(task)).count();
    let mut chosen = Vec::new();
    for (at, task) in candidates.iter().enumerate() {
        let has_room = request.shares.get(chosen.len()).is_some_and(|&share| fits(at, share));
        match (is_required(task), has_room) {
            (true, false) => return None,
            (true, true) => chosen.push(at),
            (false, true) if optional > 0 => {
                optional -= 1;
                chosen.push(at);
            }
            (false, _) => {}
        }
    }
    (chosen.len() == request.shares.len()).then_some(chosen)
}

pub fn too_large(job: JobId, request: &StepRequest, rooms: &[Option<Room>]) -> String {
    let amounts = |cores: Option<u32>, gpus: Option<u32>| {
        format!("{} and {}", counted(cores.unwrap_or(0), "core"), counted(gpus.unwrap_or(0), "GPU"))
    };
    let (shares, rooms) = (request.shares.iter(), rooms.iter().flatten());
    let asked = amounts(shares.clone().map(|share| share.cores).max(), shares.map(|share| share.gpus).max());
    let has = amounts(rooms.clone().map(|room| room.cores).min(), rooms.map(|room| room.gpus).min());
    format!("the step asks for {asked} on a node, and job {job} has {has}; ask for less, or give the job more")
}
