//! `/v1/login-nodes`: the hosts that are trusted to say which of their Unix users is calling.

use axum::extract::{Path, Query, State};
use axum::response::NoContent;
use axum::{Extension, Json};
use neap_files::text_file;
use neap_protocol::api::{ErrorCode, LoginNodeInvitation, LoginNodeView};
use neap_scheduler::{LoginNode, Refusal, Scheduler};
use neap_service::login_node::Key;
use neap_spec::ids::NodeName;
use neap_spec::text::counted;
use neap_spec::units::Time;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Shared;
use super::access::Caller;
use super::error::{ApiError, ApiResult};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct LoginNodeQuery {
    /// Let administrators have their powers there.
    #[serde(default)]
    administrators: bool,
    /// Replace the key of a present login node, and revoke the tokens that were made there.
    #[serde(default)]
    new_key: bool,
}

pub async fn list(State(api): Shared) -> ApiResult<Vec<LoginNodeView>> {
    let nodes = api.engine.read_state(|state| Ok(state.access().login_nodes.clone())).await?;
    let view = |(name, node): (&NodeName, &LoginNode)| LoginNodeView {
        name: name.clone(),
        id: node.id(name),
        administrators: node.administrators,
        added_at: node.added_at.rfc3339(),
    };
    Ok(Json(nodes.iter().map(view).collect()))
}

pub async fn add(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(LoginNodeQuery { administrators, new_key }): Query<LoginNodeQuery>,
) -> ApiResult<LoginNodeInvitation> {
    let (name, urls) = (NodeName::try_from(name).map_err(ApiError::invalid)?, api.identities.urls.clone());
    let closed = || Refusal::Conflict("other hosts cannot reach this cluster; `neap init` sets up one".to_owned());
    let authority = text_file::read(api.nats_config.ca_file.as_ref().filter(|_| !urls.is_empty()).ok_or_else(closed)?);
    let authority = authority.map_err(|error| ApiError::new(ErrorCode::Internal, format!("{error:#}")))?;
    let (key, secret) = Key::generate();
    let (own_name, node) = (name.clone(), LoginNode { key: key.public(), administrators, added_at: Time::now() });
    let detail = node.id(&name) + if administrators { ", for administrators too" } else { "" };
    let add = move |scheduler: &mut Scheduler, _: &_| {
        if new_key && scheduler.state().access().login_nodes.contains_key(&own_name) {
            scheduler.remove_login_node(own_name.clone())?;
        }
        scheduler.add_login_node(own_name, node)?;
        scheduler.record(caller.audit_event("login-node-add", detail));
        Ok(())
    };
    api.engine.change(add, |_, ()| Ok(())).await?;
    Ok(Json(LoginNodeInvitation { name, urls, authority, pin: api.identities.pin.clone(), key: secret }))
}

pub async fn remove(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<NoContent, ApiError> {
    let name = NodeName::try_from(name).map_err(ApiError::invalid)?;
    let remove = move |scheduler: &mut Scheduler, _: &_| {
        let tokens = counted(scheduler.remove_login_node(name.clone())? as u64, "token");
        scheduler.record(caller.audit_event("login-node-remove", format!("{name}, and {tokens} made there")));
        Ok(())
    };
    api.engine.change(remove, |_, ()| Ok(())).await?;
    Ok(NoContent)
}
