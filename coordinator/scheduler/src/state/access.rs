//! Tokens, login nodes, NATS keys and the audit log. Snapshots store these types.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;

use neap_protocol::token::TokenHash;
use neap_spec::ids::{JobId, NodeName};
use neap_spec::job::Association;
use neap_spec::units::Time;
use serde::{Deserialize, Serialize};

use super::State;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Access {
    /// The API shares this map, so that it can check a token without asking the scheduler.
    pub tokens: Arc<Tokens>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub login_nodes: Arc<LoginNodes>,
    /// The public NATS keys that nodes and gateways have been given, less those that were revoked.
    pub issued_keys: BTreeSet<String>,
    pub revoked_keys: BTreeSet<String>,
    /// The audit events that are not yet in the archive, oldest first.
    #[serde(rename = "acts")]
    pub audit_events: VecDeque<AuditEvent>,
    /// The number of the latest audit event.
    #[serde(rename = "last_act")]
    pub last_audit_number: u64,
    /// The time of the earliest audit event, at which a search of the archive can stop.
    #[serde(rename = "earliest_act")]
    pub earliest_audit_time: Option<Time>,
}

pub type Tokens = BTreeMap<TokenHash, Token>;

/// An API token, without its secret. Its times are by the wall clock.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Token {
    pub user: String,
    /// A label that its owner chose.
    pub name: Option<String>,
    /// Whether the token opens only its user's models at the gateways, and not the API.
    pub models_only: bool,
    /// The id of the token or login node that created this one. Removing the parent removes this token too.
    pub parent: Option<String>,
    pub created_at: Time,
    pub expires_at: Time,
}

pub type LoginNodes = BTreeMap<NodeName, LoginNode>;

/// A host that is trusted to say which of its Unix users is calling.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LoginNode {
    /// The public half of the key that it signs with, in hex.
    pub key: String,
    /// Whether administrators have their powers there.
    pub administrators: bool,
    pub added_at: Time,
}

impl LoginNode {
    /// Stands for the host and this key of its, where a token's id would.
    pub fn id(&self, name: &NodeName) -> String {
        format!("{name}/{:.6}", self.key)
    }
}

/// A change that a user made, or that neap made or saw by itself.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct AuditEvent {
    /// Counts up from 1.
    pub number: u64,
    /// The time, by the wall clock.
    pub at: Time,
    pub user: String,
    /// The id of the token that was used, or `None` for a request through the socket.
    pub token: Option<String>,
    pub action: String,
    pub detail: String,
    /// The job that was changed, and its owner.
    pub job: Option<(JobId, Association)>,
}

impl AuditEvent {
    pub fn automatic(action: &str, detail: String) -> Self {
        Self {
            user: "neap".to_owned(),
            token: Some("automatic".to_owned()),
            action: action.to_owned(),
            detail,
            ..Self::default()
        }
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum AccessEvent {
    TokenCreated {
        hash: TokenHash,
        token: Token,
    },
    /// A token was revoked, or has expired.
    TokenRemoved {
        hash: TokenHash,
    },
    LoginNodeAdded {
        name: NodeName,
        node: LoginNode,
    },
    LoginNodeRemoved {
        name: NodeName,
    },
    KeyIssued {
        key: String,
    },
    KeyRevoked {
        key: String,
    },
    #[serde(rename = "acted")]
    Audited(AuditEvent),
    /// The audit events up to this number are in the archive, and leave memory.
    #[serde(rename = "acts-archived")]
    AuditEventsArchived {
        through: u64,
    },
}

impl State {
    pub fn tokens(&self) -> &Arc<Tokens> {
        &self.access().tokens
    }

    /// When each of the user's tokens expires.
    pub(crate) fn token_expiries(&self, user: &str) -> BTreeMap<TokenHash, Time> {
        let own = self.access().tokens.iter().filter(|(_, token)| token.user == user);
        own.map(|(hash, token)| (hash.clone(), token.expires_at)).collect()
    }
}
