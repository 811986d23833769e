//! Tokens, invitations, and the record of who did what.

use neap_spec::ids::{JobId, NodeName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    pub user: Option<String>,
    pub name: Option<String>,
    /// A duration.
    pub expires: Option<String>,
    pub models_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokenView {
    pub id: String,
    pub user: String,
    pub name: Option<String>,
    /// It opens its user's models at the gateways, and not the API.
    pub models_only: bool,
    /// The id of the token that it ends with.
    pub made_with: Option<String>,
    pub created_at: String,
    pub expires_at: String,
    pub expired: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewToken {
    /// It is given only this once.
    pub token: String,
    #[serde(flatten)]
    pub view: TokenView,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EventView {
    /// `?before=` with it gives earlier ones.
    #[serde(default)]
    pub cursor: String,
    pub at: String,
    pub user: String,
    /// The id of the token that was used; `null` for the socket.
    pub token: Option<String>,
    pub action: String,
    pub job: Option<JobId>,
    /// The job's.
    pub owner: Option<String>,
    pub detail: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum Member {
    Node,
    Gateway,
}

impl Member {
    pub fn word(self) -> &'static str {
        match self {
            Self::Node => "node",
            Self::Gateway => "gateway",
        }
    }
}

/// All that a node or a gateway needs to join.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Invitation {
    pub role: Member,
    pub name: NodeName,
    pub nats_url: String,
    /// In PEM.
    pub authority: String,
    /// Its key, in NATS's format.
    pub credentials: String,
}

/// The name of a model that has ended, which only its owner may use for now.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReservedName {
    pub name: String,
    pub user: String,
    pub until: String,
}
