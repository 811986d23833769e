//! `/v1/tasks/{task}/sessions/{session}`: an action of `neap exec` or `neap run`, passed on to the task's node.

use axum::extract::{Path, State};
use axum::{Extension, Json};
use neap_protocol::api::{ErrorCode, TaskState};
use neap_protocol::session::{Action, MAIN, MAX_INPUT_LENGTH, Progress, Request};
use neap_protocol::wire::{self, subject};
use neap_scheduler::{Refusal, Scheduler, check_program};
use neap_spec::ids::check_label;
use neap_spec::program::Program;
use neap_spec::units::format_size;

use super::Shared;
use super::access::AuthorisedTask;
use super::body::JsonBody;
use super::control::{Grant, control};
use super::error::{ApiError, ApiResult};
use super::tasks::ask_node;

pub async fn step(
    State(api): Shared,
    Extension(AuthorisedTask { task, owner }): Extension<AuthorisedTask>,
    Path((_, session)): Path<(String, String)>,
    grant: Grant,
    JsonBody(action): JsonBody<Action>,
) -> ApiResult<Progress> {
    check_label("a session's name", &session).map_err(ApiError::invalid)?;
    let (id, node) = (task.id, &task.node);
    if matches!(task.state, TaskState::Planned | TaskState::Ended) {
        return Err(
            Refusal::Conflict(format!("task {id} is {}, and only a running one has sessions", task.state)).into()
        );
    }
    // Opening a session is audited. Taking over the job's own terminal would not be, so only its owner may.
    if session == MAIN && owner != grant.caller.user {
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
        Action::Write { bytes, .. } if bytes.0.len() > MAX_INPUT_LENGTH => {
            return Err(ApiError::invalid(format!("write at most {} at once", format_size(MAX_INPUT_LENGTH as u64))));
        }
        _ => {}
    }
    let journal = api.engine.leadership.borrow().journal.clone();
    let request = Request { format: wire::FORMAT, journal, task: id, session, action };
    let silent = |_| ApiError::new(ErrorCode::NodeUnreachable, format!("the agent of {node} does not answer"));
    let reply = ask_node(&api, subject::programs(node), node, &request).await.map_err(silent)?;
    Ok(Json(reply.map_err(Refusal::Conflict)?))
}
