//! Jobs' own credentials: a token for each task, with which it calls the API as its user.
//!
//! A token is a signed claim, so nothing is stored and every coordinator can check it. It has no expiry: the API asks
//! the scheduler whether the task still runs.

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use neap_protocol::credential::Credential;
use neap_protocol::wire::Assignment;
use neap_service::token;
use neap_spec::ids::{JobId, TaskId};
use ring::hmac;
use subtle::ConstantTimeEq;

use crate::config::Config;
use crate::keys::Keys;

const PREFIX: &str = "neap_job.";

#[derive(Clone, Debug, PartialEq)]
pub struct JobClaim {
    pub job: JobId,
    pub task: TaskId,
    pub user: String,
}

#[derive(Clone, Default)]
pub struct JobCredentials {
    /// `None` if the coordinator has neither `secret_file` nor `token_file`. Only its socket then lets a job in.
    key: Option<hmac::Key>,
    pin: Option<String>,
    urls: Vec<String>,
    socket: Option<String>,
}

impl JobCredentials {
    pub fn new(config: &Config) -> Result<Self> {
        let secret = match (&config.secret_file, config.file_token()?) {
            (Some(file), _) => Some(Keys::read(file)?.derive("job credentials").to_vec()),
            (None, Some(token)) => Some(format!("job credentials {token}").into_bytes()),
            (None, None) => None,
        };
        let socket = std::path::absolute(&config.socket)?.to_str().map(str::to_owned);
        let mut urls = if secret.is_some() { config.urls()? } else { Vec::new() };
        if urls.is_empty() {
            urls.extend(socket.as_ref().map(|path| format!("unix:{path}")));
        }
        let key = secret.map(|secret| hmac::Key::new(hmac::HMAC_SHA256, &secret));
        Ok(Self { key, pin: config.pin()?, urls, socket })
    }

    pub(crate) fn issue(&self, journal: &str, Assignment { job, task, user, .. }: &Assignment) -> Credential {
        let token = self.sign(journal, &JobClaim { job: *job, task: *task, user: user.to_string() });
        let token = token.map(|token| token::with_pin(token, self.pin.as_deref()));
        Credential { urls: self.urls.clone(), socket: self.socket.clone(), token }
    }

    fn sign(&self, journal: &str, JobClaim { job, task, user }: &JobClaim) -> Option<String> {
        let claim = format!("{job}.{task}.{}", STANDARD.encode(user));
        let signature = hmac::sign(self.key.as_ref()?, format!("{journal} {claim}").as_bytes());
        Some(format!("{PREFIX}{claim}.{}", STANDARD.encode(signature)))
    }

    pub(crate) fn verify(&self, journal: &str, given: &str) -> Option<JobClaim> {
        let given = token::without_pin(given);
        let mut parts = given.strip_prefix(PREFIX)?.split('.');
        let (job, task) = (JobId(parts.next()?.parse().ok()?), TaskId(parts.next()?.parse().ok()?));
        let claim = JobClaim { job, task, user: String::from_utf8(STANDARD.decode(parts.next()?).ok()?).ok()? };
        bool::from(self.sign(journal, &claim)?.as_bytes().ct_eq(given.as_bytes())).then_some(claim)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_token_cannot_be_altered_or_taken_to_another_journal_or_cluster() {
        let cluster = |secret: &[u8]| JobCredentials {
            key: Some(hmac::Key::new(hmac::HMAC_SHA256, secret)),
            ..JobCredentials::default()
        };
        let (own, claim) = (cluster(b"own"), JobClaim { job: JobId(7), task: TaskId(9), user: "al_ice".to_owned() });
        let token = token::with_pin(own.sign("j", &claim).unwrap(), Some("abc"));
        assert_eq!((own.verify("j", &token), token::pin_in(&token)), (Some(claim), Some("abc")));
        let renamed = token.replace(&STANDARD.encode("al_ice"), &STANDARD.encode("root"));
        for altered in [renamed, token.replace(".7.", ".8."), token.replace(".9.", ".10.")] {
            assert_eq!(own.verify("j", &altered), None, "{altered}");
        }
        assert_eq!(own.verify("k", &token), None);
        assert_eq!(cluster(b"other").verify("j", &token), None);
        assert_eq!(JobCredentials::default().verify("j", &token), None);
    }
}
