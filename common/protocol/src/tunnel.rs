//! What messages say of the tunnels from gateways to replicas. The TLS and the signing are in `neap_service::tunnel`.

use serde::{Deserialize, Serialize};

/// Where a shim takes gateways' connections, and its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tunnel {
    pub port: u16,
    pub key: Fingerprint,
}

/// The SHA-256 of a public key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Fingerprint(pub [u8; 32]);

/// The public key that checks passes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(transparent)]
pub struct AuthorityKey(pub [u8; 32]);

/// The coordinator's signed statement that a key is a gateway's.
///
/// It opens the replicas that were started no later than `at`, a journal's era and sequence. So it needs no clock,
/// lasts through any outage, and a gateway that has been removed reaches no later replica.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Pass {
    pub gateway: Fingerprint,
    pub at: (u64, u64),
    pub signature: Vec<u8>,
}
