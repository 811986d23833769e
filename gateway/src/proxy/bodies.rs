//! Streams the bodies of requests and replies, a frame at a time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::Response;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{self, HeaderValue};

use super::refusal::Refusal;
use crate::config::Config;
use crate::server::StallTimer;
use crate::table::{Connection, InFlight};

/// A request's body, subject to `max_body` and `client_timeout`.
pub struct Upload {
    /// The bytes that were read to find the model. They are sent first.
    pub start: Bytes,
    rest: Incoming,
    received: u64,
    max_bytes: u64,
    stall: StallTimer,
}

impl Upload {
    pub fn new(rest: Incoming, config: &Config) -> Result<Self, Refusal> {
        let max_bytes = config.max_body();
        if rest.size_hint().lower() > max_bytes {
            return Err(Refusal::TooLarge(max_bytes));
        }
        Ok(Self { start: Bytes::new(), rest, received: 0, max_bytes, stall: StallTimer::new(config.client_timeout) })
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = Refusal;

    fn poll_frame(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Result<Frame<Bytes>, Refusal>>> {
        let Self { start, rest, received, max_bytes, stall } = self.get_mut();
        if !start.is_empty() {
            return Poll::Ready(Some(Ok(Frame::data(std::mem::take(start)))));
        }
        let polled = Pin::new(rest).poll_frame(context);
        Poll::Ready(match ready!(stall.watch(context, polled)) {
            None => Some(Err(Refusal::Stalled(stall.timeout))),
            Some(None) => None,
            Some(Some(Err(_))) => Some(Err(Refusal::BrokenBody)),
            Some(Some(Ok(frame))) => {
                *received += frame.data_ref().map_or(0, |data| data.len() as u64);
                Some(if received > max_bytes { Err(Refusal::TooLarge(*max_bytes)) } else { Ok(frame) })
            }
        })
    }

    fn is_end_stream(&self) -> bool {
        self.start.is_empty() && self.rest.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.rest
            .size_hint()
            .exact()
            .map(|rest| SizeHint::with_exact(rest + self.start.len() as u64))
            .unwrap_or_default()
    }
}

/// A reply's body: the gateway's own, or a replica's.
pub type Reply = Either<Full<Bytes>, Relayed>;

pub fn json_reply(value: &serde_json::Value) -> Response<Reply> {
    let mut response = Response::new(Either::Left(format!("{value}\n").into()));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// A replica's reply. The request is in flight until this is dropped, at its end or because the client has left.
pub struct Relayed {
    body: Incoming,
    is_complete: bool,
    is_reusable: bool,
    connection: Option<Connection>,
    request: InFlight,
}

impl Drop for Relayed {
    fn drop(&mut self) {
        if let Some(connection) =
            self.connection.take_if(|_| self.is_reusable && (self.is_complete || self.body.is_end_stream()))
        {
            self.request.keep(connection);
        }
    }
}

impl Relayed {
    pub fn new(body: Incoming, connection: Connection, is_reusable: bool, request: InFlight) -> Self {
        Self { body, is_complete: false, is_reusable, connection: Some(connection), request }
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.is_complete = frame.is_none();
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
