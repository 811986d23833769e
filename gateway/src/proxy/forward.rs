//! Sends a request to a replica, and relays its reply.

use std::error::Error;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::header::{self, HeaderValue};
use hyper::upgrade::OnUpgrade;
use hyper::{Request, Response, StatusCode, Version};
use hyper_util::rt::TokioIo;
use tokio::time::{Instant, sleep, sleep_until};

use super::bodies::{Relayed, Reply, Upload};
use super::headers;
use super::refusal::Refusal;
use crate::Gateway;
use crate::server::Client;
use crate::table::{Connection, InFlight, Listing, Model};

/// A request is retried on another replica at once this many times. After that it queues, with pauses.
const MAX_IMMEDIATE_RETRIES: u32 = 8;
/// Other ready replicas are still tried for this long after `max_wait` has passed.
const RETRY_GRACE: Duration = Duration::from_secs(3);
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// How a request was routed to its model.
#[derive(Clone, Copy)]
pub struct Routing {
    /// Whether its path started with the model's name.
    pub is_by_name: bool,
    /// Whether a caller other than the owner asks for a route that is neither inference nor exposed.
    pub is_forbidden_on_model_servers: bool,
}

pub async fn forward(
    client: &Arc<Client>,
    model: &Model,
    routing: Routing,
    mut request: Request<Box<Upload>>,
) -> Result<Response<Reply>, Refusal> {
    let prefix = model.prefix.as_ref().filter(|_| routing.is_by_name);
    let websocket = request.extensions_mut().remove::<OnUpgrade>().filter(|_| headers::is_websocket(request.headers()));
    headers::prepare_request(request.headers_mut(), client, prefix);
    *request.version_mut() = Version::HTTP_11;
    // A copy, since a clone would keep the whole buffer that the head was read into.
    let host = HeaderValue::from_bytes(request.headers()[header::HOST].as_bytes()).expect("it was a header's value");

    let (mut response, connection, in_flight) = deliver(client, model, routing, request).await?;
    *response.version_mut() = Version::HTTP_11;
    headers::prepare_reply(response.headers_mut(), &host, prefix);
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        // llama-server closes a connection after a stream of events, without saying that it will.
        let is_reusable = !headers::is_event_stream(response.headers());
        return Ok(response.map(|body| Either::Right(Relayed::new(body, connection, is_reusable, in_flight))));
    }
    let unasked = || Refusal::Unanswered(model.name.clone(), "it switched protocols unasked".to_owned());
    let ends = (websocket.ok_or_else(unasked)?, hyper::upgrade::on(&mut response));
    tokio::spawn(tunnel(ends, (client.clone(), connection, in_flight)));
    headers::ask_for_websocket(response.headers_mut());
    Ok(response.map(|_| Either::Left(Full::default())))
}

/// Tries replicas until one has begun to receive the request. After that, it cannot be retried.
async fn deliver(
    client: &Client,
    model: &Model,
    routing: Routing,
    mut request: Request<Box<Upload>>,
) -> Result<(Response<Incoming>, Connection, InFlight), Refusal> {
    let (mut failures, mut deadline) = (0, None);
    loop {
        let is_in_time = deadline.is_none_or(|deadline| Instant::now() < deadline + RETRY_GRACE);
        let in_flight = match (failures < MAX_IMMEDIATE_RETRIES && is_in_time).then(|| model.choose()).flatten() {
            Some(in_flight) => in_flight,
            None => {
                let deadline = *deadline.get_or_insert_with(|| Instant::now() + model.max_wait());
                Box::pin(wait(&client.gateway, model, deadline, failures > 0)).await?
            }
        };
        let (credentials, thread) = (&client.gateway.credentials, client.thread);
        // The replica that would get the request is the one asked, since replicas differ during a rollout.
        let allowed = match routing.is_forbidden_on_model_servers {
            false => Ok(()),
            true => match Box::pin(in_flight.listing(credentials, thread)).await {
                Ok(Listing::Models) => return Err(Refusal::NotExposed(model.name.clone())),
                Ok(Listing::Unknown(why)) => return Err(Refusal::ListingUnknown(model.name.clone(), why)),
                Ok(Listing::NoModels) => Ok(()),
                Err(error) => Err(error),
            },
        };
        let connection = match allowed.map(|()| in_flight.idle_connection(thread)).transpose() {
            Some(found) => found,
            None => Box::pin(in_flight.connect(credentials, thread)).await,
        };
        match connection {
            Ok(mut connection) => match connection.sender.try_send_request(request).await {
                Ok(response) => return Ok((response, connection, in_flight)),
                Err(mut error) => {
                    request = error.take_message().ok_or_else(|| refusal_for(model, &error.into_error()))?
                }
            },
            Err(error) => {
                if model.note_unreachable(in_flight.task(), &error) {
                    tracing::warn!("cannot reach the replica of {} at {}: {error}", model.name, in_flight.address());
                }
            }
        }
        failures += 1;
        deadline.get_or_insert_with(|| Instant::now() + model.max_wait());
    }
}

async fn wait(gateway: &Gateway, model: &Model, deadline: Instant, is_retry: bool) -> Result<InFlight, Refusal> {
    let (name, max_length) = (|| model.name.clone(), gateway.config.queue_length);
    let _queued = model.queue(max_length).ok_or_else(|| Refusal::QueueFull(name(), max_length))?;
    let until_replica = async {
        if is_retry {
            sleep(RETRY_PAUSE).await;
        }
        loop {
            let mut changed = pin!(model.changed.notified());
            changed.as_mut().enable();
            match model.choose() {
                Some(in_flight) => return Ok(in_flight),
                None if model.is_closed() => return Err(Refusal::unknown_model(&model.name)),
                None => changed.await,
            }
        }
    };
    tokio::select! {
        biased;
        found = until_replica => found,
        () = sleep_until(deadline) => match model.is_paused() {
            true => Err(Refusal::Paused(name())),
            false => Err(Refusal::NoReplica(name(), model.max_wait())),
        },
        () = gateway.stopping() => Err(Refusal::Stopping),
    }
}

/// Blames the client if its body caused the error, and otherwise the replica.
fn refusal_for(model: &Model, error: &hyper::Error) -> Refusal {
    let mut causes = std::iter::successors(error.source(), |&cause| cause.source());
    let unanswered = || Refusal::Unanswered(model.name.clone(), error.to_string());
    causes.find_map(|cause| cause.downcast_ref::<Refusal>()).cloned().unwrap_or_else(unanswered)
}

/// Relays a WebSocket, which counts as a request in flight until either end closes.
async fn tunnel((client, replica): (OnUpgrade, OnUpgrade), _guards: impl Send) {
    let (Ok(client), Ok(replica)) = tokio::join!(client, replica) else { return };
    let (mut from_client, mut to_client) = tokio::io::split(TokioIo::new(client));
    let (mut from_replica, mut to_replica) = tokio::io::split(TokioIo::new(replica));
    tokio::select! {
        _ = tokio::io::copy(&mut from_client, &mut to_replica) => {}
        _ = tokio::io::copy(&mut from_replica, &mut to_client) => {}
    }
}
