//! Tells gateways of every user's tokens, so that they know a good one even if it opens no model.

use std::sync::Arc;

use neap_protocol::routes::KnownTokens;
use neap_scheduler::{State, Tokens};

/// They must fit in one message, beside routes.
const MOST_TOKENS: usize = 25_000;

#[derive(Default)]
pub struct TokenList {
    /// The state's own, which is replaced when it changes.
    tokens: Arc<Tokens>,
    pub version: (u64, u64),
}

impl TokenList {
    /// Returns whether they have changed.
    pub fn refresh(&mut self, state: &State, at: (u64, u64)) -> bool {
        let has_changed = !Arc::ptr_eq(&self.tokens, state.tokens());
        if has_changed {
            *self = Self { tokens: state.tokens().clone(), version: at };
        }
        has_changed
    }

    pub fn message(&self) -> KnownTokens {
        let all = self.tokens.iter().map(|(hash, token)| (hash.prefix(), token.expires_at));
        KnownTokens { version: self.version, expiries: all.take(MOST_TOKENS).collect() }
    }
}
