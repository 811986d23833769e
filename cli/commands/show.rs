//! `show`.

use anyhow::Result;
use neap_protocol::api::{GpuUse, HistoryEntry, JobDetail, ReplicaState, RequestView, ServingView, StepView, TaskView};
use neap_service::host::host_and_port;
use neap_spec::job::JobKind;
use neap_spec::states::{JobState, RolloutState};
use neap_spec::text::{OsText, counted};
use neap_spec::units::format_size;

use super::{Context, waste};
use crate::print::{self, joined, or_dash, roughly};

const ENDED_REPLICAS_SHOWN: usize = 5;
const HISTORY_SHOWN: usize = 20;
const ENDED_STEPS_SHOWN: usize = 20;

pub fn describe_request(request: &RequestView) -> String {
    let shape = request.shape();
    let replica = request.nodes.map_or(shape.to_string(), |nodes| format!("{nodes} nodes with {shape}"));
    match (request.min_replicas, request.max_replicas) {
        (Some(min), Some(max)) if min == max => format!("{} of {replica}", counted(max, "replica")),
        (Some(min), Some(max)) => format!("{min} to {} of {replica}", counted(max, "replica")),
        _ => format!("{} with {shape}", counted(request.nodes.unwrap_or(1), "node")),
    }
}

pub async fn show(context: &Context, reference: &str) -> Result<()> {
    context.show(&context.client.job(reference).await?, print_detail)
}

fn print_detail(detail: &JobDetail) -> Result<()> {
    print_fields(detail)?;
    let hidden = detail.history.len().saturating_sub(HISTORY_SHOWN);
    let entry =
        |each: &HistoryEntry| vec![each.at.clone(), each.event.to_string(), each.detail.clone().unwrap_or_default()];
    print::section(&["TIME", "EVENT", "DETAIL"], detail.history[hidden..].iter().map(entry))?;
    print_tasks(detail)?;
    print_steps(&detail.steps)?;
    print::section(&["GPU", "STATE", "UTIL", "MEAN", "MEMORY", "NOTE"], detail.gpu_use.iter().map(gpu_row))?;
    print::section(&["USED", "", "OVER TIME"], detail.efficiency.iter().flat_map(waste::efficiency_rows))?;
    print::section(&["ADVICE"], detail.efficiency.iter().flat_map(|used| &used.advice).map(|each| vec![each.clone()]))
}

fn gpu_row(gpu: &GpuUse) -> Vec<String> {
    let [used, total] = [gpu.memory_used, gpu.memory].map(|bytes| or_dash(bytes.map(format_size)));
    vec![
        format!("{}:{}", gpu.node, gpu.index),
        if gpu.idle_seconds.is_some() { "idle" } else { "busy" }.to_owned(),
        format!("{}%", gpu.utilisation),
        format!("{}%", gpu.mean_utilisation),
        format!("{used}/{total}"),
        gpu.idle_seconds.map(|seconds| format!("held, with no work for {}", roughly(seconds))).unwrap_or_default(),
    ]
}

fn print_fields(detail: &JobDetail) -> Result<()> {
    let JobDetail { job, command, directory, trial_command, tasks, .. } = detail;
    let is_unmeasured =
        job.state == JobState::Running && job.gpus.0 > 0 && job.array.is_none() && detail.gpu_use.is_empty();
    let cause =
        if tasks.iter().any(|task| task.simulated) { "its GPUs are simulated" } else { "none has been reported" };
    let quoted = |words: &Vec<OsText>| joined(words.iter().map(|word| print::shell_word(&word.lossy())), " ");
    let fields = [
        ("job", Some(format!("{} ({})", job.id, job.name))),
        ("comment", job.request.comment.clone()),
        ("element", job.element.map(|element| element.to_string())),
        ("kind", Some(job.kind_word().to_owned())),
        ("state", Some(job.state.to_string())),
        ("holds", (!job.holds.is_empty()).then(|| joined(&job.holds, ", "))),
        ("idle", job.idle.as_deref().map(waste::describe_idle)),
        ("array", job.array.as_ref().map(|array| format!("{}: {array}", array.indices))),
        ("unsuccessful", detail.unsuccessful.clone()),
        ("waits for", (!job.request.after.is_empty()).then(|| joined(&job.request.after, ", "))),
        ("exit code", job.exit_code.map(|code| code.to_string())),
        ("cancelled by", job.cancelled_by.clone()),
        ("message", job.message.clone()),
        ("endpoint", job.endpoint.clone()),
        ("user", Some(format!("{} in the bank {}", job.user, job.bank))),
        ("queue", job.request.queue.clone()),
        ("nice", (job.request.nice > 0).then(|| job.request.nice.to_string())),
        ("asks for", Some(describe_request(&job.request))),
        ("processes", job.request.processes.map(|processes| processes.to_string())),
        ("on nodes", (!job.request.on_nodes.is_empty()).then(|| joined(&job.request.on_nodes, ", "))),
        ("not on", (!job.request.exclude_nodes.is_empty()).then(|| joined(&job.request.exclude_nodes, ", "))),
        ("begin", job.request.begin.clone()),
        ("singleton", job.request.singleton.then(|| "after its user's other jobs with this name".to_owned())),
        ("time limit", job.request.time.clone()),
        ("at the limit", job.request.requeue_at_limit.then(|| "it is queued again".to_owned())),
        ("deadline", job.deadline.clone()),
        ("signal", job.request.signal.clone()),
        ("retries", (job.request.retries > 0).then(|| job.request.retries.to_string())),
        ("run once", job.request.run_once.then(|| "it fails rather than run again".to_owned())),
        ("requeue", job.request.requeue.then(|| "if its node is lost".to_owned())),
        ("notify", (!job.request.notify.is_empty()).then(|| joined(&job.request.notify, ", "))),
        ("grace", Some(job.request.grace.clone())),
        ("image", detail.image.clone()),
        ("digest", detail.image_digest.clone()),
        (
            "command",
            command.as_ref().map(|words| {
                if words.is_empty() && detail.image.is_some() { "the image's own".to_owned() } else { quoted(words) }
            }),
        ),
        ("on trial", trial_command.as_ref().map(quoted)),
        ("directory", directory.as_ref().map(|directory| directory.lossy().into_owned())),
        ("output", detail.output.as_ref().map(|pattern| pattern.lossy().into_owned())),
        ("utilisation", is_unmeasured.then(|| format!("unknown: {cause}"))),
    ];
    let fields = fields.into_iter().chain(job.serving.iter().flat_map(|serving| serving_fields(serving, tasks)));
    print::table(&[], fields.filter_map(|(name, value)| Some(vec![name.to_owned(), value?])))
}

fn print_tasks(JobDetail { job, tasks, .. }: &JobDetail) -> Result<()> {
    if job.kind == JobKind::Training {
        let headings = ["RANK", "ATTEMPT", "TIER", "STATE", "NODE", "GPUS", "MASTER PORT", "EXIT"];
        return print::section(&headings, tasks.iter().map(rank_row));
    }
    let (ended, live): (Vec<_>, Vec<_>) = tasks.iter().partition(|task| task.exit.is_some());
    let hidden = ended.len().saturating_sub(ENDED_REPLICAS_SHOWN);
    let headings =
        ["REPLICA", "ATTEMPT", "VERSION", "TIER", "STATE", "NODE", "GPUS", "ADDRESS", "REQUESTS", "LAST ERROR"];
    print::section(&headings, ended[hidden..].iter().chain(&live).map(|task| replica_row(task)))?;
    if hidden > 0 {
        print::note(format!("--json lists {} too", counted(hidden as u64, "earlier replica")));
    }
    Ok(())
}

fn print_steps(steps: &[StepView]) -> Result<()> {
    let row = |step: &StepView| {
        vec![
            step.id.to_string(),
            step.name.clone(),
            if step.finished_at.is_some() { "ended" } else { "running" }.to_owned(),
            joined(&step.nodes, ","),
            step.processes.to_string(),
            step.gpus.to_string(),
            step.started_at.clone(),
            or_dash(step.exit_code),
        ]
    };
    let recent = steps.len().saturating_sub(ENDED_STEPS_SHOWN);
    let shown =
        Vec::from_iter(steps[..recent].iter().filter(|step| step.finished_at.is_none()).chain(&steps[recent..]));
    let headings = ["STEP", "NAME", "STATE", "NODES", "PROCESSES", "GPUS", "STARTED", "EXIT"];
    print::section(&headings, shown.iter().copied().map(row))?;
    if shown.len() < steps.len() {
        print::note(format!("--json lists {} too", counted((steps.len() - shown.len()) as u64, "earlier step")));
    }
    Ok(())
}

fn serving_fields(serving: &ServingView, tasks: &[TaskView]) -> [(&'static str, Option<String>); 10] {
    let ServingView { startup_limit, unready_limit, max_wait, cooldown, wanted_replicas, version, .. } = serving;
    let ready = serving.ready.as_ref().map(|path| {
        format!(
            "while {path} answers 200; restarted after {startup_limit} loading, or {unready_limit} failing or stalled"
        )
    });
    let demand = serving.target_concurrency.map(|target| {
        format!("{target} requests a replica, so it wants {wanted_replicas}; given back after {cooldown}")
    });
    let rollout = serving.rollout.as_ref().and_then(|rollout| match rollout.state {
        RolloutState::Rolling => Some(format!(", moving to {}, with {} to replace", rollout.version, rollout.outdated)),
        RolloutState::Stopped => Some(format!("; the update to {} has stopped", rollout.version)),
        RolloutState::Done => None,
    });
    let is_not_listening =
        |task: &TaskView| task.replica.as_ref().is_some_and(|each| each.state == Some(ReplicaState::Running));
    let not_listening = if tasks.iter().any(is_not_listening) { "; none has listened on its $PORT" } else { "" };
    let access = match (serving.public, serving.expose.join(", ")) {
        (false, _) if serving.share.is_empty() => "with a token".to_owned(),
        (false, _) => format!("with a token, shared with {}", serving.share.join(", ")),
        (true, exposed) if exposed.is_empty() => "public".to_owned(),
        (true, exposed) => format!("public, exposing {exposed}"),
    };
    let hand_over = match serving.can_continue {
        Some(true) => Some("replies are continued on another replica"),
        Some(false) => Some("its server cannot continue every reply, so some drain"),
        None => serving.no_hand_over.then_some("off"),
    };
    [
        ("access", Some(access)),
        ("ready", ready.or(Some("while it listens on $PORT".to_owned()))),
        ("drain", Some(serving.drain.clone())),
        ("hand-over", hand_over.map(str::to_owned)),
        ("caller limit", Some(serving.caller_limit.join(", ")).filter(|limits| !limits.is_empty())),
        ("max wait", Some(max_wait.clone())),
        ("demand", demand),
        ("spread", serving.spread.then(|| "its minimum, over as many nodes as have room".to_owned())),
        ("version", Some(format!("{version}{}", rollout.unwrap_or_default()))),
        ("replicas", Some(format!("{} ready{not_listening}", serving.ready_replicas))),
    ]
}

fn rank_row(task: &TaskView) -> Vec<String> {
    let exit =
        task.exit.as_ref().map(|exit| joined(exit.code.map(|code| code.to_string()).iter().chain(&exit.message), ": "));
    vec![
        task.index.to_string(),
        task.attempt.to_string(),
        task.tier.to_string(),
        task.state.to_string(),
        node_name(task),
        or_dash(Some(joined(&task.gpus, ","))),
        or_dash(task.port),
        or_dash(exit),
    ]
}

fn replica_row(task: &TaskView) -> Vec<String> {
    let is_first = is_first_rank(task);
    vec![
        task_number(task),
        task.attempt.to_string(),
        or_dash(task.replica.as_ref().map(|replica| replica.version)),
        task.tier.to_string(),
        replica_state(task),
        node_name(task),
        or_dash(Some(joined(&task.gpus, ","))),
        or_dash(task.port.filter(|_| is_first).map(|port| host_and_port(&task.address, port))),
        or_dash(task.replica.as_ref().filter(|each| is_first && each.state.is_some()).map(|each| each.requests)),
        or_dash(last_error(task)),
    ]
}

/// The task's rank in its replica, if that spans nodes.
pub fn replica_rank(task: &TaskView) -> Option<u32> {
    task.replica.as_ref()?.rank
}

/// Whether the task stands for its replica.
pub fn is_first_rank(task: &TaskView) -> bool {
    replica_rank(task).is_none_or(|rank| rank == 0)
}

/// The task's rank or its replica's number. `2.1` is rank 1 of replica 2.
pub fn task_number(task: &TaskView) -> String {
    replica_rank(task).map_or(task.index.to_string(), |rank| format!("{}.{rank}", task.index))
}

pub fn replica_state(task: &TaskView) -> String {
    task.replica.as_ref().and_then(|replica| replica.state).map_or(task.state.to_string(), |state| state.to_string())
}

pub fn last_error(task: &TaskView) -> Option<String> {
    task.replica.as_ref()?.last_error.clone()
}

pub fn node_name(task: &TaskView) -> String {
    format!("{}{}", task.node, if task.simulated { " (simulated)" } else { "" })
}
