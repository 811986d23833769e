//! Reaching the cluster from a command's synchronous entry point.

use anyhow::Result;
use neap_client::{Client, Config};

/// Returns a client for the cluster that `neap` itself would use.
pub fn client() -> Result<Client> {
    Ok(Client::new(Config::discover()?))
}

/// Runs `work` to its end on this thread.
pub fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let outcome = runtime.block_on(work);
    // A blocked read of standard input must not keep the process alive.
    runtime.shutdown_background();
    outcome
}
