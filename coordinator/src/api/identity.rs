//! Authentication: by the peer's credentials on the Unix socket, and by token over TCP.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use neap_files::text_file;
use neap_protocol::token::TokenHash;
use neap_scheduler::Tokens;
use neap_service::tls::Tls;
use neap_service::token::{self, MIN_TOKEN_LENGTH};
use neap_spec::units::Time;
use nix::unistd::{Uid, User};
use subtle::ConstantTimeEq;

use super::access::Caller;
use crate::config::Config;
use crate::keys::Keys;

/// How long a pass is valid. It must exceed the difference between the servers' clocks.
const PASS_LIFETIME: Duration = Duration::from_secs(300);
const NAME_CACHE_TIME: Duration = Duration::from_secs(5);
const PASS_PREFIX: &str = "neap_pass.";

pub struct Identities {
    /// The user that the coordinator runs as. The token in `token_file` authenticates as this user.
    own_user: String,
    administrators: Vec<String>,
    file_token: Option<TokenHash>,
    keys: Option<Keys>,
    pub pin: Option<String>,
}

pub enum TokenError {
    Wrong,
    Expired(Time),
    ModelsOnly,
}

impl Identities {
    pub fn new(config: &Config) -> Result<Self> {
        let read = |file: &std::path::Path| {
            let token = text_file::read(file)?;
            let is_long = token.trim().len() >= MIN_TOKEN_LENGTH;
            ensure!(is_long, "{} must hold at least {MIN_TOKEN_LENGTH} characters", file.display());
            Ok(token::hash(token.trim().as_bytes()))
        };
        let own_user = user_name(Uid::effective());
        Ok(Self {
            administrators: [&config.administrators[..], &[own_user.clone(), user_name(Uid::from_raw(0))]].concat(),
            own_user,
            file_token: config.token_file.as_deref().map(read).transpose()?,
            keys: config.secret_file.as_deref().map(Keys::read).transpose()?,
            pin: config.tls.as_ref().map(Tls::pin).transpose()?.flatten(),
        })
    }

    pub fn named(&self, user: String) -> Caller {
        Caller { is_administrator: self.administrators.contains(&user), user, token: None, key: None }
    }

    pub fn by_token(&self, given: &str, tokens: &Tokens) -> Result<Caller, TokenError> {
        let hash = token::hash(given.as_bytes());
        let (user, expiry) = match tokens.get(&hash) {
            _ if self.file_token.as_ref() == Some(&hash) => (&self.own_user, Time(u64::MAX)),
            Some(token) if token.expires_at <= Time::now() => return Err(TokenError::Expired(token.expires_at)),
            Some(token) if token.models_only => return Err(TokenError::ModelsOnly),
            Some(token) => (&token.user, token.expires_at),
            None => return self.verify_pass(given).map(|user| self.named(user)).ok_or(TokenError::Wrong),
        };
        Ok(Caller { token: Some((hash.id().to_owned(), expiry)), ..self.named(user.clone()) })
    }

    /// Returns a pass: a signed, short-lived token with which a standby tells the leader who called its socket.
    pub fn pass_for(&self, user: &str) -> Option<String> {
        self.pass(user, Time::now() + PASS_LIFETIME)
    }

    fn pass(&self, user: &str, expiry: Time) -> Option<String> {
        let claim = format!("{}.{}", STANDARD.encode(user), expiry.0);
        let signature = STANDARD.encode(self.keys.as_ref()?.derive(&format!("pass {claim}")));
        Some(token::with_pin(format!("{PASS_PREFIX}{claim}.{signature}"), self.pin.as_deref()))
    }

    fn verify_pass(&self, given: &str) -> Option<String> {
        let mut parts = given.strip_prefix(PASS_PREFIX)?.split('.');
        let user = String::from_utf8(STANDARD.decode(parts.next()?).ok()?).ok()?;
        let expiry = Some(Time(parts.next()?.parse().ok()?)).filter(|&expiry| Time::now() < expiry)?;
        bool::from(self.pass(&user, expiry)?.as_bytes().ct_eq(given.as_bytes())).then_some(user)
    }
}

/// A short-lived cache of user names, so that a script's many commands do not each query a directory server.
#[derive(Default)]
pub struct UserNames(Mutex<HashMap<u32, (Instant, String)>>);

impl UserNames {
    pub async fn of(&self, uid: u32) -> Option<String> {
        let known = || self.0.lock().expect("a panic ends the process");
        if let Some((_, name)) = known().get(&uid).filter(|(at, _)| at.elapsed() < NAME_CACHE_TIME) {
            return Some(name.clone());
        }
        let name = tokio::task::spawn_blocking(move || user_name(uid.into())).await.ok()?;
        known().retain(|_, (at, _)| at.elapsed() < NAME_CACHE_TIME);
        known().insert(uid, (Instant::now(), name.clone()));
        Some(name)
    }
}

/// Returns the user's name, or the number if there is none. This may block on a directory server.
fn user_name(uid: Uid) -> String {
    User::from_uid(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pass_cannot_be_altered_outlived_or_taken_to_another_cluster() {
        let cluster = || Identities { keys: Some(Keys::generate()), ..Identities::new(&Config::default()).unwrap() };
        let (own, other) = (cluster(), cluster());
        let pass = own.pass_for("alice").unwrap();
        assert_eq!(own.verify_pass(&pass).as_deref(), Some("alice"));
        let renamed = pass.replace(&STANDARD.encode("alice"), &STANDARD.encode("root"));
        for wrong in [renamed, own.pass("alice", Time(1)).unwrap(), other.pass_for("alice").unwrap()] {
            assert_eq!(own.verify_pass(&wrong), None, "{wrong}");
        }
    }
}
