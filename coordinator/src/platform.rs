//! The engine's interface to storage, the network and the clock. NATS implements it, and so does the simulation.

use bytes::Bytes;
use neap_spec::units::Time;

pub trait Platform {
    /// Anything longer is split into several journal entries.
    const MAX_PART_BYTES: usize;

    /// Appends an entry to the journal, provided that the last sequence is still `after`.
    fn append(&self, after: u64, entry: Bytes) -> impl Future<Output = Result<(), AppendError>>;
    /// Reads an entry. The result may be stale, as may that of `span`: only an append proves where the journal ends.
    fn read(&self, sequence: u64) -> impl Future<Output = Result<Option<Bytes>, StorageError>>;
    fn span(&self) -> impl Future<Output = Result<Span, StorageError>>;
    fn purge(&self, before: u64) -> impl Future<Output = Result<(), StorageError>>;
    /// Adds a page to the archive.
    fn append_page(&self, bucket: u64, page: Bytes) -> impl Future<Output = Result<(), StorageError>>;
    /// Stores a page of inherited variables, for a short time.
    fn store_variables(&self, key: &str, page: Bytes) -> impl Future<Output = Result<(), StorageError>>;
    /// Publishes a message, which may be lost.
    fn publish(&self, subject: String, body: Bytes) -> impl Future<Output = ()>;
    /// Starts work that only computes, and would hold the loop up.
    fn in_background(&self, work: impl FnOnce() + Send + 'static);
    fn wall_clock(&self) -> Time;
    fn random_id(&self) -> String;
}

/// A message or notice that arrives from the network.
pub enum Arrival {
    Report {
        subject: String,
        body: Bytes,
    },
    GatewayReport {
        subject: String,
        body: Bytes,
    },
    /// The connection to NATS is up. Earlier reports may have been missed.
    Connected,
}

/// The sequences that the journal holds. They start at 1.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Span {
    pub first: u64,
    pub last: u64,
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum AppendError {
    #[error("it does not end where it was expected to")]
    Overtaken,
    #[error("{0}")]
    Full(String),
    /// The entry may have been stored, or may be stored later.
    #[error("{0}")]
    Unknown(String),
}

#[derive(Clone, Debug, thiserror::Error)]
pub enum StorageError {
    #[error("{0}")]
    Unavailable(String),
    #[error("its stream is gone from NATS")]
    Gone,
}
