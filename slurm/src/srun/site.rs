//! What a step's job has, and the options that ask for something of the job as a whole.

use anyhow::{Result, bail, ensure};
use neap_client::Client;
use neap_protocol::api::{JobDetail, TaskView};
use neap_spec::gpu_model::is_model;
use neap_spec::states::JobState;

use super::Origin;
use super::layout::{GPU_OPTIONS, Layout, Node, Site};
use crate::options::Options;
use crate::print;
use crate::units::{format_size, parse_size};

/// The tasks of the job's present run, in the order of their ranks.
fn tasks(detail: &JobDetail) -> Vec<&TaskView> {
    let mut tasks = Vec::from_iter(detail.tasks.iter().filter(|task| task.attempt == detail.job.attempt));
    tasks.sort_by_key(|task| task.index);
    tasks
}

pub fn of(detail: &JobDetail, origin: Origin) -> Result<Site> {
    let (job, id) = (&detail.job, detail.job.id);
    ensure!(!job.state.is_finished(), "Slurm job {id} has expired; name a running job, or unset SLURM_JOB_ID");
    ensure!(
        matches!(job.state, JobState::Starting | JobState::Running | JobState::Stopping) && !tasks(detail).is_empty(),
        "Unable to confirm allocation for job {id}: it has no nodes; wait until it runs, or name an element of an array"
    );
    let node = |task: &TaskView| Node {
        name: task.node.to_string(),
        cores: task.whole_node.map_or(job.request.cores, |node| node.cores.try_into().unwrap_or(u32::MAX)),
        gpus: task.gpus.len() as u32,
    };
    Ok(Site {
        nodes: tasks(detail).into_iter().map(node).collect(),
        has_unasked_gpus: job.request.gpus == 0,
        is_own: origin == Origin::Own,
    })
}

/// Refuses a step that asks for a model of GPU, labels or memory that its job cannot promise.
pub async fn check(client: &Client, options: &Options, detail: &JobDetail, layout: &Layout) -> Result<()> {
    let request = &detail.job.request;
    for name in GPU_OPTIONS.into_iter().filter(|name| options.is_on_command_line(name)) {
        let model = options.gpus(name)?.and_then(|gpus| gpus.model);
        let Some(model) = model.filter(|model| request.gpu_model.as_ref() != Some(model)) else { continue };
        let nodes = client.nodes().await?;
        let has_model = |task: &&TaskView| {
            let gpus = nodes.iter().filter(|node| node.name == task.node).flat_map(|node| &node.gpus);
            gpus.filter(|gpu| task.gpus.contains(&gpu.index)).all(|gpu| is_model(&gpu.model, &model))
        };
        if !tasks(detail).iter().all(has_model) {
            options.refuse(name, &format!("the job has GPUs that are not {model}; leave the model out"))?;
        }
    }
    if options.is_on_command_line("constraint") {
        options.parsed("constraint", |text| {
            let is_promised = text.split(['&', ',']).all(|need| request.constraint.iter().any(|has| has == need));
            ensure!(is_promised, "a step can ask only for labels that its job asked for; pick nodes with --nodelist");
            Ok(())
        })?;
    }
    let has = tasks(detail).iter().filter_map(|task| task.whole_node).map(|node| node.memory_bytes).min();
    let (has, share) = (has.unwrap_or(request.memory_bytes), layout.shares[0]);
    let cores = share.processes.saturating_mul(options.count("cpus-per-task")?.unwrap_or(1));
    for (name, times) in [("mem", 1), ("mem-per-cpu", cores), ("mem-per-gpu", share.gpus)] {
        // A job that reserved no memory may use what is free.
        match options.parsed(name, parse_size)?.map(|size| size.saturating_mul(times.into())) {
            Some(asked) if asked == 0 || asked == has || !options.is_on_command_line(name) => {}
            Some(asked) if asked > has && has > 0 => bail!(
                "Memory specification can not be satisfied: --{name} asks for {} on a node, and the job has {}; ask \
                 for less, or give the job more",
                format_size(asked),
                format_size(has)
            ),
            Some(_) => print::note(format_args!("--{name} changes nothing: a job's steps share its memory")),
            None => {}
        }
    }
    Ok(())
}
