//! The error of every request.

use neap_spec::ids::JobId;

/// Why a request changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request is malformed.
    #[error("{0}")]
    Invalid(String),
    /// There is no such job, task or node.
    #[error("{0}")]
    Unknown(String),
    /// The job is not in memory. If it ever was, it has finished, and is in the archive.
    #[error("job {0} finished long ago or was lost in a restore, so it cannot be changed")]
    Retired(JobId),
    /// A rerun needs the caller's variables.
    #[error("the variables that job {0} inherited have been forgotten; send yours, as `caller`")]
    Forgotten(JobId),
    /// The caller may not do this.
    #[error("{0}")]
    Forbidden(String),
    /// The policy, the hardware or the job's state does not allow it.
    #[error("{0}")]
    Conflict(String),
}
