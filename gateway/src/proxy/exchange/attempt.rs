//! Sends a kept request to one replica, as far as the head of its answer.

use bytes::Bytes;
use http_body_util::{BodyExt, LengthLimitError, Limited};
use hyper::body::{Body, Incoming};
use hyper::http::response::Parts;
use hyper::{Request, Response, StatusCode};

use super::Exchange;
use super::stream::Source;
use crate::openai::TokenMeter;
use crate::proxy::bodies::Upload;
use crate::proxy::{headers, search};
use crate::table::{Connection, InFlight, Leave};

/// A reply up to this long is read before any of it is sent, so that one which breaks off can be asked for again.
const MAX_READ_BYTES: usize = 16 << 20;

pub enum Answer {
    Whole(Response<Bytes>),
    Events(Parts, Source),
    /// A large reply, or a stream of another kind.
    Unread(Response<Incoming>, Connection, InFlight),
}

pub enum Setback {
    /// The replica did not get the request.
    Unreached,
    /// The replica must stop.
    Moved,
    Broke(String),
    Erred(Response<Bytes>),
}

impl Exchange {
    pub(super) async fn attempt(&mut self, in_flight: InFlight) -> Result<Answer, Setback> {
        let (replica, threshold) = (in_flight.replica.clone(), self.leaves_at());
        let mut is_sent = false;
        let answer = tokio::select! {
            biased;
            () = replica.until_told(threshold) => None,
            answer = self.send(in_flight, &mut is_sent) => Some(answer),
        };
        answer.unwrap_or(Err(if is_sent { Setback::Moved } else { Setback::Unreached }))
    }

    /// What makes this request leave its replica, if anything does.
    pub(super) fn leaves_at(&self) -> Option<Leave> {
        match &self.transcript {
            transcript if self.home.is_some() || transcript.finish_reason().is_some() => None,
            transcript if transcript.is_unbegun() => Some(Leave::Unbegun),
            transcript => transcript.can_continue().then_some(Leave::All),
        }
    }

    async fn send(&mut self, mut in_flight: InFlight, is_sent: &mut bool) -> Result<Answer, Setback> {
        let version = in_flight.version.clone();
        let mut connection = search::connect(&self.call, &in_flight).await.ok_or(Setback::Unreached)?;
        if self.ask.kind.is_some() && version.is_awaited() {
            // The connection has shown that a probe can get through. The server may close one that stays unused.
            drop(connection);
            Box::pin(version.await_probe()).await;
            // A replica that has left meanwhile may never have been probed.
            if !in_flight.is_routed() {
                return Err(Setback::Unreached);
            }
            connection = search::connect(&self.call, &in_flight).await.ok_or(Setback::Unreached)?;
        }
        let ability = self.ask.kind.and_then(|kind| version.ability(kind));
        let is_same_version = self.version.replace(version.number) == Some(version.number);
        let mut request = Request::new(Upload::whole(self.transcript.begin(&self.ask, ability, is_same_version)));
        (*request.method_mut(), *request.uri_mut()) = (self.head.method.clone(), self.head.uri.clone());
        *request.headers_mut() = self.head.headers.clone();
        if self.ask.is_streamed || self.transcript.is_collected() {
            in_flight.note_stream();
        }
        let is_generation = self.head.method == hyper::Method::POST;
        if is_generation {
            in_flight.vitals.note_asked();
        }
        *is_sent = true;
        let reply =
            connection.sender.try_send_request(request).await.map_err(|mut error| match error.take_message() {
                Some(_) => Setback::Unreached,
                None => Setback::Broke(error.into_error().to_string()),
            })?;

        let status = reply.status();
        if status.is_success() && headers::is_event_stream(reply.headers()) {
            let (head, body) = reply.into_parts();
            return Ok(Answer::Events(head, Source::new(body, connection, in_flight)));
        }
        let is_short = match reply.body().size_hint().exact() {
            Some(length) => length <= MAX_READ_BYTES as u64,
            None => !status.is_success() || self.is_for_responses(),
        };
        if !is_short {
            self.note_answer(&in_flight);
            return Ok(Answer::Unread(reply, connection, in_flight));
        }
        let (mut head, body) = reply.into_parts();
        let body = Limited::new(body, MAX_READ_BYTES).collect().await.map_err(|error| {
            Setback::Broke(if error.is::<LengthLimitError>() {
                "its reply has no end".to_owned()
            } else {
                error.to_string()
            })
        })?;
        in_flight.keep(connection, self.call.client.thread);
        if self.head.method != hyper::Method::HEAD {
            head.headers.remove(hyper::header::CONTENT_LENGTH);
        }
        let reply = Response::from_parts(head, self.tagged(body.to_bytes(), in_flight.task()));
        if self.is_failure(status, &in_flight) {
            return Err(Setback::Erred(reply));
        }
        if status.is_success() && is_generation {
            let mut meter = TokenMeter::default();
            meter.read(reply.body());
            self.call.tokens = meter.most;
            in_flight.vitals.note_progress();
            self.note_answer(&in_flight);
        }
        Ok(Answer::Whole(reply))
    }

    /// Whether another replica may do better. The old version may take what one on trial refuses.
    fn is_failure(&self, status: StatusCode, in_flight: &InFlight) -> bool {
        let is_on_trial = || self.call.model.route(|route| route.trial == Some(in_flight.task()));
        self.home != Some(in_flight.task())
            && (status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED
                || status.is_client_error() && is_on_trial())
    }
}

pub fn describe(reply: &Response<Bytes>) -> String {
    let start = &reply.body()[..reply.body().len().min(300)];
    format!("it answered {}: {}", reply.status(), String::from_utf8_lossy(start).trim())
}
