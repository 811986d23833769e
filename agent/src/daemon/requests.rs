//! What the coordinator asks on a user's behalf: a task's output, or a step of a session.

use std::io;
use std::time::Duration;

use async_nats::{Client, Message};
use neap_protocol::codec;
use neap_protocol::session::{Reply, Request};
use neap_protocol::wire::{self, OUTPUT_WAIT, subject};
use neap_spec::ids::NodeName;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;

use crate::output;
use crate::store::Store;

/// Longer than a shim holds a reply, and shorter than the coordinator waits for one.
const SHIM_PATIENCE: Duration = OUTPUT_WAIT.saturating_add(Duration::from_secs(2));

/// In the background, since an answer may wait for news.
pub fn answer(nats: &Client, node: &NodeName, store: &Store, message: Message) {
    // NATS never checks where a requester sends its reply, and this must not become a way to publish elsewhere.
    let Some(inbox) = message.reply.filter(|inbox| inbox.starts_with(&subject::replies(node))) else { return };
    let (nats, store, is_for_output) = (nats.clone(), store.clone(), *message.subject == *subject::output(node));
    tokio::spawn(async move {
        let reply = match is_for_output {
            true => codec::encode(&output::answer(&store, &message.payload).await),
            false => match relay(&store, &message.payload).await {
                Some(reply) => codec::encode(&reply),
                None => return,
            },
        };
        // The requester times out, and asks again.
        let _ = nats.publish(inbox, reply.into()).await;
    });
}

/// `None` for trouble that may pass. A refusal would make the client give its session up.
async fn relay(store: &Store, payload: &[u8]) -> Option<Reply> {
    let task = match codec::decode_format::<Request>(payload, wire::FORMAT) {
        Ok(request) => request.task,
        Err(error) => return Some(Err(format!("cannot read the request: {error}"))),
    };
    let exchange = async {
        let (_folder, path) = store.socket(task)?;
        let (mut shim, mut reply) = (UnixStream::connect(path).await?, Vec::new());
        shim.write_all(payload).await?;
        shim.shutdown().await?;
        shim.read_to_end(&mut reply).await?;
        codec::decode::<Reply>(&reply).map_err(io::Error::other)
    };
    match tokio::time::timeout(SHIM_PATIENCE, exchange).await.ok()? {
        Ok(reply) => Some(reply),
        // A connection that breaks off is to a shim that is ending.
        Err(error) => {
            use io::ErrorKind::{BrokenPipe, ConnectionRefused, ConnectionReset, NotFound};
            let is_gone = matches!(error.kind(), NotFound | ConnectionRefused | ConnectionReset | BrokenPipe);
            (is_gone || !store.is_live(task)).then(|| Err("the task is not running".to_owned()))
        }
    }
}
