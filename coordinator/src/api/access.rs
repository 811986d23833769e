//! Authorisation: every rule about who may do what.

use std::sync::Arc;

use axum::Extension;
use axum::RequestExt;
use axum::extract::{Path, Query, Request, State};
use axum::middleware::Next;
use axum::response::Response;
use neap_policy::Policy;
use neap_protocol::api::TaskView;
use neap_scheduler::view::{TaskStanding, task_standing};
use neap_scheduler::{AuditEvent, Refusal};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::units::Time;

use super::error::ApiError;
use super::middleware::{IdempotencyKey, WholeBody};
use super::output::OutputQuery;
use super::{Api, dlworkspace, tasks};
use crate::job_credentials::JobClaim;

#[derive(Clone, Debug)]
pub struct Caller {
    pub user: String,
    pub is_administrator: bool,
    /// The id and expiry of the token that the caller used.
    pub token: Option<(String, Time)>,
    pub voucher: Option<Voucher>,
    pub key: Option<IdempotencyKey>,
}

/// What speaks for a caller who has not logged in.
#[derive(Clone, Debug)]
pub enum Voucher {
    Job(JobClaim),
    LoginNode,
}

#[derive(Clone, Copy)]
pub enum Permission {
    /// No authentication. Only for routes that reveal nothing about the cluster.
    Public,
    /// Any authenticated caller. The handler applies further rules through the methods of [`Caller`].
    Authenticated,
    /// The job's owner, a manager of its bank, or an administrator.
    Control(Target),
    /// The job's owner, or an administrator.
    Owner(Target),
    /// Administrators only. The text names the action in the error message.
    Administrator(&'static str),
}

#[derive(Clone, Copy)]
pub enum Target {
    JobInPath,
    JobInForm,
    TaskInPath,
}

/// The job that the caller is authorised for. Handlers take this id, since a name may refer to another job by then.
#[derive(Clone, Copy)]
pub struct AuthorisedJob(pub JobId);

#[derive(Clone)]
pub struct AuthorisedTask {
    pub task: TaskView,
    pub owner: String,
}

#[derive(serde::Deserialize)]
struct InPath {
    task: TaskId,
}

#[derive(serde::Deserialize)]
struct JobPath {
    job: String,
}

pub async fn authorise(
    State((api, permission)): State<(Arc<Api>, Permission)>,
    Extension(caller): Extension<Caller>,
    Extension(WholeBody(body)): Extension<WholeBody>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let invalid = |problem: &dyn ToString| ApiError::invalid(problem.to_string());
    match permission {
        Permission::Public | Permission::Authenticated => {}
        Permission::Administrator(action) => caller.require_administrator(action)?,
        Permission::Control(Target::TaskInPath) | Permission::Owner(Target::TaskInPath) => {
            let Path(InPath { task }) = request.extract_parts().await.map_err(|problem| invalid(&problem))?;
            let Query(OutputQuery { job, .. }) = request.extract_parts().await.map_err(|problem| invalid(&problem))?;
            let (job, owner, task) = tasks::find_task(&api, task, job).await?;
            caller.require_owner(job, &owner)?;
            request.extensions_mut().insert(AuthorisedTask { task, owner });
            request.extensions_mut().insert(AuthorisedJob(job));
        }
        Permission::Control(target) | Permission::Owner(target) => {
            let reference: String = match target {
                Target::JobInForm => dlworkspace::job_id(request.uri().query(), &body)?,
                _ => request.extract_parts::<Path<JobPath>>().await.map_err(|problem| invalid(&problem))?.0.job,
            };
            let find = api.engine.read_state(move |state| caller.find_job(state, &reference, permission));
            request.extensions_mut().insert(find.await?);
        }
    }
    Ok(next.run(request).await)
}

impl Caller {
    fn find_job(
        &self,
        state: &neap_scheduler::State,
        reference: &str,
        permission: Permission,
    ) -> Result<AuthorisedJob, Refusal> {
        // A repeated request applies to the same job as the first time, even if the name now refers to another.
        let earlier = self.key.as_ref().and_then(|key| state.receipt(&self.user, &key.text));
        let job = match state.find_job(&earlier.map_or_else(|| reference.to_owned(), |job| job.to_string())) {
            // The job is archived, so the repeat can only return the earlier result.
            Err(Refusal::Retired(job)) if earlier.is_some() => return Ok(AuthorisedJob(job)),
            found => found?,
        };
        match permission {
            Permission::Control(_) => self.require_control(state, job)?,
            _ => self.require_owner(job, &state.spec(job).association.user)?,
        }
        Ok(AuthorisedJob(job))
    }

    pub fn require_control(&self, state: &neap_scheduler::State, job: JobId) -> Result<(), Refusal> {
        let association = &state.spec(job).association;
        if self.oversees(state.policy(), association) { Ok(()) } else { self.require_owner(job, &association.user) }
    }

    pub fn oversees(&self, policy: &Policy, Association { user, bank }: &Association) -> bool {
        self.may_act_as(user) || policy.manages(&self.user, bank)
    }

    /// Whether the caller may see the user's commands, and see and revoke their tokens.
    pub fn may_act_as(&self, user: &str) -> bool {
        self.is_administrator || self.user == user
    }

    pub fn may_see(&self, policy: &Policy, event: &AuditEvent) -> bool {
        self.may_act_as(&event.user) || event.job.as_ref().is_some_and(|(_, job)| self.oversees(policy, job))
    }

    /// Returns the owner of a new job or token. Only an administrator may name another user.
    pub fn on_behalf_of(&self, asked: Option<&str>, action: &str) -> Result<String, Refusal> {
        let user = asked.unwrap_or(&self.user);
        if user != self.user {
            self.require_administrator(action)?;
        }
        Ok(user.to_owned())
    }

    /// Returns the token that a new token must expire with, so that a stolen token cannot renew itself for ever. The
    /// token in `token_file` is never a parent. A login node is, so that removing it revokes the tokens made there.
    pub fn parent_token(&self) -> Option<(String, Time)> {
        self.token.clone().filter(|&(_, expiry)| expiry < Time(u64::MAX) || self.voucher.is_some())
    }

    /// Refuses a token that would outlast the caller's job, or give back the powers that a login node withholds.
    pub fn require_own_login(&self, is_named_administrator: bool) -> Result<(), Refusal> {
        let who = match self.voucher {
            Some(Voucher::Job(_)) => "a job",
            Some(Voucher::LoginNode) if is_named_administrator && !self.is_administrator => {
                "an administrator on this login node"
            }
            _ => return Ok(()),
        };
        Err(Refusal::Forbidden(format!("{who} cannot make a token; run `neap token create` on a server")))
    }

    /// Keeps a cancelled job from starting anything, so that one that submits itself again can be stopped. Call it with
    /// the change itself, since the job may have ended while its request was on the way.
    pub fn require_live_job(&self, state: &neap_scheduler::State, action: &str) -> Result<(), Refusal> {
        let Some(Voucher::Job(JobClaim { job, task, user })) = &self.voucher else { return Ok(()) };
        match task_standing(state, *task, *job, user) {
            TaskStanding::Live => Ok(()),
            TaskStanding::Cancelled if matches!(action, "cancel" | "signal") => Ok(()),
            TaskStanding::Cancelled | TaskStanding::Over => Err(Refusal::Forbidden(format!(
                "job {job} is cancelled or over, so it may no longer {action}; do that from outside the job"
            ))),
        }
    }

    pub fn require_administrator(&self, action: &str) -> Result<(), Refusal> {
        if self.is_administrator {
            return Ok(());
        }
        let why = match self.voucher {
            Some(Voucher::Job(_)) => "a job's credential never makes one; set NEAP_URL and NEAP_TOKEN".to_owned(),
            Some(Voucher::LoginNode) => format!("{} is not one on this login node without `neap login`", self.user),
            None => format!("{} is not one", self.user),
        };
        Err(Refusal::Forbidden(format!("only an administrator may {action}, and {why}")))
    }

    pub fn require_owner(&self, job: JobId, owner: &str) -> Result<(), Refusal> {
        if self.may_act_as(owner) {
            return Ok(());
        }
        Err(Refusal::Forbidden(format!("job {job} is {owner}'s; ask them, or an administrator")))
    }
}
