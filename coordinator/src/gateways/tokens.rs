//! The list of all users' tokens, with which gateways tell a valid token without access from an invalid one.

use std::sync::Arc;

use neap_protocol::routes::KnownTokens;
use neap_scheduler::{State, Tokens};

/// The most tokens that fit in one message, beside the routes.
const MAX_TOKENS: usize = 8000;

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
        let mut message = KnownTokens { version: self.version, ..KnownTokens::default() };
        for (hash, token) in self.tokens.iter().take(MAX_TOKENS) {
            message.expiries.insert(hash.prefix(), token.expires_at);
            message.users.entry(token.user.clone()).or_default().push(hash.prefix());
        }
        message
    }
}
