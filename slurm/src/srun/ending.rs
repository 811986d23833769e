//! What `srun` says when tasks fail, and the code with which it exits.

use std::io::ErrorKind;

use anyhow::{Result, bail};
use neap_client::step::{MpiFailure, Outcome, StopCause};
use neap_protocol::api::StepNode;
use neap_protocol::step::stream::ProcessExit;
use neap_spec::text::printable;
use nix::sys::signal::Signal;

use crate::print;

/// A shell's codes for a command that is missing or may not be run, and Slurm's, which are the numbers of the errors.
const CANNOT_START: [(i32, i32); 2] = [(127, nix::libc::ENOENT), (126, nix::libc::EACCES)];

fn code_of(exit: &ProcessExit) -> i32 {
    let translated = CANNOT_START.iter().find(|(shells, _)| exit.problem.is_some() && *shells == exit.code);
    translated.map_or(exit.code, |&(_, slurms)| slurms)
}

pub fn describe(exit: &ProcessExit, StepNode { node, .. }: &StepNode) -> Option<String> {
    let start = format!("srun: error: {node}: task {}: ", exit.rank);
    let ending = match exit.signal.map(Signal::try_from) {
        None if exit.code == 0 => return None,
        None => format!("Exited with exit code {}", code_of(exit)),
        Some(Ok(Signal::SIGINT | Signal::SIGPIPE)) => return None,
        Some(Ok(Signal::SIGKILL)) => "Killed".to_owned(),
        Some(Ok(Signal::SIGTERM)) => "Terminated".to_owned(),
        Some(Ok(Signal::SIGABRT)) => "Aborted".to_owned(),
        Some(Ok(Signal::SIGSEGV)) => "Segmentation fault".to_owned(),
        Some(Ok(Signal::SIGBUS)) => "Bus error".to_owned(),
        Some(Ok(other)) => format!("Killed by {other}"),
        Some(Err(_)) => format!("Killed by signal {}", exit.code - 128),
    };
    let problem = exit.problem.as_deref().map(|problem| format!("{start}{}\n", printable(problem)));
    Some(format!("{}{start}{ending}", problem.unwrap_or_default()))
}

/// The highest signal that killed a task, or else the highest code. A step that `srun` cut short never exits with 0,
/// unless it was told to stop.
pub fn exit_code(outcome: Outcome, step: &str) -> Result<u8> {
    let worst = outcome.exits.iter().map(|exit| (exit.signal.is_some(), code_of(exit))).max();
    let highest = worst.and_then(|(_, code)| code.try_into().ok()).unwrap_or(1);
    match outcome.stopped {
        None | Some(StopCause::Signal(_)) => return Ok(highest),
        Some(StopCause::Failure) => print::note(format_args!("Terminating StepId={step}")),
        Some(StopCause::WaitOver) => print::error(format_args!("STEP {step} CANCELLED, since --wait is over")),
        Some(StopCause::TimeLimit) => print::error(format_args!("*** STEP {step} CANCELLED DUE TO TIME LIMIT ***")),
        Some(StopCause::Output(error)) if error.kind() == ErrorKind::BrokenPipe => {
            return Ok(128 + Signal::SIGPIPE as u8);
        }
        Some(StopCause::Output(error)) => bail!("cannot write the output of step {step}: {error}"),
        Some(StopCause::NodeLost(problem)) => bail!(problem),
        Some(StopCause::Mpi(MpiFailure::Unwanted)) => {
            bail!("--mpi=none would make each task of this MPI program a world of one; use --mpi=pmi2, or -n1")
        }
        Some(StopCause::Mpi(failure @ MpiFailure::Aborted { code, .. })) => {
            print::error(failure);
            return Ok((code as u8).max(1));
        }
        Some(StopCause::Mpi(failure @ MpiFailure::Left(_))) => print::error(failure),
        Some(StopCause::Mpi(failure)) => bail!(failure),
    }
    Ok(highest.max(1))
}
