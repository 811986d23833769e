//! The types that describe tunnels from gateways to replicas. The TLS and the signing are in `neap_service::tunnel`.

use serde::{Deserialize, Serialize};

/// The port on which a shim accepts gateways' connections, and the shim's key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tunnel {
    pub port: u16,
    pub key: Fingerprint,
}

/// The SHA-256 of a public key.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, schemars::JsonSchema)]
#[serde(transparent)]
pub struct Fingerprint(pub [u8; 32]);

/// The public key that checks passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AuthorityKey(pub [u8; 32]);

/// The coordinator's signed statement that a key is a gateway's.
///
/// It is valid for replicas that started no later than `at`, a journal's era and sequence. So it needs no clock and
/// outlasts any outage, yet a gateway that has been removed cannot reach later replicas.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub gateway: Fingerprint,
    pub at: (u64, u64),
    pub signature: Vec<u8>,
}
