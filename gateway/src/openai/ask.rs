//! A client's request: whether its reply can be continued, and the body that asks a replica for the rest.

use bytes::Bytes;
use serde_json::value::RawValue;

use super::object::{Object, is_blank, quote};

/// The fields that mean the same when a reply is continued. Any other may constrain the reply as a whole, as a grammar
/// does, and servers add such fields all the time.
const PLAIN_FIELDS: &[&str] = &[
    "cache_prompt",
    "cache_salt",
    "chat_template_kwargs",
    "frequency_penalty",
    "ignore_eos",
    "logit_bias",
    "metadata",
    "min_p",
    "model",
    "parallel_tool_calls",
    "presence_penalty",
    "priority",
    "prompt_cache_key",
    "repeat_penalty",
    "repetition_penalty",
    "safety_identifier",
    "seed",
    "service_tier",
    "stop",
    "stop_token_ids",
    "stream",
    "stream_options",
    "temperature",
    "timings_per_token",
    "top_k",
    "top_p",
    "typical_p",
    "user",
];
/// A reply this short costs less to generate again than to stream.
const BRIEF_TOKENS: u64 = 32;
const LIMIT_FIELDS: [&str; 2] = ["max_completion_tokens", "max_tokens"];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Kind {
    Chat,
    Completion,
}

impl Kind {
    fn of_path(path: &str) -> Option<Self> {
        [Self::Chat, Self::Completion].into_iter().find(|kind| kind.path() == path)
    }

    pub fn path(self) -> &'static str {
        match self {
            Self::Chat => "/v1/chat/completions",
            Self::Completion => "/v1/completions",
        }
    }
}

/// How a server is asked to count the tokens of a stream.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Counting {
    /// `stream_options.continuous_usage_stats`, as in vLLM and SGLang.
    RunningUsage,
    /// `timings_per_token`, as in llama.cpp.
    Timings,
    /// `stream_options.include_usage`, which gives only the total.
    FinalUsage,
}

/// What a probe has shown of a server that streams one kind of reply.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Ability {
    pub counting: Counting,
    pub can_continue: bool,
    /// The limit that the server applies to a request without one.
    pub default_limit: Option<u64>,
}

#[derive(Default)]
pub struct Ask {
    pub body: Bytes,
    pub kind: Option<Kind>,
    pub is_streamed: bool,
    pub wants_usage: bool,
    pub wants_running_usage: bool,
    pub wants_timings: bool,
    pub limit: Option<u64>,
    /// Whether the request is for one reply of free text.
    pub is_plain: bool,
}

impl Ask {
    /// `fields` are those of `body`.
    pub fn new(path: &str, body: Bytes, fields: &Object) -> Self {
        let (kind, options) = (Kind::of_path(path), fields.get::<Object>("stream_options").unwrap_or_default());
        Self {
            body,
            // A server may take "yes" or 1 for true.
            kind: kind.filter(|_| matches!(fields.raw("stream"), None | Some("true" | "false"))),
            is_streamed: fields.is_true("stream"),
            wants_usage: options.is_true("include_usage"),
            wants_running_usage: options.is_true("include_usage") && options.is_true("continuous_usage_stats"),
            wants_timings: fields.is_true("timings_per_token"),
            limit: LIMIT_FIELDS.iter().find_map(|key| fields.get(key)),
            is_plain: kind.is_some_and(|kind| is_plain(kind, fields)),
        }
    }

    /// Whether the gateway reads the reply token by token, even if the client wants it whole.
    pub fn is_followed(&self, ability: Ability) -> bool {
        self.is_plain && ability.can_continue && (self.is_streamed || !self.is_brief())
    }

    pub fn is_brief(&self) -> bool {
        self.limit.is_some_and(|limit| limit <= BRIEF_TOKENS)
    }

    /// The body for a stream with counts of tokens, which goes on after `text` of `made` tokens.
    pub fn body_for(&self, ability: Ability, text: &str, made: u64) -> Bytes {
        let Some(mut fields) = Object::parse(&self.body) else { return self.body.clone() };
        let is_followed = self.is_followed(ability);
        let mut options = fields.get::<Object>("stream_options").unwrap_or_default();
        // llama.cpp ends every stream with its counts.
        if ability.counting != Counting::Timings || !self.is_streamed {
            options.set("include_usage", "true");
            if is_followed && ability.counting == Counting::RunningUsage {
                options.set("continuous_usage_stats", "true");
            }
            fields.set("stream_options", options.to_string());
        }
        if is_followed && ability.counting == Counting::Timings {
            fields.set("timings_per_token", "true");
        }
        fields.set("stream", "true");
        if !text.is_empty() {
            append(&mut fields, text);
            if let Some(limit) = self.limit.or(ability.default_limit) {
                let left = limit.saturating_sub(made).to_string();
                if fields.raw("max_completion_tokens").is_some() {
                    fields.set("max_completion_tokens", left.clone());
                }
                fields.set("max_tokens", left);
            }
        }
        fields.to_string().into()
    }
}

fn is_plain(kind: Kind, fields: &Object) -> bool {
    let is_plain_field = |(key, value): (&str, &str)| match key {
        // These two are true by default, so a blank value means something.
        "add_generation_prompt" => value != "false" || fields.is_true("continue_final_message"),
        "include_reasoning" => value != "false",
        _ if is_blank(value) || PLAIN_FIELDS.contains(&key) => true,
        _ if LIMIT_FIELDS.contains(&key) => value.parse::<u32>().is_ok_and(|limit| limit > 0) || value == "-1",
        "n" | "best_of" => value == "1",
        "tool_choice" => fields.raw("tools").is_none_or(is_blank),
        "response_format" => fields.get::<Object>(key).is_some_and(|format| format.raw("type") == Some("\"text\"")),
        "messages" | "continue_final_message" => kind == Kind::Chat,
        "prompt" => kind == Kind::Completion,
        _ => false,
    };
    let has_open_end = match kind {
        Kind::Completion => fields.raw("prompt").is_some_and(|prompt| prompt.starts_with('"')),
        // Unless it is told, one server continues a last assistant message and another answers it.
        Kind::Chat => last_message(fields).is_some_and(|(_, last)| {
            let is_begun = last.raw("role") == Some("\"assistant\"");
            is_begun == fields.is_true("continue_final_message")
                && (!is_begun || last.raw("content").is_some_and(|content| content.starts_with('"')))
        }),
    };
    has_open_end && fields.fields().all(is_plain_field)
}

/// The last message, after the others.
fn last_message<'a>(fields: &'a Object) -> Option<(Vec<&'a RawValue>, Object<'a>)> {
    let mut messages: Vec<&RawValue> = fields.get("messages")?;
    let last = Object::parse(messages.pop()?.get().as_bytes())?;
    Some((messages, last))
}

/// Adds the reply so far to a plain request's prompt.
fn append(fields: &mut Object, text: &str) {
    let quoted = quote(text);
    let joined = |start: Option<&str>| match start.and_then(|start| start.strip_suffix('"')) {
        Some(start) => format!("{start}{}", &quoted[1..]),
        None => quoted.clone(),
    };
    let Some((earlier, mut last)) = last_message(fields) else {
        return fields.set("prompt", joined(fields.raw("prompt")));
    };
    let mut messages: String = earlier.iter().flat_map(|message| [message.get(), ","]).collect();
    if fields.is_true("continue_final_message") {
        last.set("content", joined(last.raw("content")));
        messages += &last.to_string();
    } else {
        messages += &format!(r#"{last},{{"role":"assistant","content":{quoted}}}"#);
    }
    fields.set("messages", format!("[{messages}]"));
    fields.set("continue_final_message", "true");
    fields.set("add_generation_prompt", "false");
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    const VLLM: Ability = Ability { counting: Counting::RunningUsage, can_continue: true, default_limit: Some(16) };

    fn ask(kind: Kind, more: &str) -> Ask {
        let start =
            if kind == Kind::Chat { r#""messages":[{"role":"user","content":"Hi"}]"# } else { r#""prompt":"a\"""# };
        let body = Bytes::from(format!("{{{start}{}{more}}}", if more.is_empty() { "" } else { "," }));
        Ask::new(kind.path(), body.clone(), &Object::parse(&body).unwrap())
    }

    fn rest(ask: &Ask) -> Value {
        serde_json::from_slice(&ask.body_for(VLLM, " \"é\"", 3)).unwrap()
    }

    #[test]
    fn only_one_reply_of_free_text_is_plain() {
        for more in
            [r#""n":1,"tools":[],"tool_choice":"auto","logprobs":false"#, r#""response_format":{"type":"text"}"#]
        {
            assert!(ask(Kind::Chat, more).is_plain, "{more}");
        }
        for more in [
            r#""n":2"#,
            r#""tools":[{}]"#,
            r#""logprobs":true"#,
            r#""response_format":{"type":"json_object"}"#,
            r#""next_years_grammar":"a""#,
            r#""max_tokens":"9""#,
            r#""add_generation_prompt":false"#,
            r#""continue_final_message":true"#,
            r#""messages":[{"role":"assistant","content":"Once"}]"#,
            r#""messages":[]"#,
        ] {
            assert!(!ask(Kind::Chat, more).is_plain, "{more}");
        }
        for more in [r#""prompt":["a","b"]"#, r#""echo":true"#, r#""logprobs":0"#, r#""suffix":"z""#] {
            assert!(!ask(Kind::Completion, more).is_plain, "{more}");
        }
    }

    #[test]
    fn the_rest_is_asked_for_with_the_text_so_far_and_a_lower_limit() {
        let chat = rest(&ask(Kind::Chat, r#""max_completion_tokens":10"#));
        assert_eq!(chat["messages"][1], json!({"role": "assistant", "content": " \"é\""}));
        assert_eq!([&chat["max_completion_tokens"], &chat["max_tokens"]], [7, 7]);
        assert_eq!([&chat["continue_final_message"], &chat["add_generation_prompt"]], [true, false]);

        let begun = ask(Kind::Chat, r#""messages":[{"role":"assistant","content":"A"}],"continue_final_message":true"#);
        assert!(begun.is_plain);
        assert_eq!(rest(&begun)["messages"], json!([{"role": "assistant", "content": "A \"é\""}]));

        let completion = rest(&ask(Kind::Completion, ""));
        assert_eq!((&completion["prompt"], &completion["max_tokens"]), (&json!("a\" \"é\""), &json!(13)));
    }

    #[test]
    fn other_fields_keep_their_exact_text() {
        let body = ask(Kind::Completion, r#""seed":18446744073709551617,"top_p":0.10"#).body_for(VLLM, "", 0);
        assert!(str::from_utf8(&body).unwrap().contains(r#""seed":18446744073709551617,"top_p":0.10"#));
    }
}
