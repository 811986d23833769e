//! Streams the bodies of requests and replies, a frame at a time.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use bytes::Bytes;
use http_body_util::combinators::UnsyncBoxBody;
use http_body_util::{Either, Full};
use hyper::Response;
use hyper::body::{Body, Frame, Incoming, SizeHint};
use hyper::header::{self, HeaderValue};

use super::refusal::Refusal;
use crate::config::Config;
use crate::openai::TokenMeter;
use crate::server::StallTimer;
use crate::table::{Connection, InFlight};
use crate::usage::Call;

/// A request's body, subject to `max_body` and `client_timeout`.
pub struct Upload {
    /// The bytes that were read to find the model. They are sent first.
    pub start: Bytes,
    rest: Option<Incoming>,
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
        let stall = StallTimer::new(config.client_timeout);
        Ok(Self { start: Bytes::new(), rest: Some(rest), received: 0, max_bytes, stall })
    }

    /// A body that the gateway has all of.
    pub fn whole(start: Bytes) -> Box<Self> {
        Box::new(Self { start, rest: None, received: 0, max_bytes: 0, stall: StallTimer::new(Duration::ZERO) })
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
        let Some(rest) = rest else { return Poll::Ready(None) };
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
        self.start.is_empty() && self.rest.as_ref().is_none_or(Body::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        let rest = self.rest.as_ref().map_or(Some(0), |rest| rest.size_hint().exact());
        rest.map(|rest| SizeHint::with_exact(rest + self.start.len() as u64)).unwrap_or_default()
    }
}

/// A reply's body: one that the gateway has all of, one replica's, or a stream that may be several replicas'.
pub type Reply = Either<Full<Bytes>, Either<Relayed, UnsyncBoxBody<Bytes, Refusal>>>;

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
    call: Call,
    /// Set for inference, whose reply has counts of tokens and shows that the model works.
    meter: Option<Box<TokenMeter>>,
}

impl Drop for Relayed {
    fn drop(&mut self) {
        if let Some(connection) =
            self.connection.take_if(|_| self.is_reusable && (self.is_complete || self.body.is_end_stream()))
        {
            self.request.keep(connection, self.call.client.thread);
        }
        self.call.tokens = self.meter.as_ref().map(|meter| meter.most).unwrap_or_default();
    }
}

impl Relayed {
    pub fn reply(
        response: Response<Incoming>,
        connection: Connection,
        request: InFlight,
        call: Call,
        is_inference: bool,
    ) -> Response<Reply> {
        // llama-server closes a connection after a stream of events, without saying that it will.
        let is_reusable = !super::headers::is_event_stream(response.headers());
        let (connection, meter) = (Some(connection), is_inference.then(Box::default));
        let relay = |body| Self { body, is_complete: false, is_reusable, connection, request, call, meter };
        response.map(|body| Either::Right(Either::Left(relay(body))))
    }
}

impl Body for Relayed {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = ready!(Pin::new(&mut self.body).poll_frame(context));
        self.is_complete = frame.is_none();
        if let Some((meter, data)) = self.meter.as_mut().zip(frame.iter().flatten().find_map(Frame::data_ref)) {
            meter.read(data);
            self.request.vitals.note_progress();
            self.request.note_prompt_read();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
