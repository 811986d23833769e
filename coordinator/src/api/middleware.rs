//! The middleware in front of every route that needs a caller: authentication, throttling and reading the body.

use std::time::Duration;

use axum::Extension;
use axum::body::{Body, HttpBody};
use axum::extract::{Request, State};
use axum::http::{HeaderMap, HeaderValue, header};
use axum::middleware::Next;
use axum::response::Response;
use bytes::Bytes;
use neap_protocol::api::{ErrorCode, IDEMPOTENCY_KEY, referral_header};
use neap_scheduler::view::{TaskStanding, task_standing};
use neap_spec::units::{format_duration, format_size};

use super::access::{Caller, Voucher};
use super::error::ApiError;
use super::identity::TokenError;
use super::listen::Peer;
use super::{Api, Shared};
use crate::engine::Failure;
use crate::job_credentials::JobClaim;

const MAX_BODY_BYTES: u64 = 8 << 20;
const BODY_TIMEOUT: Duration = Duration::from_secs(30);
pub const MAX_KEY_LENGTH: usize = 128;

/// The `Idempotency-Key` header, which makes a change to a job safe to repeat.
#[derive(Clone, Debug)]
pub struct IdempotencyKey {
    pub text: String,
    /// A checksum of the request, which detects a key that is reused for a different request.
    pub request: u32,
}

#[derive(Clone)]
pub struct WholeBody(pub Bytes);

pub async fn admit(
    State(api): Shared,
    Extension(Peer(local_user)): Extension<Peer>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (mut head, body) = request.into_parts();
    // Where jobs run as the agent's account, only its token tells whose job is on the socket.
    let is_job = |token| api.identities.is_jobs(token, &api.engine.leadership.borrow().journal);
    let local_user = local_user.filter(|_| !bearer(&head.headers).is_some_and(is_job));
    let caller = match &local_user {
        Some(user) => api.identities.named(user.clone()),
        None => authenticate(&api, &head.headers).await?,
    };
    let size = body.size_hint().exact().unwrap_or(MAX_BODY_BYTES);
    if size > MAX_BODY_BYTES {
        return Err(too_large());
    }
    let _permit = api.throttle.admit(&caller.user, size)?;
    let body = read(body).await?;
    let request = || crc32fast::hash(&[head.uri.to_string().as_bytes(), &body].concat());
    let key = key_text(&head.headers)?.map(|text| IdempotencyKey { text, request: request() });
    head.extensions.insert(Caller { key, ..caller });
    head.extensions.insert(WholeBody(body.clone()));
    let mut reply = next.run(Request::from_parts(head, Body::from(body))).await;
    let referral = refer(&api, local_user.as_deref(), &reply);
    reply.headers_mut().extend(referral.unwrap_or_default());
    Ok(reply)
}

fn bearer(headers: &HeaderMap) -> Option<&str> {
    let (scheme, token) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    scheme.eq_ignore_ascii_case("bearer").then(|| token.trim())
}

async fn refuse_ended_job(api: &Api, caller: Caller) -> Result<Caller, ApiError> {
    let Some(Voucher::Job(JobClaim { job, task, user })) = caller.voucher.clone() else { return Ok(caller) };
    if api.engine.read_state(move |state| Ok(task_standing(state, task, job, &user))).await? == TaskStanding::Over {
        let message = format!("this is the credential of a task of job {job}, which has ended; `neap login` instead");
        return Err(ApiError::new(ErrorCode::TokenExpired, message));
    }
    Ok(caller)
}

pub async fn authenticate(api: &Api, headers: &HeaderMap) -> Result<Caller, ApiError> {
    let (given, leadership) = (bearer(headers), api.engine.leadership.borrow().clone());
    let problem = match given.map_or(Err(TokenError::Wrong), |given| api.identities.by_token(given, &leadership)) {
        Ok(caller) => return refuse_ended_job(api, caller).await,
        Err(TokenError::NotVouched(problem)) => return Err(ApiError::new(ErrorCode::Unauthenticated, problem)),
        Err(TokenError::Expired(at)) => {
            let message = format!("the token expired at {}; get another with `neap token create`", at.rfc3339());
            return Err(ApiError::new(ErrorCode::TokenExpired, message));
        }
        Err(TokenError::ModelsOnly) => "this token is only for models; make one without --models-only",
        Err(TokenError::Wrong) => {
            // A standby may not have read a new token from the journal yet.
            if given.is_some()
                && !leadership.is_leading()
                && let Err(standby @ Failure::Standby(_)) = api.engine.read(|_| Ok(())).await
            {
                return Err(standby.into());
            }
            "the token is missing, wrong or revoked; `neap login`, set NEAP_TOKEN, or send `Authorization: Bearer TOKEN`"
        }
    };
    Err(ApiError::new(ErrorCode::Unauthenticated, problem))
}

async fn read(body: Body) -> Result<Bytes, ApiError> {
    let reading = tokio::time::timeout(BODY_TIMEOUT, axum::body::to_bytes(body, MAX_BODY_BYTES as usize));
    let late = |_| format!("a request's body must arrive within {}", format_duration(BODY_TIMEOUT));
    // The other cause of an error is a broken connection, whose client will not see the reply.
    reading.await.map_err(|error| ApiError::new(ErrorCode::RequestTimeout, late(error)))?.map_err(|_| too_large())
}

fn too_large() -> ApiError {
    ApiError::new(ErrorCode::TooLarge, format!("a request may be at most {}", format_size(MAX_BODY_BYTES)))
}

fn key_text(headers: &HeaderMap) -> Result<Option<String>, ApiError> {
    let text = |key: &HeaderValue| {
        let text = key.to_str().ok().filter(|key| (1..=MAX_KEY_LENGTH).contains(&key.len())).map(str::to_owned);
        text.ok_or_else(|| ApiError::invalid(format!("Idempotency-Key must be 1 to {MAX_KEY_LENGTH} ASCII characters")))
    };
    headers.get(IDEMPOTENCY_KEY).map(text).transpose()
}

/// Refers a standby's caller to the leader. One on the socket gets a pass too, so that they need no token.
fn refer(api: &Api, local_user: Option<&str>, reply: &Response) -> Option<HeaderMap> {
    let leader = reply.extensions().get::<ApiError>()?.leader.as_ref().filter(|url| url.starts_with("https://"))?;
    let mut headers = HeaderMap::new();
    headers.insert(referral_header::LEADER, leader.parse().ok()?);
    if let Some(user) = local_user {
        headers.insert(referral_header::PASS, api.identities.pass_for(user)?.parse().ok()?);
    }
    Some(headers)
}
