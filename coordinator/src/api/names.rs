//! `/v1/names`: the names of ended models, which are reserved for their owners.

use axum::extract::{Path, State};
use axum::{Extension, Json};
use neap_protocol::api::ReservedName;
use neap_scheduler::{Scheduler, view};

use super::Shared;
use super::access::Caller;
use super::error::ApiResult;

pub async fn list(State(api): Shared) -> ApiResult<Vec<ReservedName>> {
    Ok(Json(api.engine.read_state(|state| Ok(view::reserved_names(state).collect())).await?))
}

pub async fn release(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> ApiResult<ReservedName> {
    let release = move |scheduler: &mut Scheduler, _: &_| {
        caller.require_live_job(scheduler.state(), "release a name")?;
        let released = scheduler.release_name(&name, |owner| caller.may_act_as(owner))?;
        scheduler.record(caller.audit_event("name-release", format!("{name}, of {}", released.user)));
        Ok(released)
    };
    Ok(Json(api.engine.change(release, |_, released| Ok(released)).await?))
}
