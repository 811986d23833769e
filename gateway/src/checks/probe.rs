//! Finds out by a few short requests what a server can do. Its name would not tell: one that ignores the fields for
//! continuing a reply starts the reply again.

use std::time::Duration;

use bytes::Bytes;
use http_body_util::BodyExt;
use hyper::body::Incoming;
use hyper::{Method, Response, StatusCode};
use neap_spec::units::format_duration;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{Checks, own_request};
use crate::openai::{Ability, Ask, Counting, Events, Kind, Object, Tokens, Transcript};
use crate::proxy::is_event_stream;
use crate::table::Connection;

/// Unless `--unready-limit` is longer.
const TIMEOUT: Duration = Duration::from_secs(120);
const SAMPLE_TOKENS: u64 = 8;
/// OpenAI's completions stop after 16 tokens by default.
const MAX_DEFAULT_LIMIT: u64 = 16;
/// A server that answers the text so far, instead of continuing it, adds more than this for the new turn.
const MAX_EXTRA_PROMPT_TOKENS: u64 = 2;

#[derive(Default)]
pub struct Findings {
    chat: Option<Ability>,
    completion: Option<Ability>,
    pub(super) test: Option<Test>,
    /// Why the findings may be incomplete.
    pub(super) problem: Option<Fault>,
}

impl Findings {
    pub fn ability(&self, kind: Kind) -> Option<Ability> {
        if kind == Kind::Chat { self.chat } else { self.completion }
    }

    pub(super) fn was_unreached(&self) -> bool {
        matches!(self.problem, Some(Fault::Unreached))
    }

    pub(super) fn can_continue(&self) -> Option<bool> {
        let mut abilities = self.chat.iter().chain(&self.completion).peekable();
        let can_continue = abilities.peek().is_some() && abilities.all(|ability| ability.can_continue);
        matches!(self.test, Some(Test::Generation(_))).then_some(can_continue)
    }
}

/// A request for one token, or one embedding, that the version has answered.
#[derive(Clone, Copy, PartialEq)]
pub enum Test {
    Generation(Kind),
    Embedding,
}

#[derive(Clone, Debug)]
pub enum Fault {
    /// The server does not take such a request.
    Refused,
    /// It is loading or overloaded.
    Busy,
    /// The network may be at fault.
    Unreached,
    Erred(String),
    Broke(String),
    Silent(String),
}

impl Fault {
    pub fn failure(&self) -> Option<&str> {
        match self {
            Self::Erred(problem) | Self::Broke(problem) | Self::Silent(problem) => Some(problem),
            Self::Refused | Self::Busy | Self::Unreached => None,
        }
    }
}

#[derive(Default)]
struct Sample {
    /// Each point at which the reply could be continued: its length there, and the counts.
    steps: Vec<(usize, Tokens)>,
    has_running_count: bool,
    transcript: Transcript,
}

/// Counting has one likely next token, so that rounding does not change the reply.
fn request(kind: Kind, name: &str, limit: Option<u64>) -> Value {
    let mut request = match kind {
        Kind::Chat => json!({"messages": [{"role": "user", "content": "Count from 1 to 30, with commas."}]}),
        Kind::Completion => json!({"prompt": "1, 2, 3, 4, 5"}),
    };
    (request["model"], request["temperature"]) = (json!(name), json!(0));
    limit.into_iter().for_each(|limit| request["max_tokens"] = json!(limit));
    request
}

fn streamed(kind: Kind, name: &str, limit: Option<u64>) -> Ask {
    let mut request = request(kind, name, limit);
    request["stream"] = json!(true);
    let body = Bytes::from(request.to_string());
    Ask::new(kind.path(), body.clone(), &Object::parse(&body).unwrap_or_default())
}

impl Checks {
    pub(super) async fn probe(&self, name: &str) -> Findings {
        let limit = self.model.route(|route| route.stall_limit).unwrap_or_default().max(TIMEOUT);
        let silence = || Fault::Silent(format!("it gave no answer within {}", format_duration(limit)));
        let of_kind = async |kind| timeout(limit, self.ability(kind, name)).await.unwrap_or(Err(silence()));
        let (chat, completion) = tokio::join!(biased; of_kind(Kind::Chat), of_kind(Kind::Completion));
        let answered =
            [(Kind::Chat, &chat), (Kind::Completion, &completion)].into_iter().find(|(_, found)| found.is_ok());
        let mut test = answered.map(|(kind, _)| Test::Generation(kind));
        let mut faults: Vec<Fault> = [&chat, &completion].into_iter().filter_map(|found| found.clone().err()).collect();
        if test.is_none() && faults.iter().all(|fault| matches!(fault, Fault::Refused | Fault::Erred(_))) {
            match timeout(limit, self.test(Test::Embedding, name)).await.unwrap_or(Err(silence())) {
                Ok(()) => test = Some(Test::Embedding),
                Err(fault) => faults.push(fault),
            }
        }
        let problem = faults.into_iter().find(|fault| !matches!(fault, Fault::Refused));
        Findings { chat: chat.ok().flatten(), completion: completion.ok().flatten(), test, problem }
    }

    pub(super) async fn test(&self, test: Test, name: &str) -> Result<(), Fault> {
        let (path, request) = match test {
            Test::Generation(kind) => (kind.path(), request(kind, name, Some(1))),
            Test::Embedding => ("/v1/embeddings", json!({"model": name, "input": "1"})),
        };
        let (mut reply, _connection) = self.post(path, request.to_string().into()).await?;
        while reply.frame().await.transpose().map_err(broke)?.is_some() {}
        Ok(())
    }

    /// Returns `None` for a server that answers, but not with a stream that the gateway can read.
    async fn ability(&self, kind: Kind, name: &str) -> Result<Option<Ability>, Fault> {
        let ask = streamed(kind, name, Some(SAMPLE_TOKENS));
        for counting in [Counting::RunningUsage, Counting::Timings] {
            let ability = Ability { counting, can_continue: true, default_limit: None };
            match self.sample(&ask, ability, ("", 0)).await {
                Ok(sample) if sample.has_running_count => {
                    return self.continuing(kind, name, ability, sample).await.map(Some);
                }
                Ok(_) | Err(Fault::Refused) => {}
                Err(fault) => return Err(fault),
            }
        }
        let ability = Ability { counting: Counting::FinalUsage, can_continue: false, default_limit: None };
        match self.sample(&streamed(kind, name, Some(1)), ability, ("", 0)).await {
            Ok(sample) => Ok(sample.transcript.finish_reason().map(|_| ability)),
            Err(Fault::Refused) => self.test(Test::Generation(kind), name).await.map(|()| None),
            Err(fault) => Err(fault),
        }
    }

    /// Cuts a reply in the middle, and sees whether the server goes on with the same text.
    async fn continuing(&self, kind: Kind, name: &str, ability: Ability, whole: Sample) -> Result<Ability, Fault> {
        let unable = Ability { can_continue: false, ..ability };
        let (steps, text) = (&whole.steps, whole.transcript.text());
        if steps.len() < 2 || !whole.transcript.can_continue() || whole.transcript.finish_reason().is_none() {
            return Ok(unable);
        }
        let middle = (steps.len() - 1) / 2;
        let ((cut, before), (end, after)) = (steps[middle], steps[(middle + 2).min(steps.len() - 1)]);
        let (limited, unlimited) = (streamed(kind, name, Some(after.completion)), streamed(kind, name, None));
        let rest = self.sample(&limited, ability, (&text[..cut], before.completion));
        let (rest, unlimited) = match tokio::try_join!(biased; rest, self.sample(&unlimited, ability, ("", 0))) {
            Ok((rest, unlimited)) => (rest.transcript, unlimited.transcript),
            Err(Fault::Refused) => return Ok(unable),
            Err(fault) => return Err(fault),
        };
        let most_prompt = before.prompt.saturating_add(before.completion).saturating_add(MAX_EXTRA_PROMPT_TOKENS);
        let can_continue =
            rest.can_continue() && rest.text().starts_with(&text[cut..end]) && rest.tokens().prompt <= most_prompt;
        let default_limit = (unlimited.finish_reason() == Some("length")).then(|| unlimited.tokens().completion);
        Ok(Ability { can_continue, default_limit, ..ability })
    }

    /// Reads a stream until it has shown all that it can.
    async fn sample(&self, ask: &Ask, ability: Ability, (text, made): (&str, u64)) -> Result<Sample, Fault> {
        let (mut sample, mut events, path) = (Sample::default(), Events::default(), ask.kind.map_or("/", Kind::path));
        let transcript = &mut sample.transcript;
        transcript.begin(ask, Some(ability), false);
        let (mut reply, _connection) = self.post(path, ask.body_for(ability, text, made)).await?;
        while is_event_stream(reply.headers())
            && let Some(frame) = reply.frame().await.transpose().map_err(broke)?
        {
            events.extend(frame.data_ref().map_or(&[], |data| data));
            while let Some(event) = events.pop().filter(|_| !transcript.is_done()) {
                let had_output = transcript.has_output();
                match transcript.read(ask, &event) {
                    Err(crate::openai::Break::Error(_)) => {
                        return Err(Fault::Erred("its stream had an error".to_owned()));
                    }
                    Err(_) => return Ok(sample),
                    Ok(()) => {}
                }
                let (tokens, text) = (transcript.tokens(), transcript.text());
                sample.has_running_count |= !had_output && transcript.has_output() && tokens.completion > 0;
                if text.len() > sample.steps.last().map_or(0, |step| step.0) && !text.ends_with(char::is_whitespace) {
                    sample.steps.push((text.len(), tokens));
                }
                let is_spent = ability.can_continue && !transcript.can_continue();
                if is_spent || tokens.completion > MAX_DEFAULT_LIMIT {
                    return Ok(sample);
                }
            }
        }
        Ok(sample)
    }

    async fn post(&self, path: &'static str, body: Bytes) -> Result<(Response<Incoming>, Connection), Fault> {
        let mut connection = self.replica.connect(&self.gateway.dialer).await.or(Err(Fault::Unreached))?;
        let reply = connection
            .sender
            .send_request(own_request(&self.replica, Method::POST, path, body))
            .await
            .map_err(broke)?;
        match reply.status() {
            status if status.is_success() => Ok((reply, connection)),
            StatusCode::SERVICE_UNAVAILABLE | StatusCode::TOO_MANY_REQUESTS => Err(Fault::Busy),
            status if status.is_server_error() && status != StatusCode::NOT_IMPLEMENTED => {
                Err(Fault::Erred(format!("it answered {status}")))
            }
            _ => Err(Fault::Refused),
        }
    }
}

fn broke(_: impl std::error::Error) -> Fault {
    Fault::Broke("its connection broke".to_owned())
}
