//! Authentication: by the peer's credentials on the Unix socket, and by token over TCP. Jobs and login nodes'
//! users have tokens that are signed and not stored.

use std::collections::HashMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use neap_protocol::token::TokenHash;
use neap_service::{login_node, token};
use neap_spec::units::Time;
use nix::unistd::{Uid, User};
use subtle::ConstantTimeEq;

use super::access::{Caller, Voucher};
use crate::config::Config;
use crate::engine::Leadership;
use crate::job_credentials::{JobClaim, JobCredentials};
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
    jobs: JobCredentials,
    pub pin: Option<String>,
    /// The URLs at which other hosts reach the coordinators.
    pub urls: Vec<String>,
}

pub enum TokenError {
    Wrong,
    Expired(Time),
    ModelsOnly,
    /// A login node has vouched for somebody, and is not believed. The text says why.
    NotVouched(String),
}

impl Identities {
    pub fn new(config: &Config) -> Result<Self> {
        let own_user = user_name(Uid::effective());
        Ok(Self {
            administrators: [&config.administrators[..], &[own_user.clone(), user_name(Uid::from_raw(0))]].concat(),
            own_user,
            file_token: config.file_token()?.map(|token| token::hash(token.as_bytes())),
            keys: config.keys()?,
            jobs: JobCredentials::new(config)?,
            pin: config.pin()?,
            urls: config.urls()?,
        })
    }

    pub fn named(&self, user: String) -> Caller {
        Caller { is_administrator: self.is_administrator(&user), user, token: None, voucher: None, key: None }
    }

    pub fn is_administrator(&self, user: &str) -> bool {
        self.administrators.iter().any(|each| each == user)
    }

    pub fn is_jobs(&self, token: &str, journal: &str) -> bool {
        self.jobs.verify(journal, token).is_some()
    }

    /// A job's token passes here even if its task is over, which only the scheduler knows.
    pub fn by_token(&self, given: &str, leadership: &Leadership) -> Result<Caller, TokenError> {
        if let Some(claim) = self.jobs.verify(&leadership.journal, given) {
            return Ok(self.as_job(claim));
        }
        if let Some(pass) = login_node::Pass::read(given) {
            return self.by_login_node(pass, leadership);
        }
        let hash = token::hash(given.as_bytes());
        let (user, expiry) = match leadership.tokens.get(&hash) {
            _ if self.file_token.as_ref() == Some(&hash) => (&self.own_user, Time(u64::MAX)),
            Some(token) if token.expires_at <= Time::now() => return Err(TokenError::Expired(token.expires_at)),
            Some(token) if token.models_only => return Err(TokenError::ModelsOnly),
            Some(token) => (&token.user, token.expires_at),
            None => return self.verify_pass(given).map(|user| self.named(user)).ok_or(TokenError::Wrong),
        };
        Ok(Caller { token: Some((hash.id().to_owned(), expiry)), ..self.named(user.clone()) })
    }

    /// A job never has an administrator's powers, or every script that they ran, and root on its node, would have them.
    fn as_job(&self, claim: JobClaim) -> Caller {
        let (token, user) = (Some((format!("job-{}", claim.job), Time(u64::MAX))), claim.user.clone());
        Caller { is_administrator: false, token, voucher: Some(Voucher::Job(claim)), ..self.named(user) }
    }

    fn by_login_node(&self, pass: login_node::Pass, leadership: &Leadership) -> Result<Caller, TokenError> {
        let node = leadership.login_nodes.get(&pass.node).filter(|node| pass.is_signed_by(&node.key));
        let (node, name, user) = (node.ok_or(TokenError::Wrong)?, &pass.node, pass.user);
        if pass.expires_at <= Time::now() {
            let problem = format!("the word of {name} holds only for minutes; if you are there, check its clock");
            return Err(TokenError::NotVouched(problem));
        }
        if user == self.own_user || user == "root" {
            return Err(TokenError::NotVouched(format!("no login node may vouch for {user}; use `neap login`")));
        }
        Ok(Caller {
            is_administrator: node.administrators && self.is_administrator(&user),
            token: Some((node.id(name), Time(u64::MAX))),
            voucher: Some(Voucher::LoginNode),
            ..self.named(user)
        })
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
