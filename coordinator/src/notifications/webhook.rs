//! Posts notices to webhooks.

use std::sync::LazyLock;

use serde_json::{Value, json};
use ureq::Agent;
use ureq::tls::{RootCerts, TlsConfig};
use url::Url;

use super::{Batch, Notice, TIMEOUT, Undelivered, describe, id_of};

/// It follows no redirect, which could lead to an address that is not allowed. It uses `HTTPS_PROXY` and the like.
static CLIENT: LazyLock<Agent> = LazyLock::new(|| {
    let provider = neap_service::tls::provider();
    let tls = TlsConfig::builder().root_certs(RootCerts::PlatformVerifier).unversioned_rustls_crypto_provider(provider);
    let config = Agent::config_builder().tls_config(tls.build()).max_redirects(0).http_status_as_error(false);
    config.timeout_global(Some(TIMEOUT)).user_agent("neap").build().into()
});

pub fn as_json(numbered: &(u64, Notice)) -> Value {
    let Notice { at, message, .. } = &numbered.1;
    let (job, owner) = message.job.as_ref().map(|(job, owner)| (job, owner)).unzip();
    json!({
        "id": id_of(numbered),
        "at": at.rfc3339(),
        "event": message.event,
        "job": job,
        "user": owner.map(|owner| &owner.user),
        "bank": owner.map(|owner| &owner.bank),
        "node": message.node,
        "summary": message.summary,
        "detail": message.detail,
    })
}

/// Slack would read `<!channel>` in a job's name as a call to everyone, and `*` as markup.
pub fn for_slack(batch: &Batch) -> Value {
    let lines = Vec::from_iter(batch.iter().map(|(_, notice)| describe(notice)));
    json!({ "text": lines.join("\n").replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;"), "mrkdwn": false })
}

pub async fn post(url: Url, body: Value) -> Result<(), Undelivered> {
    let receiver = format!("the webhook at {}", url.origin().ascii_serialization());
    let send = move || CLIENT.post(url.as_str()).content_type("application/json").send(body.to_string());
    match tokio::task::spawn_blocking(send).await.map(|sent| sent.map(|reply| reply.status())) {
        Ok(Ok(status)) if status.is_success() => Ok(()),
        Ok(Ok(status)) if status.is_server_error() || [408, 429].contains(&status.as_u16()) => {
            Err(Undelivered::ForNow(format!("{receiver} answered {status}")))
        }
        Ok(Ok(status)) => Err(Undelivered::ForGood(format!("{receiver} answered {status}; check its URL"))),
        // The text of this error is the URL.
        Ok(Err(ureq::Error::BadUri(_) | ureq::Error::Http(_))) => {
            Err(Undelivered::ForGood(format!("{receiver} has no valid URL")))
        }
        Ok(Err(error)) => Err(Undelivered::ForNow(format!("{receiver} cannot be reached: {error}"))),
        Err(error) => Err(Undelivered::ForNow(error.to_string())),
    }
}
