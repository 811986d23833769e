//! `/v1/events`: the audit log.

use std::collections::BTreeMap;
use std::time::Duration;

use axum::Extension;
use axum::extract::{Query, State};
use axum::http::Uri;
use neap_protocol::api::EventView;
use neap_scheduler::AuditEvent;
use neap_spec::ids::JobId;
use neap_spec::units::{Time, parse_duration};
use schemars::JsonSchema;
use serde::Deserialize;

use super::Shared;
use super::access::Caller;
use super::error::ApiError;
use super::paging::Paged;
use crate::archive;

const DEFAULT_SINCE: Duration = Duration::from_secs(30 * 86_400);
const DEFAULT_LIMIT: usize = 100;
const MAX_EVENTS: usize = 100_000;

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct EventsQuery {
    since: Option<String>,
    user: Option<String>,
    job: Option<JobId>,
    limit: Option<usize>,
    /// Only events before the one with this `cursor`.
    before: Option<String>,
}

impl Caller {
    pub fn audit_event(&self, action: &str, detail: impl Into<String>) -> AuditEvent {
        let token = self.token.as_ref().map(|(id, _)| id.clone());
        AuditEvent {
            user: self.user.clone(),
            token,
            action: action.to_owned(),
            detail: detail.into(),
            ..AuditEvent::default()
        }
    }
}

/// Lists the newest matching events, oldest first.
pub async fn list(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Query(EventsQuery { since, user, job, limit, before }): Query<EventsQuery>,
    uri: Uri,
) -> Result<Paged<EventView>, ApiError> {
    let parse =
        |cursor: &str| cursor.split_once('-').and_then(|(at, n)| Some((Time(at.parse().ok()?), n.parse().ok()?)));
    let before = before.as_deref().map_or(Some((Time(u64::MAX), u64::MAX)), parse);
    let before = before.ok_or_else(|| ApiError::invalid("`before` must be an event's `cursor`"))?;
    let since = since.as_deref().map_or(Ok(DEFAULT_SINCE), parse_duration).map_err(ApiError::invalid)?;
    let limit = Some(limit.unwrap_or(DEFAULT_LIMIT)).filter(|&limit| limit <= MAX_EVENTS);
    let limit = limit.ok_or_else(|| ApiError::invalid(format!("the limit may be at most {MAX_EVENTS}")))?;
    let read = api.engine.read_state(|state| {
        Ok((
            state.access().audit_events.iter().cloned().collect::<Vec<_>>(),
            state.policy().clone(),
            state.wall_time(),
            state.access().earliest_audit_time,
        ))
    });
    let (recent, policy, now, earliest) = read.await?;
    let start = Time(now.0.saturating_sub(since.as_millis() as u64)).max(earliest.unwrap_or(now));
    let wanted = |event: AuditEvent| {
        let is_asked = (event.at, event.number) < before
            && user.as_ref().is_none_or(|user| *user == event.user)
            && job.is_none_or(|job| event.job.as_ref().is_some_and(|(own, _)| *own == job));
        (is_asked && event.at >= start && caller.may_see(&policy, &event)).then_some(((event.at, event.number), event))
    };
    let mut found: BTreeMap<_, _> = recent.into_iter().filter_map(wanted).collect();
    let _permit = api.long_readers.acquire().await;
    // Read the archive after memory, so that an event that is archived in between is seen twice rather than missed.
    for bucket in (archive::bucket_of_events(start)..=archive::bucket_of_events(now.min(before.0))).rev() {
        if found.len() <= limit {
            found.extend(archive::read_events(&api.nats.pages_in(bucket).await?).filter_map(wanted));
        }
    }
    let older = found.len().saturating_sub(limit);
    let events: Vec<EventView> = found.into_values().skip(older).map(view).collect();
    let cursor = events.first().filter(|_| older > 0).map(|event| event.cursor.clone());
    Ok(Paged::leading_to(events, &uri, "before", cursor))
}

fn view(AuditEvent { at, number, user, token, action, detail, job, .. }: AuditEvent) -> EventView {
    let (job, owner) = job.map(|(job, association)| (job, association.user.to_string())).unzip();
    EventView { cursor: format!("{}-{number}", at.0), at: at.rfc3339(), user, token, action, job, owner, detail }
}
