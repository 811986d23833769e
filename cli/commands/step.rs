//! `step` and `signal`.

use std::process::ExitCode;

use anyhow::{Context as _, Result, bail};
use neap_client::console::terminal;
use neap_client::job_path;
use neap_client::step::{FOR_TORCHRUN, RunOptions, Step, StopCause, inherited_launch};
use neap_protocol::api::{JobDetail, Share, SignalRequest, StepNode, StepRequest, TaskView};
use neap_protocol::step::stream::{Input, Launch, Process, ProcessExit};
use neap_spec::ids::{MAX_NAME_LENGTH, NodeName};
use neap_spec::image::ImageOptions;
use neap_spec::program::SignalTarget;
use neap_spec::states::JobState;
use neap_spec::text::{OsText, printable};
use neap_spec::units::parse_duration;
use nix::sys::signal::Signal;

use super::Context;
use super::progress::ProgressReporter;
use super::submit::as_if_killed_by;
use crate::args::{SignalOptions, StepOptions};
use crate::print;

pub async fn signal(context: &Context, SignalOptions { job, signal, to, step }: SignalOptions) -> Result<()> {
    let to = to.unwrap_or(if step.is_some() { SignalTarget::Steps } else { SignalTarget::Handlers });
    let view = context.client.signal(&job.job, &SignalRequest { signal: signal.clone(), to, step }).await?;
    context.confirm(&view, &format!("sent {signal} to job {}", view.label()))
}

pub async fn run(context: &Context, options: StepOptions) -> Result<ExitCode> {
    let job = options.job.clone().or_else(|| std::env::var("NEAP_JOB_ID").ok());
    let job = job.context("this command is not running in a job; name one with --job")?;
    let (detail, inherited) = (until_started(context, &job).await?, inherited_launch()?);
    let tasks: Vec<&TaskView> = detail.tasks.iter().filter(|task| task.exit.is_none()).collect();
    let mut has_said = false;
    let keeps_waiting = || {
        if !std::mem::replace(&mut has_said, true) {
            print::note("waiting for cores or GPUs that other steps have; --overlap would share them");
        }
        true
    };
    let step = Step::start(&context.client, detail.job.id, request(&options, &tasks)?, keeps_waiting).await?;
    let step = step.context("the step was not started")?;
    let launches = (0..step.nodes.len()).map(|at| launch(&options, &inherited, &step, at, &tasks)).collect();
    let run_options = RunOptions {
        label: options.label.then(|| Box::new(|rank| format!("[process {rank}] ")) as Box<_>),
        stops_on_failure: !options.keep_going,
        time_limit: options.time.as_deref().map(parse_duration).transpose().map_err(anyhow::Error::msg)?,
        describe_exit: Box::new(describe_exit),
        ..RunOptions::default()
    };
    let outcome = step.run(launches, run_options).await?;
    let code = outcome.exit_code();
    match outcome.stopped {
        Some(StopCause::Output(error)) if error.kind() == std::io::ErrorKind::BrokenPipe => {
            Ok(as_if_killed_by(Signal::SIGPIPE))
        }
        Some(StopCause::Output(error)) => bail!("cannot write the step's output: {error}"),
        Some(StopCause::NodeLost(problem)) => bail!(problem),
        Some(StopCause::Mpi(failure)) => bail!(failure),
        Some(StopCause::TimeLimit) => {
            print::note("the step reached its time limit");
            Ok(code.max(1).into())
        }
        // The processes that were stopped would hide the code of the one that failed.
        Some(StopCause::Failure) => {
            let first = outcome.exits.iter().find_map(|exit| u8::try_from(exit.code).ok().filter(|&code| code != 0));
            Ok(first.unwrap_or(code).into())
        }
        _ => Ok(code.into()),
    }
}

async fn until_started(context: &Context, job: &str) -> Result<JobDetail> {
    let mut detail: JobDetail = context.client.get_through_outages(&job_path(job)).await?;
    let mut reporter = ProgressReporter::default();
    while matches!(detail.job.state, JobState::Held | JobState::Queued | JobState::Starting)
        && detail.job.array.is_none()
    {
        reporter.report(context, &detail.job).await;
        detail = context.client.next_change(&detail).await?;
    }
    Ok(detail)
}

fn request(options: &StepOptions, tasks: &[&TaskView]) -> Result<StepRequest> {
    let required: Vec<NodeName> = options
        .on_nodes
        .iter()
        .cloned()
        .map(NodeName::try_from)
        .collect::<Result<_, _>>()
        .map_err(anyhow::Error::msg)?;
    let count = options.nodes.map_or(if required.is_empty() { tasks.len() } else { required.len() }, |n| n as usize);
    let (processes, has) = (options.processes, tasks.len());
    if count > has && has > 0 {
        bail!("the step asks for {count} nodes, and the job has {has}; ask for fewer");
    }
    let all_gpus = tasks.iter().map(|task| task.gpus.len() as u32).min().unwrap_or(0);
    let share = Share {
        processes,
        cores: options.cores.unwrap_or(0).saturating_mul(processes),
        gpus: options.gpus.map_or(all_gpus, |each| each.saturating_mul(processes)),
    };
    let program = options.command[0].to_string_lossy();
    let name = || printable(program.rsplit('/').next().unwrap_or_default()).chars().take(MAX_NAME_LENGTH).collect();
    Ok(StepRequest {
        name: options.name.clone().unwrap_or_else(name),
        shares: vec![share; count.min(has)],
        required,
        overlap: options.overlap,
        image: options.image.clone().map(|reference| ImageOptions {
            reference,
            mounts: options.mount.clone(),
            workdir: None,
        }),
        ..StepRequest::default()
    })
}

/// The processes of the step's node number `at`.
fn launch(options: &StepOptions, inherited: &Launch, step: &Step, at: usize, tasks: &[&TaskView]) -> Launch {
    let (each, nodes, node) = (options.processes, step.nodes.len() as u32, &step.nodes[at]);
    let mut common = vec![("NEAP_STEP", step.id.to_string()), ("NEAP_PROCESSES", (each * nodes).to_string())];
    // The job has a port reserved on its first node only.
    let master = tasks.iter().find(|task| task.index == 0 && step.nodes[0].rank == 0 && each == 1);
    if let Some(TaskView { address, port: Some(port), .. }) = master {
        let (at, gpus) = (at.to_string(), node.gpus.len().max(1).to_string());
        let values = [at.clone(), nodes.to_string(), at, gpus, address.clone(), port.to_string()];
        common.extend(FOR_TORCHRUN.into_iter().zip(values));
    }
    let process = |local: u32| {
        let rank = at as u32 * each + local;
        let own = [("NEAP_PROCESS", rank.to_string()), ("NEAP_LOCAL_PROCESS", local.to_string())];
        Process {
            rank,
            command: options.command.iter().cloned().map(OsText::from).collect(),
            variables: common.iter().chain(&own).map(|(name, value)| ((*name).into(), value.as_str().into())).collect(),
            gpus: options.gpus.map(|count| (local * count..(local + 1) * count).collect()),
            input: if rank == 0 { Input::Client } else { Input::None },
            terminal: (options.pty && rank == 0).then(terminal::window),
            ..Process::default()
        }
    };
    let mut launch = Launch { processes: (0..each).map(process).collect(), ..inherited.clone() };
    launch.environment.retain(|(name, _)| !FOR_TORCHRUN.contains(&&*name.lossy()));
    launch
}

fn describe_exit(exit: &ProcessExit, StepNode { node, .. }: &StepNode) -> Option<String> {
    let signal = exit.signal.and_then(|signal| Signal::try_from(signal).ok());
    let ending = match (&exit.problem, signal) {
        (Some(problem), _) => printable(problem),
        (None, Some(signal)) => format!("killed by {signal}"),
        (None, None) => format!("exited with code {}", exit.code),
    };
    (exit.code != 0).then(|| format!("neap: process {}, on {node}: {ending}", exit.rank))
}
