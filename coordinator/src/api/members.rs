//! Adding and removing nodes and gateways, by issuing and revoking their NATS keys.

use std::collections::BTreeSet;

use axum::extract::{Path, Query, State};
use axum::response::NoContent;
use axum::{Extension, Json};
use neap_files::text_file;
use neap_protocol::api::{ErrorCode, Invitation, Member};
use neap_scheduler::{Refusal, Scheduler};
use neap_spec::ids::NodeName;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Caller;
use super::error::{ApiError, ApiResult};
use super::{Api, Shared};
use crate::agents::Agents;
use crate::keys::{Registry, Role};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct AddQuery {
    /// Issue a new key, and revoke the current one.
    #[serde(default)]
    new_key: bool,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct RemoveQuery {
    #[serde(default)]
    force: bool,
}

pub async fn add_node(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(query): Query<AddQuery>,
) -> ApiResult<Invitation> {
    add(&api, caller, Member::Node, name, query).await
}

pub async fn add_gateway(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(query): Query<AddQuery>,
) -> ApiResult<Invitation> {
    add(&api, caller, Member::Gateway, name, query).await
}

async fn add(api: &Api, caller: Caller, member: Member, name: String, query: AddQuery) -> ApiResult<Invitation> {
    let name = NodeName::try_from(name).map_err(ApiError::invalid)?;
    let (registry, ca_file) = api.registry.as_deref().zip(api.nats_config.ca_file.as_ref()).ok_or_else(has_no_keys)?;
    let unreadable = |error| ApiError::new(ErrorCode::Internal, format!("{error:#}"));
    let (authority, role) = (text_file::read(ca_file).map_err(unreadable)?, Role::Member(member, name.clone()));
    let mut revoked = revoked(api, registry).await?;
    let old = query.new_key.then(|| registry.keys.public_key(&role, &revoked));
    revoked.extend(old.clone());
    let key = registry.keys.public_key(&role, &revoked);
    let detail = format!("{name}{}", if query.new_key { ", with a new key" } else { "" });
    let issue = move |scheduler: &mut Scheduler, _: &Agents| {
        old.into_iter().for_each(|old| scheduler.revoke_key(old));
        scheduler.issue_key(key);
        scheduler.record(caller.audit_event(&format!("{}-add", member.word()), detail));
        Ok(())
    };
    change_keys(api, issue).await?;
    let (nats_url, credentials) = (api.nats_config.url.clone(), registry.keys.credentials(&role, &revoked));
    Ok(Json(Invitation { role: member, name, nats_url, authority, credentials }))
}

pub async fn remove_node(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    Query(RemoveQuery { force }): Query<RemoveQuery>,
) -> Result<NoContent, ApiError> {
    let node = name.clone();
    remove(&api, caller, Member::Node, name, move |scheduler, agents| agents.remove_node(scheduler, &node, force)).await
}

pub async fn remove_gateway(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<NoContent, ApiError> {
    api.registry.as_ref().ok_or_else(has_no_keys)?;
    let gateway = name.clone();
    // Only the key is revoked here. The gateway leaves the state when it falls silent.
    let find = move |scheduler: &mut Scheduler, _: &Agents| {
        let is_known = scheduler.state().gateways().keys().any(|known| known.as_str() == gateway);
        let unknown = || Refusal::Unknown(format!("there is no gateway {gateway:?}; `neap gateways` lists them"));
        is_known.then_some(()).ok_or_else(unknown)
    };
    remove(&api, caller, Member::Gateway, name, find).await
}

async fn remove(
    api: &Api,
    caller: Caller,
    member: Member,
    name: String,
    retire: impl FnOnce(&mut Scheduler, &Agents) -> Result<(), Refusal> + Send + 'static,
) -> Result<NoContent, ApiError> {
    let mut key = None;
    if let Some((registry, name)) = api.registry.as_deref().zip(NodeName::try_from(name.clone()).ok()) {
        key = Some(registry.keys.public_key(&Role::Member(member, name), &revoked(api, registry).await?));
    }
    let remove = move |scheduler: &mut Scheduler, agents: &Agents| {
        match retire(scheduler, agents) {
            // The member was added, but has never joined.
            Err(Refusal::Unknown(_))
                if key.as_ref().is_some_and(|key| scheduler.state().access().issued_keys.contains(key)) => {}
            retired => retired?,
        }
        key.into_iter().for_each(|key| scheduler.revoke_key(key));
        scheduler.record(caller.audit_event(&format!("{}-remove", member.word()), name));
        Ok(())
    };
    change_keys(api, remove).await.map(|()| NoContent)
}

/// Records the change in the journal before telling NATS, so that a revocation is retried if that fails.
async fn change_keys(
    api: &Api,
    act: impl FnOnce(&mut Scheduler, &Agents) -> Result<(), Refusal> + Send + 'static,
) -> Result<(), ApiError> {
    let revoked =
        api.engine.change(act, |committed, ()| Ok(committed.scheduler.state().access().revoked_keys.clone())).await?;
    let Some(registry) = &api.registry else { return Ok(()) };
    registry.revoke(&revoked).await.map_err(|error| {
        let message = format!("this is recorded, but NATS has yet to learn of it ({error:#}); neap keeps trying");
        ApiError::new(ErrorCode::NatsFailed, message)
    })
}

async fn revoked(api: &Api, registry: &Registry) -> Result<BTreeSet<String>, ApiError> {
    let recorded = api.engine.read_state(|state| Ok(state.access().revoked_keys.clone())).await?;
    let refused = registry.revoked().await.map_err(|error| {
        ApiError::new(ErrorCode::NatsFailed, format!("cannot ask NATS for its revoked keys ({error:#}); try again"))
    });
    Ok(&recorded | &refused?)
}

fn has_no_keys() -> Refusal {
    Refusal::Conflict("this cluster has no keys to give or revoke; `neap init` sets up one that has".to_owned())
}
