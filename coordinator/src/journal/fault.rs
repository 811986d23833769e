//! What can be wrong with a journal, and the remedy. These faults stop a coordinator, but never a job.

use crate::checksum::Unreadable;
use crate::platform::StorageError;

const REMEDY: &str = "Running jobs are not touched. Put back NATS's latest store, or run `neap restore FILE --replace` \
                      with a backup, or `neap restore --as-is` to go on with what is left (`neap up` has --restore \
                      and --restore-as-is); see neap's docs/admin/backup.md";

#[derive(Clone, Debug, thiserror::Error)]
pub enum Fault {
    #[error("the journal is damaged: {0}. {REMEDY}")]
    Damaged(String),
    #[error("the journal has been rolled back: {0}. {REMEDY}")]
    RolledBack(String),
    #[error("the journal is empty: {0}. {REMEDY}")]
    Empty(String),
    #[error("cannot read the journal's entry {0}: {1}. Running jobs are not touched")]
    Unsupported(u64, String),
    /// A fault that an earlier coordinator recorded in the journal.
    #[error("{0}")]
    Recorded(String),
}

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read the journal ({0})")]
    Unavailable(String),
    #[error(transparent)]
    Fault(#[from] Fault),
}

impl Fault {
    pub(super) fn lost(sequence: u64) -> Self {
        Self::Damaged(format!("entry {sequence} is missing or has the wrong checksum"))
    }

    pub(super) fn unreadable(sequence: u64, problem: Unreadable) -> Self {
        match problem {
            Unreadable::Damaged => Self::lost(sequence),
            Unreadable::Unsupported(problem) => Self::Unsupported(sequence, problem),
        }
    }

    /// Whether the fault is beyond doubt. An out-of-date answer from NATS can look like any of the other kinds.
    pub fn is_certain(&self) -> bool {
        matches!(self, Self::Unsupported(..) | Self::Recorded(_))
    }
}

impl From<StorageError> for ReadError {
    fn from(error: StorageError) -> Self {
        match error {
            StorageError::Unavailable(problem) => Self::Unavailable(problem),
            StorageError::Gone => Fault::Empty(error.to_string()).into(),
        }
    }
}
