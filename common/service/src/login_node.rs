//! A login node's passes: short-lived tokens that say which of its users is calling.
//!
//! The node signs each with its own key, so it need not ask a coordinator, and the journal has only the public half.

use data_encoding::HEXLOWER;
use neap_spec::ids::NodeName;
use neap_spec::units::Time;
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};

use crate::token;

const PREFIX: &str = "neap_login.";

pub struct Key(Ed25519KeyPair);

impl Key {
    /// Returns a new key, and the text to keep it as.
    pub fn generate() -> (Self, String) {
        let text = HEXLOWER.encode(&token::random_bytes::<32>());
        (Self::parse(&text).expect("any 32 bytes are a seed"), text)
    }

    pub fn parse(text: &str) -> Option<Self> {
        Ed25519KeyPair::from_seed_unchecked(&HEXLOWER.decode(text.trim().as_bytes()).ok()?).ok().map(Self)
    }

    pub fn public(&self) -> String {
        HEXLOWER.encode(self.0.public_key().as_ref())
    }

    /// Returns a pass, without the cluster's pin.
    pub fn vouch(&self, node: &NodeName, user: &str, expires_at: Time) -> String {
        // In hex, since a name may have a dot or an underscore.
        let [node, user] = [node.as_str(), user].map(|name| HEXLOWER.encode(name.as_bytes()));
        let claim = format!("{PREFIX}{node}.{user}.{}", expires_at.0);
        format!("{claim}.{}", HEXLOWER.encode(self.0.sign(claim.as_bytes()).as_ref()))
    }
}

/// What a pass says. Believe it only if it [`is_signed_by`](Self::is_signed_by) its node's key.
pub struct Pass {
    pub node: NodeName,
    pub user: String,
    pub expires_at: Time,
    claim: String,
    signature: Vec<u8>,
}

impl Pass {
    pub fn read(given: &str) -> Option<Self> {
        let (claim, signature) = token::without_pin(given).rsplit_once('.')?;
        let [node, user, expiry] = claim.strip_prefix(PREFIX)?.split('.').collect::<Vec<_>>()[..] else { return None };
        let text = |hex: &str| String::from_utf8(HEXLOWER.decode(hex.as_bytes()).ok()?).ok();
        Some(Self {
            node: text(node)?.try_into().ok()?,
            user: text(user).filter(|user| neap_spec::ids::check_label("a user's name", user).is_ok())?,
            expires_at: Time(expiry.parse().ok()?),
            claim: claim.to_owned(),
            signature: HEXLOWER.decode(signature.as_bytes()).ok()?,
        })
    }

    pub fn is_signed_by(&self, public_key: &str) -> bool {
        let verify = |key| UnparsedPublicKey::new(&ED25519, key).verify(self.claim.as_bytes(), &self.signature);
        HEXLOWER.decode(public_key.as_bytes()).is_ok_and(|key| verify(key).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_holds_only_as_its_node_signed_it() {
        let ((key, text), node) = (Key::generate(), NodeName::try_from("login_1".to_owned()).unwrap());
        let given = token::with_pin(Key::parse(&text).unwrap().vouch(&node, "a.b_c", Time(500)), Some("abc"));
        assert_eq!(token::pin_in(&given), Some("abc"));
        let pass = Pass::read(&given).unwrap();
        assert_eq!((&pass.node, pass.user.as_str(), pass.expires_at), (&node, "a.b_c", Time(500)));
        assert!(pass.is_signed_by(&key.public()) && !pass.is_signed_by(&Key::generate().0.public()));
        let renamed = given.replace(&HEXLOWER.encode(b"a.b_c"), &HEXLOWER.encode(b"ada"));
        for altered in [renamed, given.replace(".500.", ".900.")] {
            assert!(!Pass::read(&altered).unwrap().is_signed_by(&key.public()), "{altered}");
        }
    }
}
