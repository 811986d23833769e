//! Sends a request to one replica as it comes, and relays the reply.

use std::error::Error;

use http_body_util::{Either, Full};
use hyper::body::Incoming;
use hyper::upgrade::OnUpgrade;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use neap_spec::ids::TaskId;

use super::bodies::{Relayed, Reply, Upload};
use super::headers;
use super::refusal::Refusal;
use super::search::{self, Search};
use crate::checks::Listing;
use crate::table::{Connection, InFlight, Model, Needs};
use crate::usage::Call;

#[derive(Clone, Copy)]
pub struct Routing {
    /// The replica that has the response which the path names.
    pub home: Option<TaskId>,
    pub is_generation: bool,
    /// Whether a caller other than the owner asks for a route that is neither inference nor exposed.
    pub is_forbidden_on_model_servers: bool,
}

pub async fn forward(
    call: Call,
    routing: Routing,
    mut request: Request<Box<Upload>>,
) -> Result<Response<Reply>, Refusal> {
    let websocket = request.extensions_mut().remove::<OnUpgrade>().filter(|_| headers::is_websocket(request.headers()));
    let may_load_adapter = request.method() == Method::POST && !routing.is_generation;
    let (mut response, connection, in_flight) = deliver(&call, routing, request).await?;
    if response.status().is_server_error() {
        in_flight.vitals.note_error();
    } else {
        in_flight.vitals.note_answer();
    }
    // A model server answers its other routes without the model.
    let is_proof = || routing.is_generation || call.model.route(|route| route.listed.is_empty());
    if response.status().is_success() && !in_flight.version.has_answered() && is_proof() {
        in_flight.version.note_answer();
    }
    if may_load_adapter {
        in_flight.listing.is_due.notify_one();
    }
    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        return Ok(Relayed::reply(response, connection, in_flight, call, routing.is_generation));
    }
    let unasked = || Refusal::Unanswered(call.model.name.clone(), "it switched protocols unasked".to_owned());
    let ends = (websocket.ok_or_else(unasked)?, hyper::upgrade::on(&mut response));
    tokio::spawn(tunnel(ends, (call, connection, in_flight)));
    Ok(response.map(|_| Either::Left(Full::default())))
}

/// Tries replicas until one has begun to receive the request. After that, it cannot be retried.
async fn deliver(
    call: &Call,
    routing: Routing,
    mut request: Request<Box<Upload>>,
) -> Result<(Response<Incoming>, Connection, InFlight), Refusal> {
    let (model, mut search) = (&call.model, Search::default());
    loop {
        let in_flight = search.next(call, Needs { home: routing.home, ..Needs::default() }).await?;
        // The replica that would get the request is the one asked, since replicas differ during a rollout.
        if routing.is_forbidden_on_model_servers {
            match Box::pin(in_flight.listing(&call.client.gateway.dialer)).await {
                Ok(Listing::Models) => return Err(Refusal::NotExposed(model.name.clone())),
                Ok(Listing::Unknown(why)) => return Err(Refusal::ListingUnknown(model.name.clone(), why)),
                Ok(Listing::NoModels) => {}
                Err(error) => {
                    search::note_unreachable(call, &in_flight, &error);
                    continue;
                }
            }
        }
        let Some(mut connection) = search::connect(call, &in_flight).await else { continue };
        if routing.is_generation {
            in_flight.vitals.note_asked();
        }
        match connection.sender.try_send_request(request).await {
            Ok(response) => return Ok((response, connection, in_flight)),
            Err(mut error) => request = error.take_message().ok_or_else(|| refusal_for(model, &error.into_error()))?,
        }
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
