//! `/v1/jobs/{job}/signal`: passes a signal on to the shims of a job's tasks.

use axum::extract::State;
use futures_util::future::join_all;
use neap_protocol::api::{ErrorCode, JobView, SignalRequest};
use neap_protocol::step::Call;
use neap_scheduler::{Refusal, Scheduler, view};
use neap_spec::program::SignalTarget;

use super::Shared;
use super::body::JsonBody;
use super::control::{Grant, control};
use super::error::{ApiError, ApiResult};
use super::tasks::call_shim;

pub async fn send(State(api): Shared, grant: Grant, JsonBody(request): JsonBody<SignalRequest>) -> ApiResult<JobView> {
    let signal = neap_service::signal::parse(&request.signal).map_err(ApiError::invalid)?;
    if request.step.is_some() && request.to != SignalTarget::Steps {
        return Err(ApiError::invalid("one step can be named only for a signal to `steps`"));
    }
    let job = grant.job;
    let tasks = api.engine.read_state(move |state| view::tasks_to_signal(state, job)).await?;
    let view = control(&api, grant, "signal", |_: &mut Scheduler, _| Ok(())).await?;
    // By name, since the numbers differ between architectures.
    let request = SignalRequest { signal: signal.to_string(), ..request };
    let replies = join_all(tasks.iter().map(|task| call_shim::<bool>(&api, task, Call::Signal(request.clone())))).await;
    let was_received = replies.iter().any(|reply| matches!(reply, Ok(true)));
    let mut failures = replies.into_iter().filter_map(Result::err);
    // The signal may have ended the job, and so its other tasks, before it reached them.
    if let Some(failure) = failures.find(|failure| !was_received || failure.code == ErrorCode::NodeUnreachable) {
        let others = if was_received { "; the job's other nodes got the signal" } else { "" };
        return Err(ApiError::new(failure.code, failure.message + others));
    }
    let problem = match (request.to, request.step) {
        _ if was_received => return Ok(view),
        (_, Some(step)) => format!("is not running step {step}"),
        (SignalTarget::Steps, _) => "is running no step".to_owned(),
        (SignalTarget::Handlers, _) => format!("has no process that handles {signal}; use --to command, steps or all"),
        _ => "is running no command".to_owned(),
    };
    Err(Refusal::Conflict(format!("job {job} {problem}")).into())
}
