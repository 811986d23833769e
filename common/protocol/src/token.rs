//! What is stored and sent of a user's token.

use serde::{Deserialize, Serialize};

/// The SHA-256 of a token, in hex. The secret is random and long, so a slow hash would add nothing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(transparent)]
pub struct TokenHash(pub String);

impl TokenHash {
    /// The first 64 bits: enough to tell a token from a mistake, and never used to open anything.
    pub fn prefix(&self) -> u64 {
        self.0.get(..16).and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or_default()
    }

    /// What people call the token.
    pub fn id(&self) -> &str {
        self.0.get(..12).unwrap_or(&self.0)
    }
}
