//! The hash of a user's token, which is all that is stored or sent to gateways.

use serde::{Deserialize, Serialize};

/// The SHA-256 of a token, in hex. The secret is random and long, so a slow hash would add nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TokenHash(pub String);

impl TokenHash {
    /// The first 64 bits.
    pub fn prefix(&self) -> u64 {
        self.0.get(..16).and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or_default()
    }

    /// The token's id, as `neap token list` shows it.
    pub fn id(&self) -> &str {
        self.0.get(..12).unwrap_or(&self.0)
    }
}
