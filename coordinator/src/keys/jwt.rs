//! NATS's signed claims: JWTs of version 2, signed with nkeys.

use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use nkeys::KeyPair;
use ring::digest::{SHA256, digest};
use serde_json::{Value, json};

/// Returns a signed claim. `details` is its `nats` field, without the type and version.
pub fn sign(issuer: &KeyPair, subject: &KeyPair, kind: &str, name: &str, issued_at: u64, mut details: Value) -> String {
    (details["type"], details["version"]) = (kind.into(), 2.into());
    let mut claim = json!({
        "iat": issued_at,
        "iss": issuer.public_key(),
        "sub": subject.public_key(),
        "name": name,
        "nats": details,
    });
    // Derive the id from the content, so that servers that were each given their own copy agree that it is one claim.
    claim["jti"] = URL_SAFE_NO_PAD.encode(digest(&SHA256, claim.to_string().as_bytes())).into();
    let parts = [json!({"typ": "JWT", "alg": "ed25519-nkey"}), claim];
    let signed = parts.map(|part| URL_SAFE_NO_PAD.encode(part.to_string())).join(".");
    let signature = issuer.sign(signed.as_bytes()).expect("an issuer has its seed");
    format!("{signed}.{}", URL_SAFE_NO_PAD.encode(signature))
}

/// Returns a JWT's claim, without checking the signature.
pub fn read(jwt: &[u8]) -> Option<Value> {
    serde_json::from_slice(&URL_SAFE_NO_PAD.decode(jwt.split(|&byte| byte == b'.').nth(1)?).ok()?).ok()
}

/// The `.creds` file that every NATS client reads.
pub fn credentials(jwt: &str, key: &KeyPair) -> String {
    let block = |title: &str, text: &str| format!("-----BEGIN {title}-----\n{text}\n------END {title}------\n");
    block("NATS USER JWT", jwt) + "\n" + &block("USER NKEY SEED", &key.seed().expect("it was made from a seed"))
}
