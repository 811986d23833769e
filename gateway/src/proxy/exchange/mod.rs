//! A request whose body the gateway keeps, so that it can turn to another replica when one fails or must stop.

mod attempt;
mod stream;

use std::sync::Arc;
use std::time::Duration;

use attempt::{Answer, Setback};
use bytes::Bytes;
use http_body_util::{Either, Full};
use hyper::Response;
use hyper::header;
use hyper::http::request::Parts;
use neap_spec::ids::TaskId;
use tokio::time::sleep;

use super::bodies::{Relayed, Reply};
use super::refusal::Refusal;
use super::responses;
use super::search::Search;
use crate::openai::{Ask, Object, Transcript};
use crate::table::{InFlight, Needs, Prompt, Replica};
use crate::usage::Call;

/// A request may be what kills its replicas.
pub const MAX_FAILURES: usize = 3;
/// How long a request waits, for each failure, before it goes back to a replica that has failed it. One that is dying
/// is gone by then.
const SAME_REPLICA_PAUSE: Duration = Duration::from_secs(1);

pub struct Exchange {
    call: Call,
    head: Parts,
    ask: Ask,
    prompt: Prompt,
    /// The name that the request gives, unless it is the job's.
    name: Option<String>,
    home: Option<TaskId>,
    transcript: Transcript,
    /// The version of the last replica that was sent the request.
    version: Option<u32>,
    failed: Vec<TaskId>,
    /// The replicas that are to blame for their failures if another answers.
    suspects: Vec<Arc<Replica>>,
    /// The last replica's error, which the client gets if no other is ready.
    error: Option<Response<Bytes>>,
}

impl Exchange {
    pub fn new(call: Call, mut head: Parts, body: Bytes, home: Option<TaskId>) -> Self {
        // The gateway reads the reply, and may change the body.
        for name in [header::ACCEPT_ENCODING, header::CONTENT_LENGTH, header::TRANSFER_ENCODING] {
            head.headers.remove(name);
        }
        let mut fields = Object::parse(&body).unwrap_or_default();
        let previous = responses::untag_previous(&mut fields);
        let sent = if previous.is_some() { fields.to_string().into() } else { body.clone() };
        Self {
            ask: Ask::new(head.uri.path(), sent, &fields),
            prompt: Prompt::new(&call.client.gateway.table.shared.prompt_key, call.model.job, &fields),
            name: fields.get("model").filter(|name| *name != call.model.name),
            home: home.or(previous),
            call,
            head,
            transcript: Transcript::default(),
            version: None,
            failed: Vec::new(),
            suspects: Vec::new(),
            error: None,
        }
    }

    pub async fn run(mut self) -> Result<Response<Reply>, Refusal> {
        loop {
            match self.find_answer().await? {
                Answer::Whole(reply) => return Ok(reply.map(|body| Either::Left(Full::new(body)))),
                Answer::Unread(reply, connection, in_flight) => {
                    return Ok(Relayed::reply(reply, connection, in_flight, self.call, true));
                }
                Answer::Events(mut head, source) => {
                    head.headers.remove(header::CONTENT_LENGTH);
                    if !self.transcript.is_collected() {
                        return Ok(Response::from_parts(head, self.into_stream(source)));
                    }
                    if let Some(reply) = self.collect(head, source).await? {
                        return Ok(reply.map(|body| Either::Left(Full::new(body))));
                    }
                }
            }
        }
    }

    /// Tries replicas until one answers.
    async fn find_answer(&mut self) -> Result<Answer, Refusal> {
        let (mut search, mut has_paused) = (Search::default(), false);
        loop {
            let error = self.error.take();
            let needs = Needs {
                version: self.version.filter(|_| !self.transcript.is_unbegun()),
                home: self.home,
                failed: &self.failed,
                name: self.name.as_deref(),
                prompt: Some(&self.prompt),
                is_urgent: self.version.is_some(),
            };
            let is_new = |in_flight: &InFlight| !self.failed.contains(&in_flight.task());
            let mut in_flight = match error {
                None => search.next(&self.call, needs).await?,
                Some(error) if self.failed.len() == MAX_FAILURES => return Ok(Answer::Whole(error)),
                Some(error) => match self.call.model.choose(&needs).filter(is_new) {
                    Some(in_flight) => in_flight,
                    None => return Ok(Answer::Whole(error)),
                },
            };
            if !is_new(&in_flight) && !std::mem::replace(&mut has_paused, true) {
                drop(in_flight);
                sleep(SAME_REPLICA_PAUSE * self.failed.len() as u32).await;
                continue;
            }
            let replica = in_flight.replica.clone();
            // A brief reply shows progress about as soon as a stream would.
            if self.ask.is_brief() {
                in_flight.note_stream();
            }
            match self.attempt(in_flight).await {
                Ok(answer) => return Ok(answer),
                Err(Setback::Unreached) => {}
                Err(setback) => {
                    self.note_setback(replica, setback)?;
                    (search, has_paused) = (Search::default(), false);
                }
            }
        }
    }

    /// Returns an error if the request must not be tried again.
    fn note_setback(&mut self, replica: Arc<Replica>, setback: Setback) -> Result<(), Refusal> {
        let task = replica.task();
        let (problem, is_blamed) = match setback {
            // News of a death may come before the connection breaks, and a request may also be what hangs a replica.
            Setback::Moved if !replica.is_giving_way() => {
                return self.note_setback(replica, Setback::Broke("it died, or stopped working".to_owned()));
            }
            Setback::Unreached => return Ok(()),
            Setback::Moved => {
                self.call.model.hand_overs.inc();
                return Ok(());
            }
            Setback::Broke(problem) => {
                replica.version.note_failure(self.failed.is_empty(), Some(task));
                (problem, true)
            }
            Setback::Erred(reply) => {
                // A server that says it is overloaded is not broken.
                let found = (attempt::describe(&reply), reply.status() != hyper::StatusCode::SERVICE_UNAVAILABLE);
                replica.version.note_failure(self.failed.is_empty() && found.1, None);
                self.error = Some(reply).filter(|_| self.transcript.is_unbegun());
                found
            }
        };
        replica.vitals.note_error();
        self.failed.push(task);
        self.suspects.extend(is_blamed.then_some(replica));
        if self.failed.len() == MAX_FAILURES && self.error.is_none() {
            return Err(Refusal::KeepsFailing(self.call.model.name.clone(), problem));
        }
        self.call.model.retries.inc();
        Ok(())
    }

    /// Records that a replica has answered well, so the request was not at fault.
    fn note_answer(&mut self, replica: &Replica) {
        replica.vitals.note_answer();
        replica.version.note_answer();
        let trial = self.call.model.route(|route| route.trial);
        for suspect in self.suspects.drain(..) {
            // An old version is not to blame for lacking what a new one has.
            if suspect.version.number == replica.version.number || trial == Some(suspect.task()) {
                suspect.vitals.note_strike();
            }
        }
    }

    /// Adds the job and the replica to the ids in a reply of the Responses API.
    fn tagged(&self, bytes: Bytes, task: TaskId) -> Bytes {
        if self.is_for_responses() { responses::tag(&bytes, self.call.model.job, task).into() } else { bytes }
    }

    fn is_for_responses(&self) -> bool {
        self.head.uri.path().starts_with(responses::PATH)
    }
}
