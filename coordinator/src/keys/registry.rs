//! Revoking keys. Both NATS and the journal remember revoked keys, so that losing either restores none.

use std::collections::BTreeSet;
use std::convert::Infallible;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use async_nats::{Client, Request};
use bytes::Bytes;
use futures_util::StreamExt;
use neap_service::bus::NatsConfig;
use neap_spec::units::Time;
use serde_json::Value;
use tokio::sync::Mutex;
use tokio::time::{sleep, timeout};

use super::role::{CLAIMS_UPDATE, SERVER_SETTINGS, claims_lookup};
use super::{Keys, Role, jwt};
use crate::engine::Handle;

const REQUEST_TIMEOUT: Duration = Duration::from_secs(3);
const CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct Registry {
    pub keys: Keys,
    client: Client,
    /// Two updates at once could each leave out the other's key.
    updating: Mutex<()>,
}

pub struct ServerFacts {
    pub name: String,
    pub version: String,
    pub syncs_each_write: bool,
}

impl Registry {
    pub async fn connect(keys: Keys, nats: &NatsConfig) -> Result<Self> {
        let dialer = Role::Registrar.dialer(nats, Some(&keys))?;
        Ok(Self { keys, client: dialer.connect(|| {}).await?, updating: Mutex::default() })
    }

    /// The keys that NATS refuses.
    pub async fn revoked(&self) -> Result<BTreeSet<String>> {
        Ok(self.claim().await?.0)
    }

    /// Revokes keys. NATS closes their connections at once, and a server that is down learns of it from the others.
    pub async fn revoke(&self, keys: &BTreeSet<String>) -> Result<()> {
        let _guard = self.updating.lock().await;
        let (revoked, issued_at) = self.claim().await?;
        if keys.is_subset(&revoked) {
            return Ok(());
        }
        // Servers keep the claim that was issued last, and this clock may be behind an earlier leader's.
        let claim = self.keys.account_claim(&(&revoked | keys), (Time::now().0 / 1000).max(issued_at + 1));
        let reply: Value = serde_json::from_slice(&self.ask(CLAIMS_UPDATE.to_owned(), claim.into()).await?)?;
        if reply["data"]["code"] != 200 {
            bail!("NATS answered: {}", reply["error"]["description"]);
        }
        Ok(())
    }

    pub async fn sync_revocations(&self, engine: Handle) -> Infallible {
        loop {
            if let Ok(keys) = engine.read_state(|state| Ok(state.access().revoked_keys.clone())).await
                && !keys.is_empty()
                && let Err(error) = self.revoke(&keys).await
            {
                tracing::warn!("cannot check that NATS refuses the revoked keys: {error:#}");
            }
            sleep(CHECK_INTERVAL).await;
        }
    }

    /// Returns the settings of the servers that answer in time, stopping at `expected`.
    pub async fn servers(&self, expected: usize) -> Result<Vec<ServerFacts>> {
        let (inbox, mut servers) = (self.client.new_inbox(), Vec::new());
        let mut replies = self.client.subscribe(inbox.clone()).await?;
        self.client.publish_with_reply(SERVER_SETTINGS, inbox, Bytes::new()).await?;
        while servers.len() < expected
            && let Ok(Some(reply)) = timeout(REQUEST_TIMEOUT, replies.next()).await
        {
            let settings = &serde_json::from_slice::<Value>(&reply.payload)?["data"];
            let text = |key: &str| settings[key].as_str().unwrap_or_default().to_owned();
            let syncs_each_write = settings["jetstream"]["config"]["sync_always"] == true;
            servers.push(ServerFacts { name: text("server_name"), version: text("version"), syncs_each_write });
        }
        Ok(servers)
    }

    async fn claim(&self) -> Result<(BTreeSet<String>, u64)> {
        let reply = self.ask(claims_lookup(&self.keys.account().public_key()), Bytes::new()).await?;
        let claim = jwt::read(&reply).context("NATS does not have the cluster's account")?;
        let revoked = claim["nats"]["revocations"].as_object().into_iter().flat_map(|revoked| revoked.keys().cloned());
        Ok((revoked.collect(), claim["iat"].as_u64().unwrap_or(0)))
    }

    async fn ask(&self, subject: String, body: Bytes) -> Result<Bytes> {
        Ok(self
            .client
            .send_request(subject, Request::new().payload(body).timeout(Some(REQUEST_TIMEOUT)))
            .await?
            .payload)
    }
}
