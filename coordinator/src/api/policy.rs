//! `/v1/policy`.

use axum::extract::{Query, State};
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use neap_common::api::PolicyOutcome;
use neap_common::policy::Policy;
use neap_common::text::counted;
use neap_common::text_file;
use neap_scheduler::Scheduler;
use schemars::JsonSchema;
use serde::Deserialize;

use super::Shared;
use super::access::Caller;
use super::body::{Raw, Text};
use super::error::{ApiError, ApiResult};
use super::openapi::{Operation, Output};
use crate::fleet::Fleet;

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
}

pub async fn show(State(api): Shared, Query(query): Query<PolicyQuery>) -> Result<Shown, ApiError> {
    let policy = api.engine.read(|stored| Ok(stored.scheduler.state().policy().clone())).await?;
    Ok(Shown(policy, query.format))
}

pub struct Shown(Policy, Format);

impl IntoResponse for Shown {
    fn into_response(self) -> Response {
        match self.1 {
            Format::Json => Json(self.0.as_file()).into_response(),
            Format::Toml => Raw::<Text>::new(self.0.to_toml()).into_response(),
        }
    }
}

impl Output for Shown {
    fn describe(operation: &mut Operation) {
        operation.gives_json::<serde_json::Map<String, serde_json::Value>>("200");
        <Raw<Text> as Output>::describe(operation);
    }
}

/// A misspelt `dry_run` must not apply the policy.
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
    let policy = Policy::parse(&text_file::decode(&body.0).map_err(ApiError::invalid)?).map_err(|problems| {
        let found = counted(problems.len() as u64, "problem");
        let mut error = ApiError::invalid(format!("the policy has {found}, so the one in force stays"));
        error.body.problems = problems;
        error
    })?;
    let outcome = move |scheduler: &Scheduler, policy: &Policy| PolicyOutcome {
        changed: scheduler.state().policy() != policy,
        applied: !dry_run,
        warnings: scheduler.state().policy_warnings(policy),
        effects: Vec::new(),
    };
    if dry_run {
        let rehearse = move |copy: Scheduler| {
            let outcome = outcome(&copy, &policy);
            PolicyOutcome { effects: copy.try_policy(policy), ..outcome }
        };
        return Ok(Json(api.on_a_copy(rehearse).await?));
    }
    let apply = move |scheduler: &mut Scheduler, _: &Fleet| {
        let outcome = outcome(scheduler, &policy);
        if outcome.changed {
            let (banks, associations) = (policy.banks.len() as u64, policy.associations().count() as u64);
            let detail = format!("{}, {}", counted(banks, "bank"), counted(associations, "association"));
            scheduler.record(caller.did("policy-apply", detail));
            scheduler.set_policy(policy);
        }
        Ok(outcome)
    };
    Ok(Json(api.engine.change(apply, |_, outcome| Ok(outcome)).await?))
}
