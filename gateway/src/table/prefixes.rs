//! Which replicas have been sent which beginnings of prompts, and so probably have them cached.
//!
//! A prompt is the bytes of its JSON, so no tokenizer is needed. Only keyed hashes of them are kept.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hasher, RandomState};

use neap_spec::ids::JobId;

use crate::openai::Object;

/// In the order in which templates usually put them. The name matters, since each adapter has its own cache.
const PROMPT_FIELDS: [&str; 8] =
    ["model", "cache_salt", "tools", "system", "instructions", "messages", "prompt", "input"];
const MIN_BLOCK_BYTES: usize = 128;
/// A block is this part of the bytes before it, so a prompt of a megabyte has about 120.
const BLOCK_FRACTION: usize = 16;
/// Two generations are kept, each in a table of 2^19 entries and 17 MiB.
const GENERATION_BLOCKS: usize = 450_000;
/// A beginning that this many prompts share for each replica that has it, such as a system prompt, earns another copy.
const SHARES_PER_COPY: u32 = 6;

/// A set of one model's replicas, with a bit for each. Beyond 128 replicas, some share a bit.
pub type Holders = u128;

#[derive(Default)]
pub struct Prompt {
    /// The length and hash of each beginning that ends with a block.
    blocks: Vec<(u32, u64)>,
    pub bytes: u32,
}

impl Prompt {
    pub fn new(key: &RandomState, job: JobId, request: &Object) -> Self {
        let (mut prompt, mut hasher) = (Self::default(), key.build_hasher());
        hasher.write_u64(job.0);
        let (mut length, mut end) = (0, MIN_BLOCK_BYTES);
        for mut rest in PROMPT_FIELDS.iter().filter_map(|key| request.raw(key)).map(str::as_bytes) {
            while !rest.is_empty() {
                let part;
                (part, rest) = rest.split_at(rest.len().min(end - length));
                hasher.write(part);
                length += part.len();
                if length == end {
                    prompt.blocks.push((length as u32, hasher.finish()));
                    end += MIN_BLOCK_BYTES.max(end / BLOCK_FRACTION);
                }
            }
        }
        Self { bytes: length as u32, ..prompt }
    }
}

#[derive(Clone, Copy, Default)]
struct Block {
    /// [`Holders`], as bytes that need no alignment.
    holders: [u8; 16],
    /// How many prompts have parted from the others here.
    shares: u32,
    /// The length of the last prompt whose match ended here. A conversation only grows, so it adds no shares.
    last_bytes: u32,
}

#[derive(Default)]
pub struct Index {
    recent: HashMap<u64, Block>,
    older: HashMap<u64, Block>,
}

/// How much of one prompt each replica has.
#[derive(Default)]
pub struct Matches {
    /// The longest first.
    beginnings: Vec<(u32, Holders)>,
    /// The bytes that are worth caching on any replica.
    pub common: u32,
}

impl Matches {
    pub fn cached_on(&self, replica: Holders) -> u32 {
        self.beginnings.iter().find(|(_, holders)| holders & replica != 0).map_or(0, |&(bytes, _)| bytes)
    }
}

impl Index {
    fn get(&self, hash: u64) -> Option<Block> {
        self.recent.get(&hash).or_else(|| self.older.get(&hash)).copied()
    }

    pub fn find(&self, prompt: &Prompt, live: Holders) -> Matches {
        let mut found = Matches::default();
        for (bytes, block) in prompt.blocks.iter().map_while(|&(bytes, hash)| Some((bytes, self.get(hash)?))) {
            let holders = Holders::from_ne_bytes(block.holders) & live;
            found.beginnings.pop_if(|(_, shorter)| *shorter == holders);
            found.beginnings.push((bytes, holders));
            if block.shares >= SHARES_PER_COPY * holders.count_ones().max(1) {
                found.common = bytes;
            }
        }
        found.beginnings.reverse();
        found
    }

    pub fn record(&mut self, prompt: &Prompt, replica: Holders) {
        if self.recent.len() + prompt.blocks.len() > GENERATION_BLOCKS {
            std::mem::swap(&mut self.recent, &mut self.older);
            self.recent.clear();
        }
        let matched = prompt.blocks.iter().take_while(|&&(_, hash)| self.get(hash).is_some()).count();
        for (count, &(_, hash)) in (1..).zip(&prompt.blocks) {
            let mut block = self.get(hash).unwrap_or_default();
            block.holders = (Holders::from_ne_bytes(block.holders) | replica).to_ne_bytes();
            if count == matched {
                block.shares = block.shares.saturating_add((prompt.bytes <= block.last_bytes).into());
                block.last_bytes = prompt.bytes;
            }
            self.recent.insert(hash, block);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn prompts() -> impl Fn(u64, &str) -> Prompt {
        let key = RandomState::new();
        move |job, text| {
            Prompt::new(&key, JobId(job), &Object::parse(format!(r#"{{"prompt":"{text}"}}"#).as_bytes()).unwrap())
        }
    }

    #[test]
    fn each_replica_matches_as_far_as_it_was_sent_the_same_text_for_the_same_model() {
        let (prompt, mut index, start) = (prompts(), Index::default(), "a".repeat(1000));
        index.record(&prompt(1, &format!("{start}{}", "b".repeat(9000))), 1);
        index.record(&prompt(1, &format!("{start}{}", "c".repeat(9000))), 2);
        let next = format!("{start}{}", "b".repeat(20_000));
        let found = index.find(&prompt(1, &next), 7);
        assert!((9400..=10_001).contains(&found.cached_on(1)));
        assert_eq!([found.cached_on(2), found.cached_on(4)], [896, 0]);
        assert_eq!(index.find(&prompt(2, &next), 7).cached_on(1), 0);
    }

    #[test]
    fn a_system_prompt_becomes_common_and_a_long_conversation_does_not() {
        let (prompt, mut index) = (prompts(), Index::default());
        let (system, conversation) = ("s".repeat(100_000), |turns: usize| prompt(1, &"c".repeat(100_000 + 10 * turns)));
        for turn in 0..20 {
            index.record(&prompt(1, &format!("{system} question {}", turn % 10)), 1);
            index.record(&conversation(turn), 1);
        }
        assert!(index.find(&prompt(1, &system), 3).common > 90_000);
        assert_eq!(index.find(&conversation(20), 3).common, 0);
    }

    #[test]
    fn the_index_is_bounded_and_keeps_what_is_in_use() {
        let (kept, mut index) = (prompts()(1, &"k".repeat(1000)), Index::default());
        for first in (0..3 * GENERATION_BLOCKS as u64).step_by(10_000) {
            index.record(&Prompt { blocks: (first..first + 10_000).map(|hash| (1, hash)).collect(), bytes: 1 }, 1);
            index.record(&kept, if first == 0 { 2 } else { 1 });
        }
        assert!(index.recent.capacity() + index.older.capacity() < 1 << 20);
        assert!(index.get(0).is_none() && index.find(&kept, 3).cached_on(2) > 0);
    }
}
