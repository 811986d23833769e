//! Whether a task's credential still holds.

use neap_spec::ids::{JobId, TaskId};

use crate::state::{AfterStop, Outcome, Phase, State};

#[derive(Clone, Copy, PartialEq)]
pub enum TaskStanding {
    /// The task has been told to start, and is not known to be gone.
    Live,
    /// The same, but its job has been cancelled.
    Cancelled,
    Over,
}

/// A restored journal may give an old task's id to a new one, so the job and its user must match too.
pub fn task_standing(state: &State, task: TaskId, job: JobId, user: &str) -> TaskStanding {
    let is_live = state.tasks().get(&task).is_some_and(|task| task.job == job && task.is_occupying());
    if !is_live || *state.spec(job).association.user != *user {
        return TaskStanding::Over;
    }
    match state.jobs()[&job].phase {
        Phase::Stopping(AfterStop::Finish(Outcome::Cancelled)) => TaskStanding::Cancelled,
        _ => TaskStanding::Live,
    }
}
