//! Tokens, invitations, login nodes, the audit log and reserved names.

use neap_spec::ids::{JobId, NodeName};
use neap_spec::words;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct TokenRequest {
    pub user: Option<String>,
    pub name: Option<String>,
    /// How long the token lasts, like `30d`.
    pub expires: Option<String>,
    pub models_only: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct TokenView {
    pub id: String,
    pub user: String,
    pub name: Option<String>,
    /// The token works for its user's models at the gateways, and not for the API.
    pub models_only: bool,
    /// The id of the token or login node that this one was created with. Revoking that revokes this one too.
    pub made_with: Option<String>,
    pub created_at: String,
    pub expires_at: String,
    pub expired: bool,
}

#[derive(Serialize, Deserialize, JsonSchema)]
pub struct NewToken {
    /// The token itself. It cannot be retrieved again.
    pub token: String,
    #[serde(flatten)]
    pub view: TokenView,
}

#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct EventView {
    /// Pass this as `?before=` to get earlier events.
    pub cursor: String,
    pub at: String,
    pub user: String,
    /// The id of the token or login node that was used, or `job-ID` for a job's credential; `null` for the socket.
    /// It is `automatic` for what neap did or saw by itself.
    pub token: Option<String>,
    pub action: String,
    pub job: Option<JobId>,
    /// The job's owner.
    pub owner: Option<String>,
    pub detail: String,
}

words!(Member { Node = "node", Gateway = "gateway" });

/// All that a node or a gateway needs to join.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct Invitation {
    pub role: Member,
    pub name: NodeName,
    pub nats_url: String,
    /// The certificate of the cluster's authority, in PEM.
    pub authority: String,
    /// The member's key, as a NATS credentials file.
    pub credentials: String,
}

/// A host that is trusted to say which of its Unix users is calling.
#[derive(Clone, Debug, Serialize, Deserialize, JsonSchema)]
pub struct LoginNodeView {
    pub name: NodeName,
    /// Stands for the host and its present key, in events and in the tokens that were made there.
    pub id: String,
    /// Whether administrators have their powers there.
    pub administrators: bool,
    pub added_at: String,
}

/// All that a login node needs to join.
#[derive(Serialize, Deserialize, JsonSchema)]
pub struct LoginNodeInvitation {
    pub name: NodeName,
    /// The coordinators' URLs.
    pub urls: Vec<String>,
    /// The certificate of the cluster's authority, in PEM.
    pub authority: String,
    /// The fingerprint by which clients know the coordinators, or `null` if the system's authorities do.
    pub pin: Option<String>,
    /// The key with which the host signs. It cannot be retrieved again.
    pub key: String,
}

/// The name of an ended model, which is reserved for its owner for a time.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReservedName {
    pub name: String,
    pub user: String,
    pub until: String,
}
