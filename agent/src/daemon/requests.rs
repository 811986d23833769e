//! Answers the requests that the coordinator forwards from users: for a task's output, or for its shim.

use std::io;
use std::time::Duration;

use async_nats::{Client, Message};
use neap_protocol::codec;
use neap_protocol::wire::{self, OUTPUT_WAIT, subject};
use neap_spec::ids::{NodeName, TaskId};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::output;
use crate::store::Store;

/// Longer than a shim may delay a reply, and shorter than the coordinator's timeout.
const SHIM_TIMEOUT: Duration = OUTPUT_WAIT.saturating_add(Duration::from_secs(2));

/// Answers in the background, since a reply may wait for new output.
pub fn answer(nats: &Client, node: &NodeName, store: &Store, message: Message) {
    // NATS does not check the reply subject, so a request could otherwise make this node publish elsewhere.
    let Some(inbox) = message.reply.filter(|inbox| inbox.starts_with(&subject::replies(node))) else { return };
    let (nats, store, is_for_output) = (nats.clone(), store.clone(), *message.subject == *subject::output(node));
    tokio::spawn(async move {
        let reply = match is_for_output {
            true => codec::encode(&output::answer(&store, &message.payload).await),
            false => match relay(&store, &message.payload).await {
                Some(reply) => reply,
                None => return,
            },
        };
        // If this fails, the requester times out and asks again.
        let _ = nats.publish(inbox, reply.into()).await;
    });
}

/// Passes a request to its task's shim, and returns the reply. Returns `None` on a transient failure, so that the client
/// retries; an error would end its session.
async fn relay(store: &Store, payload: &[u8]) -> Option<Vec<u8>> {
    #[derive(serde::Deserialize)]
    struct Addressed {
        task: TaskId,
    }
    let failure = |problem: String| codec::encode(&Err::<(), _>(problem));
    let task = match codec::decode_format::<Addressed>(payload, wire::FORMAT) {
        Ok(request) => request.task,
        Err(error) => return Some(failure(format!("cannot read the request: {error}"))),
    };
    let exchange = async {
        let (_folder, path) = store.socket(task)?;
        let (mut shim, mut reply) = (UnixStream::connect(path).await?, Vec::new());
        shim.write_all(payload).await?;
        shim.shutdown().await?;
        shim.read_to_end(&mut reply).await?;
        codec::decode::<serde::de::IgnoredAny>(&reply).map(|_| reply).map_err(io::Error::other)
    };
    match tokio::time::timeout(SHIM_TIMEOUT, exchange).await.ok()? {
        Ok(reply) => Some(reply),
        // A broken connection means that the shim is exiting.
        Err(error) => {
            use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
            let is_gone = matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe);
            (is_gone || !store.is_live(task)).then(|| failure("the task is not running".to_owned()))
        }
    }
}
