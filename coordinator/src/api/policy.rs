//! `/v1/policy`.

use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use neap_files::text_file;
use neap_policy::Policy;
use neap_protocol::api::{ErrorCode, PolicyOutcome};
use neap_scheduler::{Refusal, Scheduler, view};
use neap_spec::text::counted;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Shared;
use super::access::Caller;
use super::body::{Raw, Text};
use super::error::{ApiError, ApiResult};
use super::openapi::{Operation, Output};
use crate::agents::Agents;
use crate::unix_groups;

const BLANK: &str = "this policy is empty, and would remove every limit, so the one in force stays; check whatever wrote \
                     the file, or to remove them all, apply one that has just the line [defaults]";

#[derive(Default, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    #[default]
    Json,
    Toml,
}

#[derive(Deserialize, JsonSchema)]
pub struct PolicyQuery {
    #[serde(default)]
    format: Format,
    /// Show the policy from this many applies ago. For administrators.
    previous: Option<usize>,
}

pub async fn show(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Query(query): Query<PolicyQuery>,
) -> Result<PolicyReply, ApiError> {
    query.previous.map_or(Ok(()), |_| caller.require_administrator("see earlier policies"))?;
    let policy = api.engine.read_state(move |state| {
        query.previous.map_or(Ok(state.policy()), |back| view::replaced_policy(state, back)).cloned()
    });
    let mut policy = policy.await?;
    if !caller.is_administrator {
        policy.notifications.administrators.clear();
    }
    Ok(PolicyReply(policy, query.format))
}

pub struct PolicyReply(Policy, Format);

impl IntoResponse for PolicyReply {
    fn into_response(self) -> Response {
        match self.1 {
            Format::Json => Json(self.0.as_file()).into_response(),
            Format::Toml => Raw::<Text>::new(self.0.to_toml()).into_response(),
        }
    }
}

impl Output for PolicyReply {
    fn describe(operation: &mut Operation) {
        operation.gives_json::<serde_json::Map<String, serde_json::Value>>("200");
        <Raw<Text> as Output>::describe(operation);
    }
}

/// Unknown fields are refused, so that a misspelt `dry_run` cannot apply the policy.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ApplyQuery {
    #[serde(default)]
    dry_run: bool,
}

pub async fn apply(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Query(ApplyQuery { dry_run }): Query<ApplyQuery>,
    body: Raw<Text>,
) -> ApiResult<PolicyOutcome> {
    let text = text_file::decode(&body.0).map_err(ApiError::invalid)?;
    let mut policy = Policy::parse(&text).map_err(|problems| {
        let found = counted(problems.len() as u64, "problem");
        let message = format!("the policy has {found}, so the one in force stays");
        ApiError { problems, ..ApiError::new(ErrorCode::InvalidPolicy, message) }
    })?;
    let known = api.engine.read_state(|state| Ok(state.policy().groups.clone())).await?;
    let groups = unix_groups::named_in(&policy);
    unix_groups::fill_in(&mut policy, &unix_groups::look_up(&groups).await, &known);
    if let Some(group) = groups.iter().find(|&group| !policy.groups.contains_key(group)) {
        return Err(Refusal::Conflict(format!(
            "the coordinator's host has no Unix group {group:?}, so the policy in force stays; try `getent group` there"
        ))
        .into());
    }
    let is_blank = Policy::is_blank(&text);
    let check = move |scheduler: &Scheduler| match is_blank && scheduler.state().policy().has_limits() {
        true => Err(Refusal::Conflict(BLANK.to_owned())),
        false => Ok(()),
    };
    let outcome = move |scheduler: &Scheduler, policy: &Policy| PolicyOutcome {
        changed: scheduler.state().policy() != policy,
        applied: !dry_run,
        warnings: view::policy_warnings(scheduler.state(), policy),
        effects: Vec::new(),
    };
    if dry_run {
        let rehearse = move |copy: Scheduler| {
            let outcome = outcome(&copy, &policy);
            check(&copy).map(|()| PolicyOutcome { effects: copy.try_policy(policy), ..outcome })
        };
        return Ok(Json(api.on_scheduler_copy(rehearse).await??));
    }
    let apply = move |scheduler: &mut Scheduler, _: &Agents| {
        check(scheduler)?;
        let outcome = outcome(scheduler, &policy);
        if outcome.changed {
            let (banks, associations) = (policy.banks.len() as u64, policy.associations().count() as u64);
            let detail = format!("{}, {}", counted(banks, "bank"), counted(associations, "association"));
            scheduler.record(caller.audit_event("policy-apply", detail));
            scheduler.replace_policy(policy);
        }
        Ok(outcome)
    };
    Ok(Json(api.engine.change(apply, |_, outcome| Ok(outcome)).await?))
}
