//! `/v1/status`, `/v1/nodes`, `/v1/limits`, `/v1/policy` and `/v1/backup`.

use axum::extract::{Path, Query, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use bytes::Bytes;
use neap_common::api::{AssociationView, GatewayView, LimitsChange, LimitsView, NodeView, PolicyOutcome, Status};
use neap_common::policy::Policy;
use neap_common::text::counted;
use neap_common::text_file;
use neap_scheduler::{Refusal, Scheduler};
use serde::Deserialize;

use super::access::Caller;
use super::error::{ApiError, ApiResult, parse_json};
use super::{Api, Shared};
use crate::backup::Backup;
use crate::engine::{Failure, Stored};
use crate::fleet::Fleet;

pub async fn status(State(api): Shared, Extension(caller): Extension<Caller>) -> Json<Status> {
    let standing = api.engine.standing.borrow().clone();
    Json(Status {
        leading: standing.is_leading(),
        version: env!("CARGO_PKG_VERSION").to_owned(),
        journal: standing.journal,
        url: api.url.clone(),
        user: caller.user,
        administrator: caller.is_administrator,
    })
}

pub async fn gateways(State(api): Shared) -> ApiResult<Vec<GatewayView>> {
    Ok(Json(api.engine.read(|stored| Ok(stored.gateways.views(stored.scheduler.state()))).await?))
}

pub async fn nodes(State(api): Shared) -> ApiResult<Vec<NodeView>> {
    Ok(Json(api.engine.read(|stored| Ok(stored.node_views())).await?))
}

pub async fn drain(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(target): Path<String>,
) -> ApiResult<NodeView> {
    set_drained(&api, &caller, target, true).await
}

pub async fn undrain(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(target): Path<String>,
) -> ApiResult<NodeView> {
    set_drained(&api, &caller, target, false).await
}

async fn set_drained(api: &Api, caller: &Caller, target: String, drained: bool) -> ApiResult<NodeView> {
    let act = caller.did(if drained { "drain" } else { "undrain" }, &target);
    let change = api.engine.change(
        move |scheduler, _| scheduler.set_drained(&target, drained).inspect(|_| scheduler.record(act)),
        |stored, node| Ok(stored.fleet.add_reported(stored.scheduler.state().node_view(node))),
    );
    Ok(Json(change.await?))
}

pub async fn limits(State(api): Shared, Extension(caller): Extension<Caller>) -> ApiResult<LimitsView> {
    Ok(Json(api.engine.read(move |stored| Ok(stored.scheduler.state().limits_view(&caller.user))).await?))
}

pub async fn set_limits(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    body: Bytes,
) -> Result<(StatusCode, Json<AssociationView>), ApiError> {
    let LimitsChange { user, bank, limits } = parse_json(&body)?;
    let change = api.engine.change(
        move |scheduler, _| {
            let mut policy = scheduler.state().policy().clone();
            let association = policy.set_limits(&user, bank.as_deref(), &limits).map_err(Refusal::Invalid)?;
            let was_listed = scheduler.state().policy().associations().any(|listed| listed == association);
            scheduler.set_policy(policy);
            let detail = format!("{user} in {}: {}", association.bank, serde_json::json!(limits));
            scheduler.record(caller.did("limits-set", detail));
            Ok((if was_listed { StatusCode::OK } else { StatusCode::CREATED }, association))
        },
        |stored, (status, association)| Ok((status, Json(stored.scheduler.state().association_view(&association)))),
    );
    Ok(change.await?)
}

#[derive(Default, Deserialize)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Json,
    Toml,
}

#[derive(Deserialize)]
pub struct PolicyQuery {
    #[serde(default)]
    format: Format,
}

pub async fn policy(State(api): Shared, Query(query): Query<PolicyQuery>) -> Result<Response, ApiError> {
    let policy = api.engine.read(|stored| Ok(stored.scheduler.state().policy().clone())).await?;
    Ok(match query.format {
        Format::Json => Json(policy.as_file()).into_response(),
        Format::Toml => policy.to_toml().into_response(),
    })
}

/// A misspelt `dry_run` must not apply the policy.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ApplyQuery {
    #[serde(default)]
    dry_run: bool,
}

pub async fn apply_policy(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Query(ApplyQuery { dry_run }): Query<ApplyQuery>,
    body: Bytes,
) -> ApiResult<PolicyOutcome> {
    let policy = Policy::parse(&text_file::decode(&body).map_err(ApiError::invalid)?).map_err(|problems| {
        let found = counted(problems.len() as u64, "problem");
        let mut error = ApiError::invalid(format!("the policy has {found}, so the one in force stays"));
        error.body.problems = problems;
        error
    })?;
    let apply = move |scheduler: &mut Scheduler, _: &Fleet| {
        let state = scheduler.state();
        let outcome = PolicyOutcome {
            changed: *state.policy() != policy,
            applied: !dry_run,
            warnings: state.policy_warnings(&policy),
        };
        if !dry_run && outcome.changed {
            let (banks, associations) = (policy.banks.len() as u64, policy.associations().count() as u64);
            let detail = format!("{}, {}", counted(banks, "bank"), counted(associations, "association"));
            scheduler.record(caller.did("policy-apply", detail));
            scheduler.set_policy(policy);
        }
        Ok(outcome)
    };
    Ok(Json(api.engine.change(apply, |_, outcome| Ok(outcome)).await?))
}

pub async fn backup(State(api): Shared, Extension(caller): Extension<Caller>) -> Result<Bytes, ApiError> {
    let image = |stored: &mut Stored| Ok(stored.journal.image(stored.scheduler));
    let record = move |scheduler: &mut Scheduler, _: &Fleet| {
        scheduler.record(caller.did("backup", ""));
        Ok(())
    };
    let snapshot = match api.engine.change(record, move |stored, ()| image(stored)).await {
        // With the disk full, a backup matters more than the record of it.
        Err(Failure::Full(_)) => api.engine.read(image).await?,
        snapshot => snapshot?,
    };
    Ok(Backup::write(snapshot, api.nats.all_pages().await?))
}
