//! `/v1/reservations`.

use axum::extract::{Path, State};
use axum::response::NoContent;
use axum::{Extension, Json};
use neap_protocol::api::{ReservationRequest, ReservationView};
use neap_scheduler::{Refusal, Scheduler, view};

use super::Shared;
use super::access::Caller;
use super::body::JsonBody;
use super::error::{ApiError, ApiResult};
use crate::engine::Committed;

pub async fn list(State(api): Shared) -> ApiResult<Vec<ReservationView>> {
    Ok(Json(api.engine.read_state(|state| Ok(view::reservation_views(state))).await?))
}

pub async fn set(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
    JsonBody(asked): JsonBody<ReservationRequest>,
) -> ApiResult<ReservationView> {
    let reserve = move |scheduler: &mut Scheduler, _: &_| {
        scheduler.reserve(&name, asked)?;
        let summary = view::find_reservation(scheduler.state(), &name).map(|made| made.summary()).unwrap_or_default();
        scheduler.record(caller.audit_event("reservation-set", format!("{name}, {summary}")));
        Ok(name)
    };
    let show = |committed: &mut Committed, name: String| {
        let found = view::find_reservation(committed.scheduler.state(), &name);
        found.ok_or_else(|| Refusal::Conflict(format!("the reservation {name} was removed at once; set it again")))
    };
    Ok(Json(api.engine.change(reserve, show).await?))
}

pub async fn remove(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(name): Path<String>,
) -> Result<NoContent, ApiError> {
    let remove = move |scheduler: &mut Scheduler, _: &_| {
        scheduler.remove_reservation(&name).map(|()| scheduler.record(caller.audit_event("reservation-remove", name)))
    };
    Ok(api.engine.change(remove, |_, ()| Ok(NoContent)).await?)
}
