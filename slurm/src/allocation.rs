//! Getting nodes for `salloc`, and for `srun` outside a job, with the messages that Slurm prints meanwhile.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use neap_client::console::StopSignals;
use neap_client::{Allocation, Client, caller};
use neap_protocol::api::JobView;
use neap_spec::program::SignalTarget;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use tokio::time::sleep;

use crate::options::Options;
use crate::units::parse_count;
use crate::{job, print};

const FAILURE: &str = "Unable to allocate resources";
/// Every job is queued for a moment, which is not worth a message.
const PATIENCE: Duration = Duration::from_millis(500);

/// Why `--immediate` gave up.
#[derive(Debug)]
pub struct Busy;

impl std::fmt::Display for Busy {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Requested nodes are busy")
    }
}

/// The request for an allocation, which is called `name` unless the options name it.
pub fn request(options: &Options, name: &str) -> Result<JobRequest> {
    let mut request = options.request()?;
    request.name.get_or_insert_with(|| name.to_owned());
    request.signal_to = request.signal.is_some().then_some(SignalTarget::Steps);
    request.directory = options.value("chdir").map(|path| path.to_owned().into());
    // That user can read the job's variables.
    request.clean_env = request.user.is_some().then_some(true);
    let mut inherited = caller::environment();
    job::leave(&mut inherited.environment);
    caller::pass_on(inherited, request)
}

/// Submits the request, and waits until it runs. If a signal or `--immediate` ends the wait, the job is cancelled.
pub async fn acquire<'a>(
    client: &'a Client,
    options: &Options,
    mut request: JobRequest,
    signals: &mut StopSignals,
) -> Result<Allocation<'a>> {
    crate::cluster::drop_unreal_queue(client, &mut request.queue).await?;
    let limit = options.parsed("immediate", |text| if text.is_empty() { Ok(1) } else { parse_count(text) })?;
    let submitted = match options.has("no-shell") {
        true => Allocation::submit_detached(client, request).await,
        false => Allocation::submit(client, request).await,
    };
    let mut allocation = submitted.context(FAILURE)?;
    let (id, mut has_waited) = (allocation.detail.job.id, false);
    let is_waiting = async || client.job(id).await.is_ok_and(|detail| is_pending(&detail.job));
    let watch = async {
        sleep(PATIENCE).await;
        if is_waiting().await {
            has_waited = true;
            print::note(format_args!("job {id} queued and waiting for resources"));
        }
        if let Some(seconds) = limit {
            sleep(Duration::from_secs(seconds.into()).saturating_sub(PATIENCE)).await;
            if is_waiting().await {
                return;
            }
        }
        std::future::pending().await
    };
    let outcome = tokio::select! {
        runs = allocation.wait(|_| {}) => runs.map_err(anyhow::Error::from),
        () = watch => Err(anyhow!(Busy)),
        signal = signals.next() => Err(anyhow!("the wait was ended by {signal}")),
    };
    match outcome {
        Ok(true) => {
            if has_waited {
                print::note(format_args!("job {id} has been allocated resources"));
            }
            Ok(allocation)
        }
        Ok(false) => {
            let JobView { state, message, .. } = allocation.detail.job;
            Err(anyhow!("job {id} has been revoked: {}", message.unwrap_or_else(|| state.to_string())).context(FAILURE))
        }
        Err(error) => {
            allocation
                .cancel()
                .await
                .with_context(|| format!("job {id} may still start; end it with `scancel {id}`"))?;
            print::note(format_args!("Job allocation {id} has been revoked."));
            Err(error.context(FAILURE))
        }
    }
}

fn is_pending(job: &JobView) -> bool {
    matches!(job.state, JobState::Held | JobState::Queued | JobState::Paused)
}
