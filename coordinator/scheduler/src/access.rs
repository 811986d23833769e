//! Making and revoking tokens and keys, and recording who did what. The API decides who may.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_protocol::token::TokenHash;
use neap_spec::ids::JobId;
use neap_spec::units::Time;

use crate::event::Event;
use crate::state::{AccessEvent, Act, Token, Tokens};
use crate::{Refusal, Scheduler, State};

const MOST_TOKENS: usize = 100;

impl State {
    pub fn tokens(&self) -> &Arc<Tokens> {
        &self.access.tokens
    }

    pub fn revoked_keys(&self) -> &BTreeSet<String> {
        &self.access.revoked_keys
    }

    pub fn has_issued(&self, key: &str) -> bool {
        self.access.issued_keys.contains(key)
    }

    /// Those that are not yet in the archive, oldest first.
    pub fn acts(&self) -> impl ExactSizeIterator<Item = &Act> {
        self.access.acts.iter()
    }

    pub fn earliest_act(&self) -> Option<Time> {
        self.access.earliest_act
    }

    pub fn wall_time(&self) -> Time {
        self.moment().wall
    }

    /// The job that the caller's idempotency key has already acted on.
    pub fn receipt(&self, caller: &str, key: &str) -> Option<JobId> {
        self.receipts.find(caller, key).map(|(_, job)| job)
    }

    pub(crate) fn model_tokens(&self, user: &str) -> BTreeMap<TokenHash, Time> {
        let own = self.access.tokens.iter().filter(|(_, token)| token.user == user);
        own.map(|(hash, token)| (hash.clone(), token.expires_at)).collect()
    }
}

impl Scheduler {
    pub fn create_token(&mut self, hash: TokenHash, token: Token) -> Result<(), Refusal> {
        if token.parent.as_ref().is_some_and(|parent| self.state.tokens().keys().all(|hash| hash.id() != parent)) {
            return Err(Refusal::Forbidden("your token has just been revoked; `neap login` with another".to_owned()));
        }
        let (expired, live): (BTreeMap<_, _>, BTreeMap<_, _>) =
            self.state.model_tokens(&token.user).into_iter().partition(|&(_, end)| end <= token.created_at);
        if live.len() >= MOST_TOKENS {
            let user = token.user;
            return Err(Refusal::Conflict(format!(
                "a user may have {MOST_TOKENS} tokens, and {user} has that many; revoke one from `neap token list`"
            )));
        }
        expired.into_keys().for_each(|hash| self.remove_token(hash));
        self.emit(Event::Access(AccessEvent::TokenCreated { hash, token }));
        Ok(())
    }

    /// Also those made with it, or a thief would only have to make another. Returns how many of those there were.
    pub fn revoke_token(&mut self, hash: TokenHash) -> usize {
        let (mut doomed, mut count) = (vec![hash], 0);
        while let Some(hash) = doomed.pop() {
            let children = self.state.tokens().iter().filter(|(_, token)| token.parent.as_deref() == Some(hash.id()));
            doomed.extend(children.map(|(child, _)| child.clone()));
            self.remove_token(hash);
            count += 1;
        }
        count - 1
    }

    fn remove_token(&mut self, hash: TokenHash) {
        self.emit(Event::Access(AccessEvent::TokenRemoved { hash }));
    }

    pub fn issue_key(&mut self, key: String) {
        self.emit(Event::Access(AccessEvent::KeyIssued { key }));
    }

    pub fn revoke_key(&mut self, key: String) {
        if !self.state.access.revoked_keys.contains(&key) {
            self.emit(Event::Access(AccessEvent::KeyRevoked { key }));
        }
    }

    /// Gives the act its number and its time.
    pub fn record(&mut self, act: Act) {
        let act = Act { number: self.state.access.last_act + 1, at: self.state.wall_time(), ..act };
        self.emit(Event::Access(AccessEvent::Acted(act)));
    }

    /// Call this once the archive holds them.
    pub fn retire_acts(&mut self, through: u64) {
        self.emit(Event::Access(AccessEvent::ActsArchived { through }));
    }
}
