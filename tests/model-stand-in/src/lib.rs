//! A stand-in for a language model and its server's replies, without any I/O.
//!
//! Each token is a function of the version and all the text before it. So a reply that is continued correctly equals
//! one that was never disturbed, and any other does not.

use serde_json::{Value, json};

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Server {
    /// Counts with `continuous_usage_stats`, and stops a completion after 16 tokens by default.
    Vllm,
    /// Counts with `timings_per_token`, and refuses vLLM's option.
    Llama,
    /// Like `Vllm`, but answers a last assistant message instead of continuing it.
    Deaf,
}

#[derive(Clone)]
pub struct Model {
    pub version: String,
    pub server: Server,
}

/// What a client makes of a reply, streamed or not.
#[derive(Debug, Default, PartialEq)]
pub struct Reading {
    pub ids: Vec<String>,
    pub roles: String,
    pub text: String,
    pub finish_reasons: Vec<String>,
    /// The prompt's and the reply's tokens, each time that they were given.
    pub usage: Vec<(u64, u64)>,
    pub errors: Vec<String>,
    pub is_done: bool,
}

impl Reading {
    /// `body` is JSON, or server-sent events.
    pub fn of(body: &str) -> Self {
        let mut reading = Self::default();
        if let Ok(whole) = serde_json::from_str(body) {
            reading.add(&whole);
            reading.is_done = reading.errors.is_empty();
        }
        for data in body.split_inclusive('\n').filter_map(|line| line.strip_prefix("data: ")?.strip_suffix('\n')) {
            assert!(!reading.is_done, "an event follows the last: {body}");
            match data {
                "[DONE]" => reading.is_done = true,
                _ => reading.add(&serde_json::from_str(data).unwrap_or_else(|_| panic!("not JSON: {data}"))),
            }
        }
        reading.ids.dedup();
        reading
    }

    fn add(&mut self, chunk: &Value) {
        let (choice, usage, string) =
            (&chunk["choices"][0], &chunk["usage"], |value: &Value| value.as_str().map(str::to_owned));
        let message = choice.get("delta").unwrap_or(&choice["message"]);
        self.ids.extend(string(&chunk["id"]));
        self.roles.extend(message["role"].as_str());
        let call = &message["tool_calls"][0]["function"]["arguments"];
        self.text.extend([&choice["text"], &message["content"], call].into_iter().filter_map(Value::as_str));
        self.finish_reasons.extend(string(&choice["finish_reason"]));
        self.usage.extend(usage["prompt_tokens"].as_u64().zip(usage["completion_tokens"].as_u64()));
        self.errors.extend(string(&chunk["error"]["message"]));
    }
}

impl Model {
    /// What a client that asks the server directly would read, if the reply has this id.
    pub fn reading(&self, request: &Value, id: &str) -> Reading {
        Reading::of(&self.reply(request, id).expect("the request is good").concat())
    }

    /// The pieces of the reply's body: events if it is streamed, and otherwise one. An error is the text of a 400.
    pub fn reply(&self, request: &Value, id: &str) -> Result<Vec<String>, &'static str> {
        let (options, is_chat) = (&request["stream_options"], request.get("messages").is_some());
        if self.server == Server::Llama && options.get("continuous_usage_stats").is_some() {
            return Err("unknown option");
        }
        let prompt = self.prompt(request).ok_or("no prompt")?;
        let (tokens, reason) = self.generate(request, prompt.clone());
        let read = prompt.matches([' ', '\n']).count();
        let usage =
            |made: usize| json!({"prompt_tokens": read, "completion_tokens": made, "total_tokens": read + made});
        let timings = |made: usize| json!({"cache_n": read / 2, "prompt_n": read - read / 2, "predicted_n": made});
        let is_streamed = request["stream"] == true;
        let chunk = |text: &str, reason: Option<&str>| {
            let mut choice = json!({"index": 0, "finish_reason": reason});
            let key = if is_streamed { "delta" } else { "message" };
            match request.get("tools") {
                _ if !is_chat => choice["text"] = json!(text),
                Some(_) if !text.is_empty() => choice[key]["tool_calls"] = json!([{"function": {"arguments": text}}]),
                _ => choice[key]["content"] = json!(text),
            }
            let object = if !is_chat {
                "text_completion"
            } else if is_streamed {
                "chat.completion.chunk"
            } else {
                "chat.completion"
            };
            json!({"id": id, "object": object, "created": id.len(), "model": request["model"], "choices": [choice]})
        };
        let mut last = chunk(&if is_streamed { String::new() } else { tokens.concat() }, Some(reason));
        if self.server == Server::Llama {
            last["timings"] = timings(tokens.len());
        }
        if !is_streamed {
            last["usage"] = usage(tokens.len());
            last["choices"][0].get_mut("message").into_iter().for_each(|message| message["role"] = json!("assistant"));
            return Ok(vec![last.to_string()]);
        }

        let (mut chunks, mut made) = (Vec::new(), 0);
        if is_chat {
            chunks.push(chunk("", None));
            chunks[0]["choices"][0]["delta"]["role"] = json!("assistant");
        }
        // A chunk is not a token.
        for part in tokens.chunk_by(|first, _| first.ends_with(['1', '2'])) {
            let mut next = chunk(&part.concat(), None);
            made += part.len();
            if options["continuous_usage_stats"] == true {
                next["usage"] = usage(made);
            } else if self.server == Server::Llama && request["timings_per_token"] == true {
                next["timings"] = timings(made);
            }
            chunks.push(next);
        }
        chunks.push(last.clone());
        if options["include_usage"] == true {
            (last["choices"], last["usage"]) = (json!([]), usage(made));
            chunks.push(last);
        }
        Ok(chunks
            .iter()
            .map(Value::to_string)
            .chain(["[DONE]".to_owned()])
            .map(|data| format!("data: {data}\n\n"))
            .collect())
    }

    fn prompt(&self, request: &Value) -> Option<String> {
        let Some(messages) = request["messages"].as_array() else {
            return Some(request["prompt"].as_str()?.to_owned());
        };
        // Many templates trim a message.
        let turn = |message: &Value| {
            Some(format!("{}:{}\n \n", message["role"].as_str()?, message["content"].as_str()?.trim_end()))
        };
        let text: String = messages.iter().map(turn).collect::<Option<_>>()?;
        Some(match request["continue_final_message"] == true && self.server != Server::Deaf {
            true => text.trim_end().to_owned(),
            false => text + "assistant:",
        })
    }

    /// Each token has one space or line break, by which a prompt's are counted.
    fn generate(&self, request: &Value, mut text: String) -> (Vec<String>, &'static str) {
        let default = (self.server != Server::Llama && request.get("prompt").is_some()).then_some(16);
        let limit = request["max_tokens"].as_u64().or(default);
        let mut tokens = Vec::new();
        while limit.is_none_or(|limit| (tokens.len() as u64) < limit) {
            let hash = crc32fast::hash(format!("{} {text}", self.version).as_bytes());
            let token = match hash % 40 {
                0 if limit.is_none() => return (tokens, "stop"),
                1..=4 => "\n".to_owned(),
                5..=7 if text.ends_with(|last: char| last.is_ascii_digit()) => ".\n".to_owned(),
                8 => " \"é\\".to_owned(),
                _ => format!(" w{}", hash % 997),
            };
            text += &token;
            tokens.push(token);
        }
        (tokens, "length")
    }
}
