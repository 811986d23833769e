//! Passes: the coordinator's signed statements that a key belongs to a gateway.

use neap_protocol::tunnel::{AuthorityKey, Fingerprint, Pass};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::token;

/// The coordinator's key, which signs passes.
pub struct Authority(Ed25519KeyPair);

impl Authority {
    pub fn generate() -> Self {
        Self::from_seed(&token::random_bytes())
    }

    pub fn from_seed(seed: &[u8; 32]) -> Self {
        Self(Ed25519KeyPair::from_seed_unchecked(seed).expect("any 32 bytes are a seed"))
    }

    pub fn key(&self) -> AuthorityKey {
        AuthorityKey(self.0.public_key().as_ref().try_into().expect("an Ed25519 key has 32 bytes"))
    }

    pub fn issue(&self, gateway: Fingerprint, at: (u64, u64)) -> Pass {
        Pass { gateway, at, signature: self.0.sign(&signed_text(gateway, at)).as_ref().to_vec() }
    }
}

pub fn is_valid(pass: &Pass, authority: &AuthorityKey, replica_started_at: (u64, u64)) -> bool {
    let (key, text) = (UnparsedPublicKey::new(&ED25519, authority.0), signed_text(pass.gateway, pass.at));
    pass.at >= replica_started_at && key.verify(&text, &pass.signature).is_ok()
}

fn signed_text(gateway: Fingerprint, (era, sequence): (u64, u64)) -> Vec<u8> {
    [&b"neap gateway pass"[..], &gateway.0, &era.to_be_bytes(), &sequence.to_be_bytes()].concat()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_holds_only_as_its_authority_signed_it_and_for_no_later_replica() {
        let (authority, gateway) = (Authority::generate(), Fingerprint([1; 32]));
        let (pass, key) = (authority.issue(gateway, (1, 50)), authority.key());
        assert_eq!([(0, 99), (1, 50), (1, 51), (2, 1)].map(|at| is_valid(&pass, &key, at)), [true, true, false, false]);
        assert!(!is_valid(&pass, &Authority::generate().key(), (0, 0)));
        assert!(!is_valid(&Pass { at: (1, 51), ..pass.clone() }, &key, (0, 0)));
        assert!(!is_valid(&Pass { gateway: Fingerprint([2; 32]), ..pass }, &key, (0, 0)));
    }
}
