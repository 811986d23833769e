//! Reads the counts of tokens that servers put in their replies.

use memchr::memmem;
use serde::Deserialize;

use super::Object;

const KEY: &[u8] = b"\"usage\"";
const MAX_USAGE_BYTES: usize = 4096;

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize)]
#[serde(default)]
pub struct Tokens {
    #[serde(rename = "prompt_tokens", alias = "input_tokens")]
    pub prompt: u64,
    #[serde(rename = "completion_tokens", alias = "output_tokens")]
    pub completion: u64,
}

/// llama.cpp's counts.
#[derive(Deserialize)]
struct Timings {
    #[serde(default)]
    cache_n: u32,
    prompt_n: u32,
    predicted_n: u32,
}

impl Tokens {
    /// The counts so far, if a chunk has them.
    pub fn of_chunk(chunk: &Object) -> Option<Self> {
        let from_timings = |timings: Timings| Self {
            prompt: u64::from(timings.cache_n) + u64::from(timings.prompt_n),
            completion: timings.predicted_n.into(),
        };
        chunk.get("usage").or_else(|| chunk.get("timings").map(from_timings))
    }
}

/// Finds `usage` in a reply of any shape, as it passes. A quote inside a string is escaped, so text cannot imitate it.
#[derive(Default)]
pub struct TokenMeter {
    /// Counts only grow, and Anthropic's streams give the two in different events.
    pub most: Tokens,
    /// The end of the bytes before, in case `usage` began there.
    carried: Vec<u8>,
}

impl TokenMeter {
    pub fn read(&mut self, bytes: &[u8]) {
        let mut joined = std::mem::take(&mut self.carried);
        let bytes = if joined.is_empty() {
            bytes
        } else {
            joined.extend_from_slice(bytes);
            &joined
        };
        for at in memmem::find_iter(bytes, KEY) {
            let value = bytes[at + KEY.len()..].trim_ascii_start();
            let value = value.strip_prefix(b":").unwrap_or(value);
            // A skipped number that is cut off after one of these characters would be a syntax error.
            let cut = value.iter().rev().take(2).take_while(|byte| b"-+.eE".contains(byte)).count();
            match Tokens::deserialize(&mut serde_json::Deserializer::from_slice(&value[..value.len() - cut])) {
                Ok(Tokens { prompt, completion }) => {
                    self.most = Tokens {
                        prompt: self.most.prompt.max(prompt),
                        completion: self.most.completion.max(completion),
                    };
                }
                Err(error) if error.is_eof() && bytes.len() - at < MAX_USAGE_BYTES => {
                    return self.carried.extend_from_slice(&bytes[at..]);
                }
                Err(_) => {}
            }
        }
        let begun = (1..KEY.len()).rfind(|&length| bytes.ends_with(&KEY[..length]));
        self.carried.extend_from_slice(&KEY[..begun.unwrap_or(0)]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn usage_is_found_in_each_makers_reply_wherever_it_is_split() {
        for reply in [
            r#"{"text": "\"usage\": {\"prompt_tokens\": 99}", "usage" : {"prompt_tokens": 12, "completion_tokens": 34}}"#,
            r#"data: {"usage":null} data: {"response":{"usage":{"input_tokens":12,"more":{"a":1},"output_tokens":34}}}"#,
            r#"{"message":{"usage":{"input_tokens":12,"output_tokens":1}}} {"usage":{"output_tokens":34}}"#,
            r#"{"usage":{"prompt_tokens":12,"cost":1.5e-05,"credit":-1E+2,"completion_tokens":34}}"#,
        ] {
            for size in 1..=reply.len() {
                let mut meter = TokenMeter::default();
                reply.as_bytes().chunks(size).for_each(|piece| meter.read(piece));
                assert_eq!(meter.most, Tokens { prompt: 12, completion: 34 }, "{reply} in pieces of {size}");
            }
        }
    }
}
