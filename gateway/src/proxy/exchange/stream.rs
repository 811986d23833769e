//! Reads a replica's events into the transcript, and goes on with another replica's if they stop early.

use std::time::Duration;

use bytes::Bytes;
use futures_util::stream::unfold;
use http_body_util::{BodyExt, Either, StreamBody};
use hyper::body::{Frame, Incoming};
use hyper::header::{CONTENT_TYPE, HeaderValue};
use hyper::http::response::Parts;
use hyper::{Response, StatusCode};
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::Exchange;
use super::attempt::{Answer, Setback, describe};
use crate::openai::{Break, Events};
use crate::proxy::bodies::Reply;
use crate::proxy::refusal::Refusal;
use crate::table::{Connection, InFlight};

/// How long the last bytes of a stream are waited for, so that its server does not log a client that left.
const LAST_BYTES_TIMEOUT: Duration = Duration::from_secs(1);
/// An error discards what is not yet written, so the event that explains it gets this long.
const FLUSH_PAUSE: Duration = Duration::from_millis(20);
const JSON: HeaderValue = HeaderValue::from_static("application/json");

/// One replica's stream.
pub struct Source {
    body: Incoming,
    events: Events,
    connection: Connection,
    in_flight: InFlight,
}

impl Source {
    pub fn new(body: Incoming, connection: Connection, in_flight: InFlight) -> Self {
        Self { body, events: Events::default(), connection, in_flight }
    }

    fn close(self) {
        let Self { mut body, connection, .. } = self;
        tokio::spawn(timeout(LAST_BYTES_TIMEOUT, async move {
            while let Some(Ok(_)) = body.frame().await {}
            drop(connection);
        }));
    }
}

enum Stage {
    Reading(Source),
    Seeking,
    /// The reply has failed with this error, in OpenAI's shape.
    Failed(Value),
    Aborting,
    Ended,
}

impl Exchange {
    /// Reads what the replica sends next. The reply is then done, or goes on, or has had a setback.
    async fn read(&mut self, source: &mut Source) -> Result<(), Setback> {
        let frame = tokio::select! {
            biased;
            () = source.in_flight.until_told(self.leaves_at()) => Err(Setback::Moved),
            frame = source.body.frame() => frame.transpose().map_err(|_| Setback::Broke("its connection broke".to_owned())),
        };
        let is_clean_end = matches!(frame, Ok(None));
        let outcome = frame.and_then(|frame| {
            source.events.extend(frame.as_ref().and_then(Frame::data_ref).map_or(&[], |data| data));
            while !self.transcript.is_done()
                && let Some(event) = source.events.pop().or_else(|| is_clean_end.then(|| source.events.rest())?)
            {
                self.transcript.read(&self.ask, &event).map_err(setback_for)?;
                // A comment is sent on a timer, and shows nothing of the engine.
                if !event.starts_with(b":") && self.transcript.has_output() {
                    source.in_flight.vitals.note_progress();
                    source.in_flight.note_prompt_read();
                }
            }
            if is_clean_end { Err(Setback::Broke("its stream ended early".to_owned())) } else { Ok(()) }
        });
        if let Err(setback) = &outcome {
            self.transcript.end_of_stream(&self.ask, is_clean_end && !matches!(setback, Setback::Erred(_)));
        }
        self.call.tokens = self.transcript.tokens();
        if self.transcript.is_done() {
            self.note_answer(&source.in_flight);
            return Ok(());
        }
        outcome
    }

    /// Returns the whole reply, or `None` if another replica must go on with it.
    pub(super) async fn collect(
        &mut self,
        mut head: Parts,
        mut source: Source,
    ) -> Result<Option<Response<Bytes>>, Refusal> {
        while !self.transcript.is_done() {
            match self.read(&mut source).await {
                Ok(()) => {}
                Err(Setback::Erred(reply)) if reply.status().is_client_error() => return Ok(Some(reply)),
                Err(setback) => return self.note_setback(source.in_flight.replica.clone(), setback).map(|()| None),
            }
        }
        source.close();
        head.headers.insert(CONTENT_TYPE, JSON);
        Ok(Some(Response::from_parts(head, self.transcript.take_whole().into())))
    }

    pub(super) fn into_stream(self, source: Source) -> Reply {
        let frames = unfold((Box::new(self), Stage::Reading(source)), |(mut exchange, mut stage)| async move {
            let frame = exchange.next_events(&mut stage).await?.map(Frame::data);
            Some((frame, (exchange, stage)))
        });
        Either::Right(Either::Right(StreamBody::new(frames).boxed_unsync()))
    }

    async fn next_events(&mut self, stage: &mut Stage) -> Option<Result<Bytes, Refusal>> {
        loop {
            match stage {
                Stage::Reading(source) => {
                    let (outcome, task) = (self.read(source).await, source.in_flight.task());
                    if let Err(setback) = outcome {
                        *stage = self.after_setback(source, setback);
                    } else if self.transcript.is_done()
                        && let Stage::Reading(source) = std::mem::replace(stage, Stage::Ended)
                    {
                        source.close();
                    }
                    let events = self.transcript.take_unsent();
                    if !events.is_empty() {
                        return Some(Ok(self.tagged(events.into(), task)));
                    }
                }
                Stage::Seeking => {
                    *stage = match Box::pin(self.find_answer()).await {
                        Ok(Answer::Events(_, source)) => Stage::Reading(source),
                        Ok(Answer::Whole(reply)) => self.failure(&reply),
                        Ok(Answer::Unread(..)) => self.cut("the next replica did not stream".to_owned()),
                        Err(refusal) => self.cut(refusal.to_string()),
                    }
                }
                // OpenAI's client raises the error in the data, and Anthropic's goes by the event's name.
                Stage::Failed(error) => {
                    let event = format!("event: error\ndata: {}\n\n", json!({"type": "error", "error": error}));
                    *stage = Stage::Aborting;
                    return Some(Ok(event.into()));
                }
                // For a client that knows no such event, HTTP too says that the reply is incomplete.
                Stage::Aborting => {
                    sleep(FLUSH_PAUSE).await;
                    *stage = Stage::Ended;
                    return Some(Err(Refusal::Cut(String::new())));
                }
                Stage::Ended => return None,
            }
        }
    }

    fn after_setback(&mut self, source: &Source, setback: Setback) -> Stage {
        let may_go_on = self.transcript.is_unbegun() || self.transcript.can_continue();
        match setback {
            Setback::Erred(reply) if !may_go_on || reply.status().is_client_error() => {
                source.in_flight.vitals.note_error();
                self.failure(&reply)
            }
            Setback::Broke(problem) if !may_go_on => {
                source.in_flight.vitals.note_error();
                let name = &self.call.model.name;
                self.cut(format!(
                    "a replica of {name} stopped ({problem}), and no other can continue this kind of reply"
                ))
            }
            setback => match self.note_setback(source.in_flight.replica.clone(), setback) {
                Ok(()) => Stage::Seeking,
                Err(refusal) => self.cut(refusal.to_string()),
            },
        }
    }

    /// Passes on a server's own error.
    fn failure(&self, reply: &Response<Bytes>) -> Stage {
        let error = serde_json::from_slice::<Value>(reply.body()).ok().and_then(|body| body.get("error").cloned());
        match error.filter(|error| error["message"].is_string()) {
            Some(error) => {
                self.call.model.cut_replies.inc();
                Stage::Failed(error)
            }
            None => self.cut(format!("a replica of {} failed: {}", self.call.model.name, describe(reply))),
        }
    }

    fn cut(&self, why: String) -> Stage {
        self.call.model.cut_replies.inc();
        Stage::Failed(Refusal::Cut(why).status_and_error().1)
    }
}

/// An error in a stream becomes the reply that its server would have given without one.
fn setback_for(cause: Break) -> Setback {
    let Break::Error(error) = cause else { return Setback::Broke("it gave up the reply".to_owned()) };
    let code = serde_json::from_str::<Value>(&error).ok().and_then(|error| u16::try_from(error["code"].as_u64()?).ok());
    let status = code.filter(|code| (400..600).contains(code)).and_then(|code| StatusCode::from_u16(code).ok());
    let mut reply = Response::new(format!("{{\"error\":{error}}}").into());
    *reply.status_mut() = status.unwrap_or(StatusCode::INTERNAL_SERVER_ERROR);
    reply.headers_mut().insert(CONTENT_TYPE, JSON);
    Setback::Erred(reply)
}
