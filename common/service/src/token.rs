//! Users' tokens: `neap_SECRET`, or `neap_SECRET_PIN`.
//!
//! The pin is a fingerprint of the cluster's certificate authority, so that a token is all that a new client needs.

use data_encoding::HEXLOWER;
use neap_protocol::token::TokenHash;
use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};

/// The variable that gives a client its token.
pub const VARIABLE: &str = "NEAP_TOKEN";
/// The minimum length of a token that an administrator puts in a file.
pub const MIN_TOKEN_LENGTH: usize = 16;
const PREFIX: &str = "neap_";
/// The length of the secret, and of the pin.
const BYTES: usize = 20;

pub fn hash(token: &[u8]) -> TokenHash {
    TokenHash(HEXLOWER.encode(digest(&SHA256, token).as_ref()))
}

pub fn random_bytes<const N: usize>() -> [u8; N] {
    let mut bytes = [0; N];
    SystemRandom::new().fill(&mut bytes).expect("Linux has random numbers");
    bytes
}

pub fn generate(pin: Option<&str>) -> String {
    with_pin(format!("{PREFIX}{}", HEXLOWER.encode(&random_bytes::<BYTES>())), pin)
}

pub fn with_pin(token: String, pin: Option<&str>) -> String {
    pin.map_or_else(|| token.clone(), |pin| format!("{token}_{pin}"))
}

/// The pin of a certificate in DER.
pub fn pin_for(certificate: &[u8]) -> String {
    HEXLOWER.encode(&digest(&SHA256, certificate).as_ref()[..BYTES])
}

pub fn pin_in(token: &str) -> Option<&str> {
    Some(token.trim().strip_prefix(PREFIX)?.split_once('_')?.1)
}

pub fn without_pin(token: &str) -> &str {
    let token = token.trim();
    pin_in(token).map_or(token, |pin| &token[..token.len() - pin.len() - 1])
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_carries_its_pin_and_is_never_made_twice() {
        let pin = pin_for(b"a certificate");
        let tokens = [generate(Some(&pin)), generate(Some(&pin)), generate(None)];
        assert_eq!(tokens.each_ref().map(|token| pin_in(token)), [Some(&*pin), Some(&*pin), None]);
        assert_ne!(tokens[0], tokens[1]);
    }

    #[test]
    fn the_stored_hash_is_sha_256() {
        assert_eq!(hash(b"abc").id(), "ba7816bf8f01");
    }
}
