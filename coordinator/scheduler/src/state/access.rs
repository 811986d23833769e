//! Tokens, revoked keys, and the record of who did what. Snapshots store these: add fields with defaults.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use neap_protocol::token::TokenHash;
use neap_spec::ids::JobId;
use neap_spec::job::Association;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::State;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Access {
    /// Shared with the API, which checks tokens without asking the loop.
    pub tokens: Arc<Tokens>,
    /// The public NATS keys that nodes and gateways have been given, and those that were taken back.
    pub issued_keys: BTreeSet<String>,
    pub revoked_keys: BTreeSet<String>,
    /// Those that are not yet in the archive, oldest first.
    pub acts: VecDeque<Act>,
    pub last_act: u64,
    /// Where a search of the archive can stop.
    pub earliest_act: Option<Time>,
}

pub type Tokens = BTreeMap<TokenHash, Token>;

/// Its times are the wall clock's.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub user: String,
    pub name: Option<String>,
    pub models_only: bool,
    /// The id of the token that it was made with, and ends with.
    pub parent: Option<String>,
    pub created_at: Time,
    pub expires_at: Time,
}

/// A change that somebody made.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Act {
    pub number: u64,
    /// By the wall clock.
    pub at: Time,
    pub user: String,
    /// The id of the token, unless it came through the socket.
    pub token: Option<String>,
    pub action: String,
    pub detail: String,
    pub job: Option<(JobId, Association)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AccessEvent {
    TokenCreated {
        hash: TokenHash,
        token: Token,
    },
    /// It was revoked, or has expired.
    TokenRemoved {
        hash: TokenHash,
    },
    KeyIssued {
        key: String,
    },
    KeyRevoked {
        key: String,
    },
    Acted(Act),
    ActsArchived {
        through: u64,
    },
}

impl State {
    pub fn tokens(&self) -> &Arc<Tokens> {
        &self.access().tokens
    }

    pub fn revoked_keys(&self) -> &BTreeSet<String> {
        &self.access().revoked_keys
    }

    pub fn has_issued(&self, key: &str) -> bool {
        self.access().issued_keys.contains(key)
    }

    /// Those that are not yet in the archive, oldest first.
    pub fn acts(&self) -> impl ExactSizeIterator<Item = &Act> {
        self.access().acts.iter()
    }

    pub fn earliest_act(&self) -> Option<Time> {
        self.access().earliest_act
    }

    pub(crate) fn model_tokens(&self, user: &str) -> BTreeMap<TokenHash, Time> {
        let own = self.access().tokens.iter().filter(|(_, token)| token.user == user);
        own.map(|(hash, token)| (hash.clone(), token.expires_at)).collect()
    }
}
