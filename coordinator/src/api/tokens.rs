//! `/v1/tokens`.

use std::time::Duration;

use axum::extract::{Path, State};
use axum::{Extension, Json};
use neap_protocol::api::{NewToken, TokenRequest, TokenView};
use neap_protocol::token::TokenHash;
use neap_scheduler::{Refusal, Scheduler, Token};
use neap_service::token;
use neap_spec::ids::check_label;
use neap_spec::units::{Time, parse_duration};

use super::Shared;
use super::access::Caller;
use super::body::OptionalJsonBody;
use super::error::{ApiError, ApiResult};

const DEFAULT_LIFETIME: Duration = Duration::from_secs(90 * 86_400);

pub async fn create(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    OptionalJsonBody(TokenRequest { user, name, expires, models_only }): OptionalJsonBody<TokenRequest>,
) -> ApiResult<NewToken> {
    let user = caller.on_behalf_of(user.as_deref(), "make a token for another user")?;
    caller.require_own_login(api.identities.is_administrator(&user))?;
    check_label("a user's name", &user).map_err(ApiError::invalid)?;
    name.iter().try_for_each(|name| check_label("a token's name", name)).map_err(ApiError::invalid)?;
    let life = expires.as_deref().map_or(Ok(DEFAULT_LIFETIME), parse_duration).map_err(ApiError::invalid)?;
    if life.is_zero() {
        return Err(ApiError::invalid("every token expires, and this one would at once; give a time such as 90d"));
    }
    let (secret, now) = (token::generate(api.identities.pin.as_deref()), Time::now());
    let hash = token::hash(secret.as_bytes());
    let (parent, parent_expiry) = caller.parent_token().unzip();
    let expires_at = parent_expiry.into_iter().fold(now + life, Time::min);
    let token = Token { user, name, models_only, parent, created_at: now, expires_at };
    let view = view(&hash, &token);
    let event = caller.audit_event("token-create", format!("{} for {}, until {}", view.id, view.user, view.expires_at));
    let create =
        move |scheduler: &mut Scheduler, _: &_| scheduler.create_token(hash, token).map(|()| scheduler.record(event));
    api.engine.change(create, |_, ()| Ok(())).await?;
    Ok(Json(NewToken { token: secret, view }))
}

pub async fn list(State(api): Shared, Extension(caller): Extension<Caller>) -> ApiResult<Vec<TokenView>> {
    let tokens = api.engine.read_state(|state| Ok(state.tokens().clone())).await?;
    let mut shown: Vec<_> = tokens.iter().filter(|(_, token)| caller.may_act_as(&token.user)).collect();
    shown.sort_by_key(|(_, token)| (&token.user, token.created_at));
    Ok(Json(shown.into_iter().map(|(hash, token)| view(hash, token)).collect()))
}

pub async fn revoke(
    State(api): Shared,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
) -> ApiResult<TokenView> {
    let revoke = move |scheduler: &mut Scheduler, _: &_| {
        caller.require_live_job(scheduler.state(), "revoke a token")?;
        let mut tokens = scheduler.state().tokens().iter();
        let found = tokens.find(|(hash, token)| hash.id() == id && caller.may_act_as(&token.user));
        let unknown = || Refusal::Unknown("you have no token with this id; `neap token list` gives the ids".to_owned());
        let (hash, view) = found.map(|(hash, token)| (hash.clone(), view(hash, token))).ok_or_else(unknown)?;
        let others = match scheduler.revoke_token(hash) {
            0 => String::new(),
            count => format!(", and {count} made with it"),
        };
        scheduler.record(caller.audit_event("token-revoke", format!("{id} of {}{others}", view.user)));
        Ok(view)
    };
    Ok(Json(api.engine.change(revoke, |_, view| Ok(view)).await?))
}

fn view(hash: &TokenHash, token: &Token) -> TokenView {
    TokenView {
        id: hash.id().to_owned(),
        user: token.user.clone(),
        name: token.name.clone(),
        models_only: token.models_only,
        made_with: token.parent.clone(),
        created_at: token.created_at.rfc3339(),
        expires_at: token.expires_at.rfc3339(),
        expired: token.expires_at <= Time::now(),
    }
}
