//! `salloc`: gets nodes, and runs a command here whose `srun` uses them.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Write};
use std::os::unix::process::ExitStatusExt;
use std::path::{self, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};
use neap_client::console::StopSignals;
use neap_client::{Allocation, caller};
use neap_spec::environment::value_of;
use neap_spec::text::OsText;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use crate::options::{Command, Options, refused_usage};
use crate::units::parse_signal;
use crate::{allocation, cluster, job, print, variables};

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let parsed = match Command::Salloc.read(words) {
        Ok(parsed) => parsed,
        Err(error) => return Ok(refused_usage(&error)),
    };
    let options = Options::new(Command::Salloc).with_invocation(parsed)?;
    let by_default = if io::stdin().is_terminal() { Signal::SIGHUP } else { Signal::SIGTERM };
    let on_revocation =
        options.parsed("kill-command", |text| if text.is_empty() { Ok(by_default) } else { parse_signal(text) })?;
    let request = allocation::request(&options, if options.has("no-shell") { "no-shell" } else { "interactive" })?;
    let (mut command, client) = (command(&options)?, cluster::client()?);
    cluster::block_on(async {
        // Before submitting, so that no Ctrl-C can leave a job behind.
        let mut signals = StopSignals::listen_with(&[Signal::SIGQUIT])?;
        let allocation = allocation::acquire(&client, &options, request, &mut signals).await?;
        let id = allocation.detail.job.id;
        print::note(format_args!("Granted job allocation {id}"));
        if options.has("bell") && !options.has("no-bell") && io::stdout().is_terminal() {
            let _ = io::stdout().write_all(b"\x07").and_then(|()| io::stdout().flush());
        }
        if options.has("no-shell") {
            return Ok(ExitCode::SUCCESS);
        }
        command.envs(variables::of_job(&allocation.detail));
        let outcome = run(command, &allocation, &mut signals, on_revocation).await;
        print::note(format_args!("Relinquishing job allocation {id}"));
        let released = allocation.release(*outcome.as_ref().unwrap_or(&1)).await;
        if let Err(error) = released {
            print::error(format_args!("job {id} may still have its nodes: {error}; end it with `scancel {id}`"));
        }
        outcome.map(Into::into)
    })
}

/// The user's command or shell, with every variable that is known before the job runs.
fn command(options: &Options) -> Result<tokio::process::Command> {
    let shell = [std::env::var_os("SHELL").filter(|shell| !shell.is_empty()).unwrap_or("/bin/sh".into())];
    let words = if options.operands.is_empty() { &shell[..] } else { &options.operands };
    let mut inherited = caller::environment().environment;
    job::leave(&mut inherited);
    let mut command = tokio::process::Command::new(&words[0]);
    command
        .args(&words[1..])
        .env_clear()
        .envs(inherited.iter().map(|(name, value)| (name.as_os_str(), value.as_os_str())));
    command.envs(variables::of_options(options)?).envs(path_with_commands(&inherited).map(|path| ("PATH", path)));
    if let Some(folder) = own_folder() {
        command.envs(job::open_mpi::variables(&folder, |name| value_of(&inherited, &name.into()).is_some()));
    }
    if let Some(directory) = options.value("chdir") {
        command.current_dir(directory);
    }
    Ok(command)
}

/// The folder of the link by which `salloc` was called.
fn own_folder() -> Option<PathBuf> {
    let called = PathBuf::from(std::env::args_os().next()?);
    match called.components().count() {
        1 => std::env::split_paths(&std::env::var_os("PATH")?).find(|folder| folder.join(&called).exists()),
        _ => path::absolute(called.parent()?).ok(),
    }
}

/// If the folder of `salloc` is not on `PATH`, the command would miss `srun`, or find Slurm's own.
fn path_with_commands(inherited: &[(OsText, OsText)]) -> Option<OsString> {
    let own = own_folder()?;
    let path = Vec::from_iter(std::env::split_paths(value_of(inherited, &"PATH".into())?.as_os_str()));
    (!path.contains(&own)).then(|| std::env::join_paths([own].into_iter().chain(path)).ok())?
}

/// Runs the command to its end, even if the allocation ends first, and returns its exit code.
async fn run(
    mut command: tokio::process::Command,
    allocation: &Allocation<'_>,
    signals: &mut StopSignals,
    on_revocation: Option<Signal>,
) -> Result<u8> {
    let name = command.as_std().get_program().to_owned();
    let mut child = command.spawn().with_context(|| format!("Unable to run command \"{}\"", name.display()))?;
    let pid = child.id().map(|pid| Pid::from_raw(pid.cast_signed()));
    let send = |signal: Signal| pid.iter().for_each(|&pid| _ = kill(pid, signal));
    let (mut kept, mut is_kept) = (std::pin::pin!(allocation.keep()), true);
    let status = loop {
        tokio::select! {
            status = child.wait() => break status?,
            revoked = &mut kept, if is_kept => {
                is_kept = false;
                let id = allocation.detail.job.id;
                match revoked.map(|job| job.message) {
                    Ok(Some(reason)) => print::note(format_args!("Job allocation {id} has been revoked: {reason}")),
                    Ok(None) => print::note(format_args!("Job allocation {id} has been revoked.")),
                    Err(error) => print::error(format_args!("cannot keep job {id}, which will end: {error}")),
                }
                on_revocation.into_iter().for_each(send);
            }
            signal = signals.next() => {
                // A terminal has sent its own signals to the command too.
                if !(io::stdin().is_terminal() && [Signal::SIGINT, Signal::SIGQUIT].contains(&signal)) {
                    send(signal);
                }
            }
        }
    };
    Ok(status.code().or(status.signal().map(|signal| 128 + signal)).and_then(|code| code.try_into().ok()).unwrap_or(1))
}
