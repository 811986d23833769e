//! Reaching the cluster from a command's synchronous entry point.

use anyhow::Result;
use neap_client::{Client, Config};
use neap_protocol::api::QueueView;

use crate::NO_QUEUE;

/// Returns a client for the cluster that `neap` itself would use.
pub fn client() -> Result<Client> {
    Ok(Client::new(Config::discover()?))
}

/// Takes the partition that is shown for jobs in no queue to mean none, unless the policy has a queue of that name.
/// Returns whether it did.
pub async fn drop_unreal_queue(client: &Client, queue: &mut Option<String>) -> Result<bool> {
    let is_unreal = queue.as_deref() == Some(NO_QUEUE)
        && client.get::<Vec<QueueView>>("/v1/queues").await?.iter().all(|queue| queue.name != NO_QUEUE);
    Ok(queue.take_if(|_| is_unreal).is_some())
}

/// Runs `work` to its end on this thread.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A blocked read of standard input must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
