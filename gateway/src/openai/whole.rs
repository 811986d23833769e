//! Puts the chunks of a stream together, as the reply that a server gives when it is not asked to stream.

use serde_json::{Map, Value, json};

use super::Kind;

#[derive(Default)]
pub struct Whole {
    fields: Map<String, Value>,
    choice: Map<String, Value>,
    message: Map<String, Value>,
}

impl Whole {
    pub fn add(&mut self, chunk: &str) {
        let Ok(mut chunk) = serde_json::from_str::<Map<String, Value>>(chunk) else { return };
        if let Some(Value::Object(mut choice)) =
            chunk.get_mut("choices").and_then(|all| all.get_mut(0)).map(Value::take)
        {
            if let Some(Value::Object(delta)) = choice.shift_remove("delta") {
                merge(&mut self.message, delta, |key| key != "role");
            }
            merge(&mut self.choice, choice, |key| key == "text");
        }
        merge(&mut self.fields, chunk, |_| false);
    }

    pub fn finish(mut self, kind: Option<Kind>) -> String {
        if kind == Some(Kind::Chat) {
            self.message.entry("role").or_insert(json!("assistant"));
            let content = self.message.entry("content").or_insert(Value::Null);
            *content = json!(content.as_str().unwrap_or_default());
            self.choice.insert("message".to_owned(), self.message.into());
            self.fields.entry("object").and_modify(|object| *object = json!("chat.completion"));
        }
        self.fields.insert("choices".to_owned(), json!([self.choice]));
        Value::from(self.fields).to_string()
    }
}

/// Text is appended, and any other value replaces the one before.
fn merge(whole: &mut Map<String, Value>, part: Map<String, Value>, is_text: impl Fn(&str) -> bool) {
    for (key, value) in part {
        match (whole.get_mut(&key), value) {
            (Some(Value::String(text)), Value::String(more)) if is_text(&key) => *text += &more,
            (Some(_), Value::Null) => {}
            (_, value) => _ = whole.insert(key, value),
        }
    }
}
