//! `dashboard`.

use anyhow::{Context as _, Result};
use neap_client::{Endpoint, Method, segment};
use neap_protocol::api::{NewToken, Status, TokenRequest};
use neap_spec::text::printable;
use serde_json::json;

use super::Context;
use crate::print;

/// Prints a login link. The token goes in the fragment, which browsers do not send to the server.
pub async fn link(context: &Context, expires: String) -> Result<()> {
    let status: Status = context.client.status().await?;
    let unreachable =
        "a browser cannot reach this coordinator, which serves only its socket; set `listen` in coordinator.toml";
    let url = || match context.client.endpoint() {
        Endpoint::Unix(_) => status.url.clone().context(unreachable),
        endpoint => Ok(endpoint.to_string()),
    };
    url()?;
    let request =
        TokenRequest { name: Some("dashboard".to_owned()), expires: Some(expires), ..TokenRequest::default() };
    let NewToken { token, view } = context.client.send(Method::POST, "/v1/tokens", &request).await?;
    // A standby gives its status too, so only now is the endpoint the leader's.
    let link = format!("{}/#token={}", url()?.trim_end_matches('/'), segment(&token).replace("%5F", "_"));
    print::note(format!(
        "whoever has this link is {} until {}, or until `neap token revoke {}`",
        view.user, view.expires_at, view.id
    ));
    context
        .show(&json!({ "url": link, "id": view.id, "expires_at": view.expires_at }), |_| print::line(printable(&link)))
}
