//! The list of all users' tokens, with which gateways tell a valid token without access from an invalid one.

use std::sync::Arc;

use neap_protocol::routes::KnownTokens;
use neap_scheduler::{State, Tokens};

/// The most tokens that fit in one message, beside the routes.
const MAX_TOKENS: usize = 25_000;

#[derive(Default)]
pub struct TokenList {
    /// The state's own `Arc`. The state replaces it on a change, so comparing pointers detects one.
    tokens: Arc<Tokens>,
    pub version: (u64, u64),
}

impl TokenList {
    /// Returns whether the tokens have changed.
    pub fn refresh(&mut self, state: &State, at: (u64, u64)) -> bool {
        let has_changed = !Arc::ptr_eq(&self.tokens, state.tokens());
        if has_changed {
            *self = Self { tokens: state.tokens().clone(), version: at };
        }
        has_changed
    }

    pub fn message(&self) -> KnownTokens {
        let all = self.tokens.iter().map(|(hash, token)| (hash.prefix(), token.expires_at));
        KnownTokens { version: self.version, expiries: all.take(MAX_TOKENS).collect() }
    }
}
