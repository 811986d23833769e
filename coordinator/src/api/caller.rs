//! Who is asking, and what they may do.

use axum::extract::connect_info::Connected;
use axum::extract::{ConnectInfo, Request, State};
use axum::http::{StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::serve::IncomingStream;
use neap_common::ids::JobId;
use neap_scheduler::Refusal;
use nix::unistd::{Uid, User};
use subtle::ConstantTimeEq;
use tokio::net::UnixListener;

use super::Shared;
use super::error::ApiError;
use super::idempotency::Key;

#[derive(Clone, Debug)]
pub struct Caller {
    pub user: String,
    pub is_administrator: bool,
    pub key: Option<Key>,
}

impl Caller {
    pub fn may_act_as(&self, user: &str) -> bool {
        self.is_administrator || self.user == user
    }

    pub fn require_administrator(&self, action: &str) -> Result<(), Refusal> {
        if self.is_administrator {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!("only an administrator may {action}, and {} is not one", self.user)))
    }

    /// The user whom a new job belongs to.
    pub fn submitter(&self, asked: Option<&str>) -> Result<String, Refusal> {
        let user = asked.unwrap_or(&self.user);
        if user != self.user {
            self.require_administrator("submit as another user")?;
        }
        Ok(user.to_owned())
    }

    /// Finds a job that the caller may control.
    pub fn own_job(&self, state: &neap_scheduler::State, reference: &str) -> Result<JobId, Refusal> {
        let job = state.find_job(reference)?;
        self.require_owner(job, &state.spec(job).association.user).map(|()| job)
    }

    pub fn require_owner(&self, job: JobId, owner: &str) -> Result<(), Refusal> {
        if self.may_act_as(owner) {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!("job {job} is {owner}'s; ask them, or an administrator")))
    }
}

pub struct Access {
    /// The coordinator's own user, whom the token also stands for.
    owner: Caller,
    administrators: Vec<String>,
    token: Option<String>,
}

impl Access {
    pub fn new(administrators: Vec<String>, token: Option<String>) -> Self {
        Self {
            owner: Caller { user: user_name(Uid::effective()), is_administrator: true, key: None },
            administrators,
            token,
        }
    }
}

/// A user that the host has no name for goes by number.
fn user_name(uid: Uid) -> String {
    User::from_uid(uid).ok().flatten().map_or_else(|| uid.to_string(), |user| user.name)
}

/// The user at the other end of the Unix socket, as the kernel tells it.
#[derive(Clone)]
pub struct Peer(Option<Uid>);

impl Connected<IncomingStream<'_, UnixListener>> for Peer {
    fn connect_info(stream: IncomingStream<'_, UnixListener>) -> Self {
        Self(stream.io().peer_cred().ok().map(|credentials| credentials.uid().into()))
    }
}

pub async fn by_peer(
    State(api): Shared,
    ConnectInfo(peer): ConnectInfo<Peer>,
    request: Request,
    next: Next,
) -> Response {
    let caller = match peer.0 {
        Some(uid) if uid == Uid::effective() => Some(api.access.owner.clone()),
        // The lookup may go to a directory server.
        Some(uid) => (tokio::task::spawn_blocking(move || user_name(uid)).await.ok()).map(|user| Caller {
            is_administrator: uid.is_root() || api.access.administrators.contains(&user),
            user,
            key: None,
        }),
        None => None,
    };
    admit(caller, "the socket does not tell who you are", request, next).await
}

pub async fn by_token(State(api): Shared, request: Request, next: Next) -> Response {
    let credentials =
        request.headers().get(header::AUTHORIZATION).and_then(|value| value.to_str().ok()?.split_once(' '));
    let is_right = credentials.zip(api.access.token.as_ref()).is_some_and(|((scheme, given), token)| {
        scheme.eq_ignore_ascii_case("bearer") && bool::from(given.trim().as_bytes().ct_eq(token.as_bytes()))
    });
    let problem = "the token is missing or wrong; set NEAP_TOKEN, or send `Authorization: Bearer TOKEN`";
    admit(is_right.then(|| api.access.owner.clone()), problem, request, next).await
}

async fn admit(caller: Option<Caller>, problem: &str, mut request: Request, next: Next) -> Response {
    let Some(caller) = caller else {
        return ([(header::WWW_AUTHENTICATE, "Bearer")], ApiError::new(StatusCode::UNAUTHORIZED, problem))
            .into_response();
    };
    request.extensions_mut().insert(caller);
    next.run(request).await
}
