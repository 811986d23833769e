//! `/v1/tasks/{task}/sessions/{session}/stream`: a connection that carries one session's input and output, for a
//! forwarded port or SSH.
//!
//! The node still gets a session's actions, which are safe to repeat, so its agent may restart meanwhile.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use axum::Extension;
use axum::extract::{Path, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::response::{IntoResponse, Response};
use futures_util::FutureExt;
use hyper::upgrade::Upgraded;
use hyper_util::rt::TokioIo;
use neap_protocol::api::{ErrorCode, TaskView};
use neap_protocol::output::Stream;
use neap_protocol::session::{Action, MAX_SILENCE, MAX_STREAM_PIECE, Progress, STREAM_PROTOCOL, Segment};
use neap_service::frames;
use neap_spec::exit::ExitCause;
use neap_spec::text::OsText;
use tokio::io::{ReadHalf, WriteHalf};
use tokio::time::{sleep, timeout};

use super::access::{AuthorisedTask, Caller, Voucher};
use super::error::ApiError;
use super::listen::KeepsSlot;
use super::{Api, Shared, middleware, sessions};

const RETRY_INTERVAL: Duration = Duration::from_millis(200);
/// The longest that a stream outlives the token that opened it.
const TOKEN_CHECK_INTERVAL: Duration = Duration::from_secs(5);

pub struct SwitchingProtocols;

impl IntoResponse for SwitchingProtocols {
    fn into_response(self) -> Response {
        let headers = [(header::CONNECTION, "upgrade"), (header::UPGRADE, STREAM_PROTOCOL)];
        (StatusCode::SWITCHING_PROTOCOLS, headers).into_response()
    }
}

pub async fn open(
    State(api): Shared,
    Extension(authorised): Extension<AuthorisedTask>,
    Extension(caller): Extension<Caller>,
    Path((_, session)): Path<(String, String)>,
    mut request: Request,
) -> Result<SwitchingProtocols, ApiError> {
    sessions::require_owner(&authorised, &caller)?;
    if request.headers().get(header::UPGRADE).is_none_or(|protocol| protocol != STREAM_PROTOCOL) {
        let remedy = "a proxy before the coordinator must pass them on";
        return Err(ApiError::invalid(format!(
            "send `Connection: upgrade` and `Upgrade: {STREAM_PROTOCOL}`; {remedy}"
        )));
    }
    sessions::check(&authorised.task, &session)?;
    let (relay, upgrade) = (Relay { api, task: authorised.task, session }, hyper::upgrade::on(&mut request));
    let (slot, headers) = (request.extensions().get::<KeepsSlot>().cloned(), request.headers().clone());
    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            tokio::select! {
                () = relay.carry(connection) => {}
                () = until_revoked(&relay.api, &caller, &headers) => {}
            }
        }
        let _ = sessions::act(&relay.api, &relay.task, &relay.session, Action::Close).await;
        drop(slot);
    });
    Ok(SwitchingProtocols)
}

/// Returns once the caller's token stops being valid. A pass from a standby or a login node lasts only minutes, so its
/// expiry does not count.
async fn until_revoked(api: &Api, caller: &Caller, headers: &HeaderMap) {
    loop {
        sleep(TOKEN_CHECK_INTERVAL).await;
        let holds = match (&caller.token, &caller.voucher) {
            (None, _) => true,
            (Some((id, _)), Some(Voucher::LoginNode)) => {
                api.engine.leadership.borrow().login_nodes.iter().any(|(name, node)| node.id(name) == *id)
            }
            (Some(_), _) => middleware::authenticate(api, headers).await.is_ok(),
        };
        if !holds {
            return;
        }
    }
}

struct Relay {
    api: Arc<Api>,
    task: TaskView,
    session: String,
}

type Connection = TokioIo<Upgraded>;

impl Relay {
    /// Returns when the client has gone, or nothing more can pass.
    async fn carry(&self, connection: Upgraded) {
        let ((reader, writer), is_sent) = (tokio::io::split(TokioIo::new(connection)), AtomicBool::new(false));
        let output = self.send_output(writer).then(async |is_whole| {
            is_sent.store(true, Ordering::Relaxed);
            if is_whole.is_some() {
                std::future::pending().await
            }
        });
        tokio::select! {
            _ = self.take_input(reader, &is_sent) => {}
            () = output => {}
        }
    }

    /// Waits out a restart of the node's agent.
    async fn act(&self, action: Action) -> Result<Progress, String> {
        let began = Instant::now();
        loop {
            match sessions::act(&self.api, &self.task, &self.session, action.clone()).await {
                Err(error) if error.code == ErrorCode::NodeUnreachable && began.elapsed() < MAX_SILENCE => {}
                outcome => return outcome.map_err(|error| error.message),
            }
            sleep(RETRY_INTERVAL).await;
        }
    }

    async fn take_input(&self, mut client: ReadHalf<Connection>, is_output_sent: &AtomicBool) -> Option<()> {
        let (mut offset, mut is_open) = (0, true);
        loop {
            let segment = frames::read_at_most(&mut client, MAX_STREAM_PIECE + Segment::OVERHEAD);
            let (bytes, is_last) = match timeout(MAX_SILENCE, segment).await.ok()?.ok()? {
                Segment::Bytes(bytes) => (bytes.0, false),
                // An empty write tells the task that it still has a client, even one that reads nothing.
                Segment::Alive => (Vec::new(), false),
                Segment::End => (Vec::new(), true),
                Segment::Failed(_) => return None,
            };
            is_open = is_open && self.write(offset, &bytes, is_last).await.is_ok();
            offset += bytes.len() as u64;
            // Hanging up any sooner could cost the client the last of the output.
            if !is_open && is_output_sent.load(Ordering::Relaxed) {
                return None;
            }
        }
    }

    async fn write(&self, mut offset: u64, mut bytes: &[u8], is_last: bool) -> Result<(), String> {
        loop {
            let written = self.act(Action::Write { offset, bytes: OsText(bytes.to_vec()), is_last }).await?.written;
            (bytes, offset) = (bytes.get(written.saturating_sub(offset) as usize..).unwrap_or_default(), written);
            if bytes.is_empty() {
                return Ok(());
            }
        }
    }

    /// Returns `Some` if the client was sent all of the output.
    async fn send_output(&self, mut client: WriteHalf<Connection>) -> Option<()> {
        let (mut offset, mut next) = (0, self.act(Action::Read { offset: 0 }).await);
        let last = loop {
            let Progress { output, exit, .. } = match next {
                Ok(progress) => progress,
                Err(problem) => break Segment::Failed(problem),
            };
            offset += output.len() as u64;
            let pieces = output.iter().filter(|piece| piece.stream == Stream::Stdout).map(|piece| &piece.bytes.0[..]);
            let bytes = Vec::from_iter(pieces).concat();
            let segment = if bytes.is_empty() { Segment::Alive } else { Segment::Bytes(OsText(bytes)) };
            let sending = frames::write(&mut client, &segment);
            if let Some(exit) = exit {
                sending.await.ok()?;
                break exit
                    .message
                    .filter(|_| exit.cause == ExitCause::LaunchFailed)
                    .map_or(Segment::End, Segment::Failed);
            }
            // The node sends the next piece while the client takes this one.
            next = tokio::try_join!(sending, self.act(Action::Read { offset }).map(Ok)).ok()?.1;
        };
        frames::write(&mut client, &last).await.ok().filter(|()| matches!(last, Segment::End))
    }
}
