//! Makes one reply from the streams of the replicas that worked on it.

use std::mem::take;

use serde_json::json;

use super::events::data_of;
use super::object::{Object, is_blank, quote};
use super::whole::Whole;
use super::{Ability, Ask, Counting, Kind, TokenMeter, Tokens};

/// The text is kept to continue from. No context is this long.
const MAX_TEXT_BYTES: usize = 16 << 20;
/// A longer run of white space is sent, so that the client does not wait for it.
const MAX_HELD_CHUNKS: usize = 64;
/// More words in a row that end in white space show a server that puts its spaces last. Its words go one behind.
const MAX_HELD_WORDS: usize = 4;

/// How a replica gave up on a stream that it had begun.
#[derive(Debug, PartialEq)]
pub enum Break {
    /// It sent this error, as JSON.
    Error(String),
    Aborted,
}

#[derive(Default)]
pub struct Transcript {
    kind: Option<Kind>,
    /// That of the replica in hand. Without one, its events pass unread.
    ability: Option<Ability>,
    is_followed: bool,
    /// Set if the client did not ask for a stream. Otherwise the chunks go to `unsent`.
    whole: Option<Whole>,
    unsent: Vec<u8>,
    first_chunk: Option<String>,
    is_resumed: bool,
    /// The text that the client has, and the tokens in it.
    text: String,
    made: u64,
    /// The tokens that earlier replicas made.
    made_before: u64,
    counted: Option<Tokens>,
    meter: TokenMeter,
    /// Chunks that end in white space, which wait for the next word. A reply that is continued after white space comes
    /// out differently, since a token usually begins with its space and templates trim a message.
    held: Vec<Piece>,
    /// Whether the client has something that a prompt cannot carry, such as reasoning or a tool call.
    has_more_than_text: bool,
    finish_reason: Option<String>,
    has_usage: bool,
    is_done: bool,
}

struct Piece {
    chunk: String,
    text: String,
    made: Option<u64>,
}

/// What a chunk's choices hold.
#[derive(Default)]
struct Delta {
    text: String,
    has_more_than_text: bool,
    finish_reason: Option<String>,
    is_empty_list: bool,
}

impl Transcript {
    /// Whether the client has none of the reply, so that any replica could start it again.
    pub fn is_unbegun(&self) -> bool {
        self.whole.is_some() || self.text.is_empty() && !self.has_more_than_text && self.finish_reason.is_none()
    }

    pub fn can_continue(&self) -> bool {
        self.is_followed && !self.has_more_than_text
    }

    pub fn has_output(&self) -> bool {
        !self.text.is_empty() || self.held.iter().any(|piece| !piece.text.is_empty()) || self.has_more_than_text
    }

    pub fn finish_reason(&self) -> Option<&str> {
        self.finish_reason.as_deref()
    }

    pub fn is_done(&self) -> bool {
        self.is_done
    }

    pub fn text(&self) -> &str {
        &self.text
    }

    pub fn tokens(&self) -> Tokens {
        self.counted.unwrap_or(self.meter.most)
    }

    /// Whether the reply goes to the client in one piece, at its end.
    pub fn is_collected(&self) -> bool {
        self.whole.is_some()
    }

    /// Turns to another replica, and returns the body to send it. Only the same version may continue a reply.
    pub fn begin(&mut self, ask: &Ask, ability: Option<Ability>, is_same_version: bool) -> bytes::Bytes {
        let ability = ability.filter(|&ability| ask.is_streamed || ask.is_followed(ability));
        if self.is_unbegun() && !(is_same_version && self.can_continue()) {
            let first_chunk = self.first_chunk.take().filter(|_| ask.is_streamed);
            let whole = (ability.is_some() && !ask.is_streamed).then(Whole::default);
            *self =
                Self { kind: ask.kind, ability, whole, first_chunk, unsent: take(&mut self.unsent), ..Self::default() };
            self.is_followed = ability.is_some_and(|ability| ask.is_followed(ability));
        }
        (self.is_resumed, self.made_before) = (self.first_chunk.is_some(), self.made);
        self.ability.map_or_else(|| ask.body.clone(), |ability| ask.body_for(ability, &self.text, self.made))
    }

    pub fn read(&mut self, ask: &Ask, event: &[u8]) -> Result<(), Break> {
        let data = data_of(event);
        if data == Some(b"[DONE]") && self.is_followed && self.finish_reason.is_none() {
            // The probe has shown that this server gives a reason.
            return Err(Break::Aborted);
        } else if data == Some(b"[DONE]") && self.ability.is_some() {
            self.finish(ask);
        } else if let Some(chunk) = data.filter(|_| self.ability.is_some()).and_then(Object::parse) {
            return self.read_chunk(ask, chunk);
        } else if self.whole.is_none() {
            self.has_more_than_text |=
                !event.trim_ascii().split(|&byte| byte == b'\n').all(|line| line.starts_with(b":"));
            if data == Some(b"[DONE]") {
                self.finish_reason = Some(String::new());
            }
            self.release();
            self.meter.read(event);
            self.unsent.extend_from_slice(event);
        }
        Ok(())
    }

    fn read_chunk(&mut self, ask: &Ask, mut chunk: Object) -> Result<(), Break> {
        if let Some(error) = chunk.raw("error") {
            return Err(Break::Error(error.to_owned()));
        }
        let delta = Delta::of(&chunk);
        if delta.finish_reason.as_deref() == Some("abort") {
            return Err(Break::Aborted);
        }
        let is_last = delta.finish_reason.is_some() || delta.is_empty_list;
        let made = self.count(&chunk);
        let is_empty = delta.text.is_empty() && !delta.has_more_than_text && !is_last;
        if is_empty && self.is_resumed {
            return Ok(());
        }
        self.correct(ask, &mut chunk, is_last, delta.is_empty_list);
        self.finish_reason = delta.finish_reason.or(self.finish_reason.take());
        self.has_usage |= (delta.is_empty_list || is_last && !ask.wants_running_usage) && chunk.raw("usage").is_some();
        if delta.is_empty_list
            && ask.is_streamed
            && !ask.wants_usage
            && Tokens::of_chunk(&chunk).is_none()
            && made.is_some()
        {
            return Ok(());
        }
        let piece = Piece { chunk: chunk.to_string(), text: delta.text, made };
        self.has_more_than_text |= delta.has_more_than_text;
        if is_empty && !self.is_followed && self.is_unbegun() && self.held.len() < MAX_HELD_CHUNKS {
            // Each choice begins with its role, which a replica that starts again would repeat.
            self.held.push(piece);
        } else if !self.can_continue() || is_last || piece.text.ends_with(|last: char| !last.is_whitespace()) {
            self.release();
            self.send(piece);
        } else if is_empty && self.held.is_empty() {
            self.send(Piece { made: None, ..piece });
        } else {
            let has_word = |piece: &Piece| !piece.text.trim().is_empty();
            let most = if self.text.ends_with(char::is_whitespace) { 1 } else { MAX_HELD_WORDS };
            let is_full = self.held.iter().filter(|piece| has_word(piece)).count() >= most;
            if self.held.len() == MAX_HELD_CHUNKS || has_word(&piece) && is_full {
                self.release();
            }
            self.held.push(piece);
        }
        Ok(())
    }

    fn has_timings(&self) -> bool {
        self.ability.is_some_and(|ability| ability.counting == Counting::Timings)
    }

    /// Returns how many tokens all replicas together have made, if the chunk tells.
    fn count(&mut self, chunk: &Object) -> Option<u64> {
        let own = Tokens::of_chunk(chunk)?;
        // A later replica counts the text so far as prompt.
        let prompt = self.counted.filter(|_| self.made_before > 0).map_or(own.prompt, |earlier| earlier.prompt);
        Some(
            self.counted
                .insert(Tokens { prompt, completion: own.completion.saturating_add(self.made_before) })
                .completion,
        )
    }

    /// Makes a chunk look as if the first replica had sent it, and had been sent the client's own request.
    fn correct(&self, ask: &Ask, chunk: &mut Object, is_last: bool, is_usage: bool) {
        let is_servers_own = self.has_timings() || self.whole.is_some() && is_last;
        let is_wanted = if is_usage { ask.wants_usage } else { ask.wants_running_usage || !self.is_followed };
        if !is_servers_own && !is_wanted {
            chunk.remove("usage");
        }
        if self.is_followed && !ask.wants_timings && !is_last {
            chunk.remove("timings");
        }
        let first = self.first_chunk.as_ref().filter(|_| self.is_resumed);
        let Some(first) = first.and_then(|first| Object::parse(first.as_bytes())) else { return };
        for key in ["id", "created"] {
            first.raw(key).into_iter().for_each(|value| chunk.set(key, value.to_owned()));
        }
        if let Some(mut choices) = chunk.get::<Vec<Object>>("choices")
            && let [choice] = &mut choices[..]
            && let Some(mut delta) = choice.get::<Object>("delta").filter(|delta| delta.raw("role").is_some())
        {
            // The openai client's stream helper would join the two into one word.
            delta.remove("role");
            choice.set("delta", delta.to_string());
            chunk.set("choices", format!("[{choice}]"));
        }
        if self.made_before > 0 {
            self.correct_counts(chunk);
        }
    }

    fn correct_counts(&self, chunk: &mut Object) {
        let Tokens { prompt, completion } = self.tokens();
        if chunk.raw("usage").is_some() {
            chunk.set("usage", self.usage());
        }
        if let Some(mut timings) = chunk.get::<Object>("timings") {
            for (key, count) in [("cache_n", 0), ("prompt_n", prompt), ("predicted_n", completion)] {
                timings.set(key, count.to_string());
            }
            chunk.set("timings", timings.to_string());
        }
    }

    fn usage(&self) -> String {
        let Tokens { prompt, completion } = self.tokens();
        let total = prompt.saturating_add(completion);
        json!({"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": total}).to_string()
    }

    fn release(&mut self) {
        take(&mut self.held).into_iter().for_each(|piece| self.send(piece));
    }

    fn send(&mut self, piece: Piece) {
        self.first_chunk.get_or_insert_with(|| piece.chunk.clone());
        if !piece.text.is_empty() {
            self.has_more_than_text |= !self.is_followed || piece.made.is_none() || self.text.len() > MAX_TEXT_BYTES;
            if !self.has_more_than_text {
                self.text += &piece.text;
            }
            self.made = piece.made.unwrap_or(self.made);
        }
        match &mut self.whole {
            Some(whole) => whole.add(&piece.chunk),
            None => ["data: ", &piece.chunk, "\n\n"].iter().for_each(|part| self.unsent.extend(part.as_bytes())),
        }
    }

    /// A chunk of the gateway's own. Without a choice, it gives the usage.
    fn own_chunk(&self, choice: Option<(&str, Option<&str>)>) -> String {
        let mut chunk = self.first_chunk.as_ref().and_then(|first| Object::parse(first.as_bytes())).unwrap_or_default();
        ["usage", "timings"].into_iter().for_each(|key| chunk.remove(key));
        let choice = choice.map(|(text, reason)| {
            let (text, reason) = (quote(text), json!(reason));
            match self.kind {
                Some(Kind::Chat) => format!(r#"{{"index":0,"delta":{{"content":{text}}},"finish_reason":{reason}}}"#),
                _ => format!(r#"{{"index":0,"text":{text},"finish_reason":{reason}}}"#),
            }
        });
        if choice.is_none() {
            chunk.set("usage", self.usage());
        }
        chunk.set("choices", format!("[{}]", choice.unwrap_or_default()));
        chunk.to_string()
    }

    /// The replica's stream has ended, `is_clean` if HTTP says that it is whole. If all that is missing is the reply's
    /// last chunks, this adds them.
    pub fn end_of_stream(&mut self, ask: &Ask, is_clean: bool) {
        if self.is_done {
            return;
        }
        let Some(ability) = self.ability.filter(|_| self.is_followed) else {
            let has_ended = self.finish_reason.is_some();
            self.is_done = if self.ability.is_none() { is_clean || has_ended } else { is_clean && has_ended };
            return;
        };
        let limit = ask.limit.or(ability.default_limit);
        let made = self.held.iter().rev().find_map(|piece| piece.made).unwrap_or(self.made);
        if self.finish_reason.is_none() && limit.is_none_or(|limit| made < limit) {
            return self.drop_held();
        }
        self.release();
        if self.finish_reason.is_none() {
            self.finish_reason = Some("length".to_owned());
            self.send(Piece { chunk: self.own_chunk(Some(("", Some("length")))), text: String::new(), made: None });
        }
        self.finish(ask);
    }

    /// The next replica makes these again, unless that would leave the text ending in white space.
    fn drop_held(&mut self) {
        let held = take(&mut self.held);
        let last_word = held.iter().rposition(|piece| !piece.text.trim().is_empty());
        if let Some(last) = last_word.filter(|_| self.text.ends_with(char::is_whitespace)) {
            let text: String = held[..=last].iter().map(|piece| &*piece.text).collect();
            let text = text.trim_end().to_owned();
            self.send(Piece { chunk: self.own_chunk(Some((&text, None))), text, made: held[last].made });
        }
    }

    fn finish(&mut self, ask: &Ask) {
        self.release();
        if self.is_followed && !self.has_usage && (ask.wants_usage || self.whole.is_some()) {
            self.send(Piece { chunk: self.own_chunk(None), text: String::new(), made: None });
        }
        self.unsent.extend(b"data: [DONE]\n\n");
        self.is_done = true;
    }

    /// The events that the client has not been sent yet.
    pub fn take_unsent(&mut self) -> Vec<u8> {
        take(&mut self.unsent)
    }

    /// The body of a reply that [`Self::is_collected`], once it [`Self::is_done`].
    pub fn take_whole(&mut self) -> String {
        self.whole.take().unwrap_or_default().finish(self.kind)
    }
}

impl Delta {
    fn of(chunk: &Object) -> Self {
        let choices: Option<Vec<Object>> = chunk.get("choices");
        let mut found = Self {
            is_empty_list: choices.as_ref().is_some_and(Vec::is_empty),
            has_more_than_text: choices.as_ref().is_none_or(|choices| choices.len() > 1),
            ..Self::default()
        };
        for choice in choices.iter().flatten() {
            let delta = choice.get::<Object>("delta");
            let (holder, key) = delta.as_ref().map_or((choice, "text"), |delta| (delta, "content"));
            let text = holder.get::<String>(key);
            let is_more = |(key, value): (&str, &str)| !matches!(key, "role" | "content") && !is_blank(value);
            found.has_more_than_text |= text.is_none() && holder.raw(key).is_some();
            found.has_more_than_text |= delta.iter().flat_map(Object::fields).any(is_more);
            found.text += &text.unwrap_or_default();
            found.finish_reason =
                choice.get("finish_reason").filter(|reason: &String| !reason.is_empty()).or(found.finish_reason);
        }
        found
    }
}

#[cfg(test)]
mod tests;
