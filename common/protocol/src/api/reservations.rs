//! Advance reservations: nodes that are set aside between two times.

use neap_spec::ids::{JobId, NodeName};
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

/// It names users or banks, or else is for `maintenance`.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(extend("examples" = [{ "nodes": ["gpu-01"], "users": ["alice"], "until": "2100-01-01T00:00:00Z" }]))]
pub struct ReservationRequest {
    pub nodes: Vec<String>,
    /// An RFC 3339 time in UTC [default: now]
    pub from: Option<String>,
    pub until: String,
    #[serde(default)]
    pub users: Vec<String>,
    /// The banks below these are included.
    #[serde(default)]
    pub banks: Vec<String>,
    /// Nothing may run on the nodes.
    #[serde(default)]
    pub maintenance: bool,
    pub reason: Option<String>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ReservationView {
    pub name: String,
    pub nodes: Vec<NodeName>,
    pub from: String,
    pub until: String,
    pub users: Vec<String>,
    pub banks: Vec<String>,
    pub maintenance: bool,
    pub reason: Option<String>,
    /// Whether it has begun.
    pub active: bool,
    /// Others' guaranteed work on its nodes that may not be over by its start. No such job is stopped.
    pub in_the_way: Vec<JobId>,
}

impl ReservationView {
    /// Whom or what it is for.
    pub fn holders(&self) -> String {
        let banks = self.banks.iter().map(|bank| format!("the bank {bank}"));
        let all = self.users.iter().cloned().chain(banks).chain(self.maintenance.then(|| "maintenance".to_owned()));
        Vec::from_iter(all).join(", ")
    }

    pub fn summary(&self) -> String {
        let (first, others) = (self.nodes.first().map_or("", |node| node.as_str()), self.nodes.len().saturating_sub(1));
        let more = if others > 0 { format!(" and {others} more") } else { String::new() };
        let reason = self.reason.as_ref().map(|reason| format!(": {reason}")).unwrap_or_default();
        format!("for {:.200}, on {first}{more}, from {} until {}{reason}", self.holders(), self.from, self.until)
    }
}
