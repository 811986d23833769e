//! Sending a signal to a job, or to one of its steps.

use anyhow::{Context, Result, ensure};
use neap_client::Client;
use neap_protocol::api::{ErrorCode, SignalRequest};
use neap_spec::program::SignalTarget;
use neap_spec::states::JobState;
use nix::sys::signal::Signal;

use crate::getopt::Parsed;
use crate::print;
use crate::queries::jobs::Job;
use crate::queries::states;

pub async fn send(client: &Client, parsed: &Parsed, job: &Job, step: Option<&str>, signal: Signal) -> Result<()> {
    // The waiting elements of an array, like the waiting jobs that a filter finds, are passed over.
    if job.state() == states::PENDING {
        let is_named = parsed.operands.iter().any(|word| *word == *job.label());
        ensure!(!is_named, "it is still waiting, so it has no process to signal");
        return Ok(());
    }
    let (to, step) = match step {
        Some("batch") => (SignalTarget::Command, None),
        Some(step) => (SignalTarget::Steps, Some(step.parse().ok().with_context(|| format!("it has no step {step}"))?)),
        None if parsed.has("full") => (SignalTarget::All, None),
        None if parsed.has("batch") => (SignalTarget::Command, None),
        None => (SignalTarget::Steps, None),
    };
    // Slurm's commands show a job as running a moment before its nodes report that it is.
    if job.row.state == JobState::Starting {
        let mut detail = client.job(job.row.id).await?;
        while detail.job.state == JobState::Starting {
            detail = client.next_change(&detail).await?;
        }
    }
    if parsed.has("verbose") {
        print::note(format_args!("Signal {} to job {}", signal as i32, job.label()));
    }
    match client.signal(job.row.id, &SignalRequest { signal: signal.to_string(), to, step }).await {
        Err(error) if error.code() == Some(ErrorCode::Conflict) && (to, step) == (SignalTarget::Steps, None) => {
            print::note(format_args!("{error}, so nothing got the signal; --batch sends it to the script"));
            Ok(())
        }
        sent => Ok(sent.map(drop)?),
    }
}
