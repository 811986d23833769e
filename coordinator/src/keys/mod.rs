//! The cluster's NATS keys.
//!
//! NATS trusts whatever the cluster's secret has signed, so adding a node changes no server's configuration. Every key
//! is derived from that secret, a role and a generation. A role's current key is the first generation that is not
//! revoked.

mod jwt;
mod registry;
mod role;

use std::collections::BTreeSet;
use std::path::Path;

use anyhow::{Context, Result};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use neap_files::text_file;
use neap_service::token;
use neap_spec::units::Time;
use nkeys::{KeyPair, KeyPairType};
pub use registry::{Registry, ServerFacts};
use ring::hmac;
pub use role::Role;
use serde_json::{Map, Value, json};

/// The time given to revocations. NATS revokes what was issued before that time, and a revoked key is never reissued.
const END_OF_TIME: u64 = 253_402_300_799;
const UNLIMITED: i64 = -1;

#[derive(Clone)]
pub struct Keys {
    secret: [u8; 32],
}

impl Keys {
    pub fn generate() -> Self {
        Self { secret: token::random_bytes() }
    }

    pub fn read(file: &Path) -> Result<Self> {
        Self::parse(&text_file::read(file)?)
            .with_context(|| format!("{} is not a cluster's secret; copy it from another server", file.display()))
    }

    pub fn parse(text: &str) -> Option<Self> {
        Some(Self { secret: URL_SAFE_NO_PAD.decode(text.trim()).ok()?.try_into().ok()? })
    }

    pub fn to_text(&self) -> String {
        URL_SAFE_NO_PAD.encode(self.secret) + "\n"
    }

    /// Derives a key for a purpose. A purpose's text must never change, since that would change the key.
    pub(crate) fn derive(&self, purpose: &str) -> [u8; 32] {
        let tag = hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &self.secret), purpose.as_bytes());
        tag.as_ref().try_into().expect("SHA-256 has 32 bytes")
    }

    fn pair(&self, kind: KeyPairType, purpose: &str) -> KeyPair {
        KeyPair::new_from_raw(kind, self.derive(purpose)).expect("any 32 bytes are a seed")
    }

    fn operator(&self) -> KeyPair {
        self.pair(KeyPairType::Operator, "operator")
    }

    fn account(&self) -> KeyPair {
        self.pair(KeyPairType::Account, "account")
    }

    fn system_account(&self) -> KeyPair {
        self.pair(KeyPairType::Account, "system account")
    }

    fn current(&self, role: &Role, revoked: &BTreeSet<String>) -> KeyPair {
        let mut keys = (0..).map(|generation| self.pair(KeyPairType::User, &format!("{}/{generation}", role.name())));
        keys.find(|key| !revoked.contains(&key.public_key())).expect("the generations never end")
    }

    pub fn public_key(&self, role: &Role, revoked: &BTreeSet<String>) -> String {
        self.current(role, revoked).public_key()
    }

    pub fn credentials(&self, role: &Role, revoked: &BTreeSet<String>) -> String {
        let (key, [publish, subscribe]) = (self.current(role, revoked), role.subjects());
        let account = if matches!(role, Role::Registrar) { self.system_account() } else { self.account() };
        let details = json!({
            "pub": {"allow": publish}, "sub": {"allow": subscribe},
            "subs": UNLIMITED, "data": UNLIMITED, "payload": UNLIMITED,
        });
        jwt::credentials(&jwt::sign(&account, &key, "user", &role.name(), Time::now().0 / 1000, details), &key)
    }

    /// The part of nats-server's configuration that makes it trust these keys. It holds no secret.
    pub fn server_settings(&self) -> String {
        let (operator, system) = (self.operator(), self.system_account());
        let [system_key, account_key] = [&system, &self.account()].map(KeyPair::public_key);
        // Issued at the start of time, so that these never replace a claim that has revocations.
        let own_claim = jwt::sign(&operator, &operator, "operator", "neap", 1, json!({"system_account": system_key}));
        let system_claim = jwt::sign(&operator, &system, "account", "system", 1, json!({"limits": limits(0)}));
        let account_claim = self.account_claim(&BTreeSet::new(), 1);
        format!(
            "operator: \"{own_claim}\"\nsystem_account: \"{system_key}\"\nresolver_preload {{\n    \
             {system_key}: \"{system_claim}\"\n    {account_key}: \"{account_claim}\"\n}}\n"
        )
    }

    fn account_claim(&self, revoked: &BTreeSet<String>, issued_at: u64) -> String {
        let revocations: Map<String, Value> = revoked.iter().map(|key| (key.clone(), END_OF_TIME.into())).collect();
        let details = json!({"limits": limits(UNLIMITED), "revocations": revocations});
        jwt::sign(&self.operator(), &self.account(), "account", "neap", issued_at, details)
    }
}

/// Returns an account's limits. NATS treats a missing limit as zero.
fn limits(jetstream: i64) -> Value {
    json!({
        "conn": UNLIMITED, "subs": UNLIMITED, "data": UNLIMITED, "payload": UNLIMITED,
        "imports": UNLIMITED, "exports": UNLIMITED, "wildcards": true,
        "disk_storage": jetstream, "streams": jetstream,
    })
}

#[cfg(test)]
mod tests {
    use neap_protocol::api::Member;

    use super::*;

    /// A change here would lock every node out, and lose the journal with its account.
    #[test]
    fn a_secret_gives_the_same_keys_in_every_release() {
        let keys = Keys::parse(&"A".repeat(43)).unwrap();
        let node = Role::Member(Member::Node, "gpu-01".to_owned().try_into().unwrap());
        let first = keys.public_key(&node, &BTreeSet::new());
        let second = keys.public_key(&node, &[first.clone()].into());
        let all = [keys.operator().public_key(), keys.account().public_key(), first, second];
        assert_eq!(
            all.map(|key| key[..12].to_owned()),
            ["OCOPFZUU4EGR", "ADYZ6EWBCX5D", "UBHXHFIMGSD2", "UDOP43YOTMIK"]
        );
    }
}
