//! `/v1/tasks/{task}/sessions/{session}`: an action of a session, passed on to the task's node.

use axum::extract::{Path, State};
use axum::{Extension, Json};
use neap_protocol::api::{TaskState, TaskView};
use neap_protocol::session::{Action, MAIN, MAX_INPUT_LENGTH, Progress, Request};
use neap_protocol::wire::{self, subject};
use neap_scheduler::{Refusal, Scheduler, check_program};
use neap_spec::ids::check_label;
use neap_spec::program::Program;
use neap_spec::units::format_size;

use super::access::{AuthorisedTask, Caller};
use super::body::JsonBody;
use super::control::{Grant, control};
use super::error::{ApiError, ApiResult};
use super::tasks::ask_node;
use super::{Api, Shared};

/// Far more than any key pair, and little enough for a command's environment.
const MAX_LOGIN_LENGTH: usize = 32 << 10;

pub async fn step(
    State(api): Shared,
    Extension(authorised): Extension<AuthorisedTask>,
    Path((_, session)): Path<(String, String)>,
    grant: Grant,
    JsonBody(action): JsonBody<Action>,
) -> ApiResult<Progress> {
    check(&authorised.task, &session)?;
    // Opening a session is audited. Taking over the job's own terminal would not be, so only its owner may.
    if session == MAIN && authorised.owner != grant.caller.user {
        let owner = authorised.owner;
        let message = format!("only {owner} may use this job's terminal or input; enter the job with `neap exec`");
        return Err(Refusal::Forbidden(message).into());
    }
    match &action {
        Action::Open { command, term, .. } => {
            let environment = term.as_deref().map(|term| vec![("TERM".into(), term.into())].into());
            let program = Program { command: command.clone(), environment, ..Program::default() };
            check_program(&program).map_err(ApiError::invalid)?;
            // Store the audit event before the command starts.
            let _ = control(&api, grant, "exec", |_: &mut Scheduler, _| Ok(())).await?;
        }
        Action::Ssh(login) => {
            require_owner(&authorised, &grant.caller)?;
            let texts = [&login.user, &login.private_key, &login.public_key];
            if texts.iter().any(|text| text.len() > MAX_LOGIN_LENGTH || text.contains('\0')) {
                return Err(ApiError::invalid("that is not a key pair; `neap ssh-config` makes one"));
            }
            let _ = control(&api, grant, "ssh", |_: &mut Scheduler, _| Ok(())).await?;
        }
        // A browser makes many connections, which would crowd the audit log.
        Action::Connect { .. } => require_owner(&authorised, &grant.caller)?,
        Action::Write { bytes, .. } if bytes.0.len() > MAX_INPUT_LENGTH => {
            return Err(ApiError::invalid(format!("write at most {} at once", format_size(MAX_INPUT_LENGTH as u64))));
        }
        _ => {}
    }
    act(&api, &authorised.task, &session, action).await.map(Json)
}

pub fn check(TaskView { id, state, .. }: &TaskView, session: &str) -> Result<(), ApiError> {
    check_label("a session's name", session).map_err(ApiError::invalid)?;
    if matches!(state, TaskState::Planned | TaskState::Ended) {
        return Err(Refusal::Conflict(format!("task {id} is {state}, and only a running one has sessions")).into());
    }
    Ok(())
}

/// Even an administrator gets only `neap exec`.
pub fn require_owner(AuthorisedTask { owner, .. }: &AuthorisedTask, caller: &Caller) -> Result<(), Refusal> {
    if *owner == caller.user {
        return Ok(());
    }
    Err(Refusal::Forbidden(format!("only {owner} may reach this job's ports or use SSH; enter it with `neap exec`")))
}

pub async fn act(api: &Api, task: &TaskView, session: &str, action: Action) -> Result<Progress, ApiError> {
    let (journal, node) = (api.journal_id(), &task.node);
    let request = Request { format: wire::FORMAT, journal, task: task.id, session: session.to_owned(), action };
    let reply = ask_node(api, subject::programs(node), node, &request).await?;
    Ok(reply.map_err(Refusal::Conflict)?)
}
