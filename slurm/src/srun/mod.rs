//! `srun`: starts a step in a job, and makes the job first if there is none.

mod binding;
mod distribution;
mod ending;
mod environment;
mod launch;
mod layout;
mod mpi;
mod multi_prog;
mod own_job;
mod site;
mod streams;

use std::ffi::OsString;
use std::future::pending;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use launch::Plan;
use neap_client::step::Step;
use neap_client::{Client, job_path};
use neap_protocol::api::{JobDetail, StepRequest};
use nix::sys::signal::Signal;

use crate::allocation::Busy;
use crate::getopt::{Given, Parsed};
use crate::job::open_mpi;
use crate::options::{Command, Options, Source, is_about_usage, refused_usage};
use crate::units::parse_count;
use crate::{cluster, print};

/// The options that a job's variables repeat, and that say nothing about any other job.
#[rustfmt::skip]
const OF_THE_CALLERS_JOB: [&str; 11] = [
    "nodes", "ntasks", "ntasks-per-node", "ntasks-per-gpu", "cpus-per-gpu", "gpus", "gpus-per-node", "gpus-per-task",
    "gpu-bind", "distribution", "overcommit",
];

/// How the step's job relates to the caller.
#[derive(Clone, Copy, PartialEq)]
enum Origin {
    /// The caller has the job's variables.
    Inside,
    /// `--jobid` names it.
    Joined,
    /// `srun` made it for this step.
    Own,
}

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let chosen_code = |name| std::env::var(name).ok()?.parse::<u8>().ok();
    let parsed = match Command::Srun.read(open_mpi::translate(words)) {
        Ok(parsed) => parsed,
        Err(error) => return Ok(refused_usage(&error)),
    };
    run(parsed).map(ExitCode::from).or_else(|error| {
        let code = if error.is::<Busy>() { chosen_code("SLURM_EXIT_IMMEDIATE") } else { None };
        let usual = if is_about_usage(&error) { refused_usage(&error) } else { print::failure(&error) };
        Ok(code.or(chosen_code("SLURM_EXIT_ERROR")).map_or(usual, ExitCode::from))
    })
}

fn run(parsed: Parsed) -> Result<u8> {
    let mut options = Options::new(Command::Srun).with_invocation(parsed)?;
    if options.text("mpi").is_some_and(|mpi| mpi == "list") {
        return print::line(mpi::LIST).map(|()| 0);
    }
    ensure!(!options.operands.is_empty(), "No command given to execute; see `srun --help`");
    options.refuse("uid", "only a job's own user may start its steps; use sudo -u")?;
    add_host_file(&mut options)?;
    let client = cluster::client()?;
    let Some(job) = options.text("jobid") else { return cluster::block_on(own_job::run(&client, &options)) };
    options.refuse("test-only", "it checks a new job, and this step has one; unset SLURM_JOB_ID")?;
    cluster::block_on(async {
        let detail: JobDetail = client.get_through_outages(&job_path(&job)).await.with_context(|| {
            format!("Unable to confirm allocation for job {job:.40}, which --jobid or SLURM_JOB_ID names")
        })?;
        let callers = ["SLURM_JOB_ID", "SLURM_JOBID"].into_iter().find_map(|name| std::env::var(name).ok());
        let origin = if callers == Some(detail.job.id.to_string()) { Origin::Inside } else { Origin::Joined };
        for name in OF_THE_CALLERS_JOB {
            if origin == Origin::Joined && callers.is_some() && !options.is_on_command_line(name) {
                options.forget(name);
            }
        }
        in_job(&client, &options, &detail, origin, pending()).await
    })
}

/// `SLURM_HOSTFILE` stands for `--nodelist=FILE --distribution=arbitrary`.
fn add_host_file(options: &mut Options) -> Result<()> {
    const VARIABLE: &str = "SLURM_HOSTFILE";
    let Some(file) = std::env::var_os(VARIABLE).filter(|file| !file.is_empty()) else { return Ok(()) };
    if !options.has("nodelist") && !options.has("nodefile") {
        for (name, value) in [("nodefile", file), ("distribution", "arbitrary".into())] {
            options.add(Source::Variable(VARIABLE.to_owned()), Given { name, value: Some(value) })?;
        }
    }
    Ok(())
}

/// `interrupted` ends the wait for room.
async fn in_job(
    client: &Client,
    options: &Options,
    detail: &JobDetail,
    origin: Origin,
    interrupted: impl Future<Output = Signal>,
) -> Result<u8> {
    let plan = Plan::new(options, detail, origin)?;
    let refusal = || format!("Unable to create step for job {}", detail.job.id);
    if origin != Origin::Own {
        site::check(client, options, detail, &plan.layout).await.with_context(refusal)?;
    }
    let seconds = |text: &str| if text.is_empty() { Ok(0) } else { parse_count(text) };
    let patience = options.parsed("immediate", seconds)?.filter(|_| origin != Origin::Own);
    let deadline = patience.map(|seconds| Instant::now() + Duration::from_secs(seconds.into()));
    let (id, mut has_waited) = (detail.job.id, false);
    let keeps_waiting = || {
        let goes_on = deadline.is_none_or(|deadline| Instant::now() < deadline);
        if goes_on && !std::mem::replace(&mut has_waited, true) {
            print::note(format_args!("Job {id} step creation temporarily disabled, retrying ({Busy})"));
            if let (Origin::Inside, Ok(outer)) = (origin, std::env::var("SLURM_STEP_ID")) {
                print::note(format_args!("step {outer}, in which this runs, may have what it needs; add --overlap"));
            }
        }
        goes_on
    };
    let request = StepRequest { immediate: patience == Some(0), ..plan.request(launch::name(options, origin))? };
    let step = tokio::select! {
        step = Step::start(client, id, request, keeps_waiting) => step.with_context(refusal)?,
        signal = interrupted => bail!("the wait for the step was ended by {signal}"),
    };
    let step = step.ok_or_else(|| anyhow!(Busy)).with_context(refusal)?;
    if has_waited {
        print::note(format_args!("Step created for job {id}"));
    }
    let name = format!("{id}.{}", step.id);
    let outcome = match plan.launches(&step) {
        Ok((launches, run_options)) => step.run(launches, run_options).await?,
        Err(error) => {
            step.give_up().await;
            return Err(error);
        }
    };
    ending::exit_code(outcome, &name)
}
