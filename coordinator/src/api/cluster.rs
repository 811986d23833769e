//! The cluster as a whole: its status, nodes, gateways, idle jobs, queues, limits, shares, usage and backup.

use std::num::NonZeroUsize;

use axum::extract::{Path, Query, State};
use axum::http::{StatusCode, Uri};
use axum::{Extension, Json};
use futures_util::TryStreamExt;
use neap_protocol::api::{
    AssociationView, CallRecord, GatewayView, JobView, LimitsChange, LimitsView, NodeView, QueueView, ShareView,
    Status, UsageRecord,
};
use neap_scheduler::{AuditEvent, NodeId, Refusal, Scheduler, view};
use neap_spec::units::Time;
use schemars::JsonSchema;
use serde::Deserialize;

use super::access::Caller;
use super::body::{Binary, JsonBody, Streamed};
use super::error::{ApiError, ApiResult};
use super::openapi::{Operation, Output};
use super::paging::Paged;
use super::{Api, Shared};
use crate::agents::Agents;
use crate::backup;
use crate::engine::{Committed, Failure};

pub async fn status(State(api): Shared, Extension(caller): Extension<Caller>) -> Json<Status> {
    let leadership = api.engine.leadership.borrow().clone();
    Json(Status {
        leading: leadership.is_leading(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        journal: leadership.journal,
        url: api.url.clone(),
        user: caller.user,
        shared: api.registry.is_some(),
        administrator: caller.is_administrator,
        token: caller.token.map(|(id, _)| id),
    })
}

pub async fn gateways(State(api): Shared) -> ApiResult<Vec<GatewayView>> {
    Ok(Json(api.engine.read(|committed| Ok(committed.gateways.views(committed.scheduler.state()))).await?))
}

#[derive(Deserialize, JsonSchema)]
pub struct NodesQuery {
    limit: Option<NonZeroUsize>,
    /// The last name on the previous page.
    after: Option<String>,
}

pub async fn nodes(State(api): Shared, Query(query): Query<NodesQuery>, uri: Uri) -> Result<Paged<NodeView>, ApiError> {
    let mut nodes = api.engine.read(|committed| Ok(committed.node_views())).await?;
    if query.limit.is_some() || query.after.is_some() {
        nodes.retain(|node| Some(node.name.as_str()) > query.after.as_deref());
        nodes.sort_by(|one, other| one.name.cmp(&other.name));
    }
    Ok(Paged::new(nodes, query.limit, &uri, |node| node.name.to_string()))
}

/// Unknown fields are refused, so that a misspelt `at` cannot drain the node at once.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct DrainQuery {
    at: Option<String>,
    /// One line, which everyone can read.
    reason: Option<String>,
}

pub async fn drain(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(target): Path<String>,
    Query(DrainQuery { at, reason }): Query<DrainQuery>,
) -> ApiResult<NodeView> {
    let at = parse_time("at", at)?;
    let more = [at.map(|at| format!(" at {}", at.rfc3339())), reason.as_ref().map(|reason| format!(": {reason}"))];
    let event = caller.audit_event("drain", target.clone() + &String::from_iter(more.into_iter().flatten()));
    let drain = move |scheduler: &mut Scheduler| match at {
        None => scheduler.set_drained(&target, true, reason),
        Some(at) => scheduler.plan_drain(&target, at, reason),
    };
    change_node(&api, event, drain).await
}

pub fn parse_time(key: &str, text: Option<String>) -> Result<Option<Time>, ApiError> {
    let invalid =
        || ApiError::invalid(format!("`{key}` is not a time; write it like 2026-03-01 or 2026-03-01T08:00:00Z"));
    let read = |text: String| Time::from_rfc3339(&text).or_else(|| Time::from_rfc3339(&format!("{text}T00:00:00Z")));
    text.map(|text| read(text).ok_or_else(invalid)).transpose()
}

pub async fn undrain(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(target): Path<String>,
) -> ApiResult<NodeView> {
    let event = caller.audit_event("undrain", &target);
    change_node(&api, event, move |scheduler| scheduler.set_drained(&target, false, None)).await
}

async fn change_node(
    api: &Api,
    event: AuditEvent,
    change: impl FnOnce(&mut Scheduler) -> Result<NodeId, Refusal> + Send + 'static,
) -> ApiResult<NodeView> {
    let change = api.engine.change(
        move |scheduler, _| change(scheduler).inspect(|_| scheduler.record(event)),
        |committed, node| Ok(committed.agents.with_live_data(view::node_view(committed.scheduler.state(), node))),
    );
    Ok(Json(change.await?))
}

pub async fn limits(State(api): Shared, Extension(caller): Extension<Caller>) -> ApiResult<LimitsView> {
    Ok(Json(api.engine.read_state(move |state| Ok(view::limits_view(state, &caller.user))).await?))
}

/// The reply to a change of limits: the association, with status 201 if it is new to the policy.
type AssociationReply = (StatusCode, Json<AssociationView>);

impl Output for AssociationReply {
    fn describe(operation: &mut Operation) {
        ["200", "201"].into_iter().for_each(|status| operation.gives_json::<AssociationView>(status));
    }
}

pub async fn set_limits(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    JsonBody(LimitsChange { user, bank, limits }): JsonBody<LimitsChange>,
) -> Result<AssociationReply, ApiError> {
    let change = api.engine.change(
        move |scheduler, _| {
            let mut policy = scheduler.state().policy().clone();
            let association = policy.set_limits(&user, bank.as_deref(), &limits).map_err(Refusal::Invalid)?;
            let was_listed = scheduler.state().policy().membership(&association).is_some();
            scheduler.set_policy(policy);
            let detail = format!("{user} in {}: {}", association.bank, serde_json::json!(limits));
            scheduler.record(caller.audit_event("limits-set", detail));
            Ok((if was_listed { StatusCode::OK } else { StatusCode::CREATED }, association))
        },
        |committed, (status, association)| {
            Ok((status, Json(view::association_view(committed.scheduler.state(), &association))))
        },
    );
    Ok(change.await?)
}

pub async fn idle_jobs(State(api): Shared) -> ApiResult<Vec<JobView>> {
    Ok(Json(api.engine.read_state(|state| Ok(view::idle_jobs(state))).await?))
}

pub async fn queues(State(api): Shared) -> ApiResult<Vec<QueueView>> {
    Ok(Json(api.engine.read_state(|state| Ok(view::queue_views(state))).await?))
}

pub async fn shares(State(api): Shared) -> ApiResult<Vec<ShareView>> {
    Ok(Json(api.engine.read_state(|state| Ok(view::shares_view(state))).await?))
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct UsageQuery {
    since: Option<String>,
    until: Option<String>,
}

pub async fn usage(State(api): Shared, Query(query): Query<UsageQuery>) -> ApiResult<Vec<UsageRecord>> {
    let (since, until) = (parse_time("since", query.since)?, parse_time("until", query.until)?);
    Ok(Json(api.engine.read_state(move |state| view::usage_records(state, since, until)).await?))
}

pub async fn calls(State(api): Shared, Query(query): Query<UsageQuery>) -> ApiResult<Vec<CallRecord>> {
    let (since, until) = (parse_time("since", query.since)?, parse_time("until", query.until)?);
    Ok(Json(api.engine.read_state(move |state| view::call_records(state, since, until)).await?))
}

pub async fn backup(State(api): Shared, Extension(caller): Extension<Caller>) -> Result<Streamed<Binary>, ApiError> {
    let take =
        |committed: &mut Committed| Ok(committed.journal.stamp(committed.scheduler.state().snapshot_for_backup()));
    let record = move |scheduler: &mut Scheduler, _: &Agents| {
        scheduler.record(caller.audit_event("backup", ""));
        Ok(())
    };
    let snapshot = match api.engine.change(record, move |committed, ()| take(committed)).await {
        // If the disk is full, take the backup without recording an audit event.
        Err(Failure::Full(_)) => api.engine.read(take).await?,
        snapshot => snapshot?,
    };
    let encoded = tokio::task::spawn_blocking(|| snapshot.encode()).await.expect("a panic ends the process");
    Streamed::new(backup::take(encoded, &api.nats).await?.err_into()).await
}
