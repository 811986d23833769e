//! The one binary: the services, `neap up`, and the client's commands.

mod args;
mod commands;
mod files;
mod job_request;
mod logging;
mod login_node;
mod nats_server;
mod packaged;
mod print;
mod replay;
mod setup;
mod simulation;
mod table;
mod up;

use std::process::ExitCode;

use anyhow::Result;
use args::{Args, Command};
use logging::Logging;
use neap_files::text_file;
use neap_service::supervision::supervised;
use neap_spec::ids::TaskId;

const EXIT_UNREACHABLE: u8 = 3;

fn main() -> ExitCode {
    if let Some(code) = neap_slurm::run_as_named() {
        return code;
    }
    match run_shim().or_else(run_prober).unwrap_or_else(|| run(Args::read())) {
        Ok(code) => code,
        Err(error) if print::is_closed_pipe(&error) => ExitCode::SUCCESS,
        Err(error) => {
            print::error(&error);
            match error.downcast_ref() {
                Some(neap_client::Error::Unreachable(_)) => EXIT_UNREACHABLE.into(),
                _ => ExitCode::FAILURE,
            }
        }
    }
}

/// Runs `neap shim STATE_DIR [TASK]`. It bypasses clap, since building the parser would delay every job's start.
fn run_shim() -> Option<Result<ExitCode>> {
    let mut words = std::env::args_os().skip(1);
    let state_dir = words.next().filter(|verb| verb == "shim").and_then(|_| words.next())?;
    let task = words.next().map(|task| task.to_string_lossy().parse().map(TaskId)).transpose().ok()?;
    Some(neap_agent::shim::run(state_dir.into(), task, neap_slurm::job::stop_message).map(|()| ExitCode::SUCCESS))
}

/// Runs the GPU prober, a child process that only the agent starts.
fn run_prober() -> Option<Result<ExitCode>> {
    std::env::args_os().nth(1).filter(|verb| verb == neap_agent::PROBER_VERB)?;
    Some(neap_agent::run_prober().map(|()| ExitCode::SUCCESS).map_err(Into::into))
}

fn run(Args { json, command }: Args) -> Result<ExitCode> {
    let single_thread = || tokio::runtime::Builder::new_current_thread().enable_all().build();
    match command {
        Command::Packaged(command) => packaged::run(command)?,
        Command::Login { url } => single_thread()?.block_on(commands::tokens::login(url, json))?,
        Command::Setup(command) => return single_thread()?.block_on(setup::run(command, json)),
        Command::Replay(options) => replay::run(&options, json)?,
        Command::Decode => commands::decode::run()?,
        Command::Up(options) => single_thread()?.block_on(up::run(options))?,
        Command::Restore(options) => {
            return Logging::default().around(|| single_thread()?.block_on(commands::backup::restore(options, json)));
        }
        Command::Coordinator { config, log } => {
            let runtime = tokio::runtime::Runtime::new()?;
            return log.around(|| runtime.block_on(supervised(neap_coordinator::run(text_file::read_toml(&config)?))));
        }
        Command::Agent { config, log } => {
            let dialect = neap_agent::Dialect { install: neap_slurm::job::install, adapt: neap_slurm::job::adapt };
            let run = |config| supervised(neap_agent::run(config, dialect));
            return log.around(|| single_thread()?.block_on(run(text_file::read_toml(&config)?)));
        }
        Command::Gateway { config, log } => {
            return log
                .around(|| single_thread()?.block_on(supervised(neap_gateway::run(text_file::read_toml(&config)?))));
        }
        Command::LoginNode { config, log } => {
            return log.around(|| single_thread()?.block_on(login_node::run(text_file::read_toml(&config)?)));
        }
        Command::Client(command) => {
            let runtime = single_thread()?;
            let outcome = runtime.block_on(commands::run(*command, json));
            // A write to a stalled reader must not keep the process alive.
            runtime.shutdown_background();
            return outcome;
        }
    }
    Ok(ExitCode::SUCCESS)
}
