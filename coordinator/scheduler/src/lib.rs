//! All of neap's scheduling rules and durable state. There is no I/O, clock or randomness here: time is an input.
//!
//! A [`Scheduler`] decides by emitting [`Event`]s, and applying an event is the only way that [`State`] changes, live
//! and in recovery alike. Start reading at `round`.
//!
//! # Layers
//!
//! A module may use only those listed before it. `tests/rules/layers.rs` checks this against the list.
//!
//! 1. `refusal`: why a request changed nothing.
//! 2. `state`: jobs, tasks, nodes and events, with plain queries. Only `state::store` can write.
//! 3. `decider`: the handle with which a stage reads the state and emits events.
//! 4. `limits`: which limits and quotas a job would exceed, and what the hardware could never run.
//! 5. `priority`: a job's rank, and fair share.
//! 6. `plan`: finds room for one job, and the victims that make it. It only reads.
//! 7. `round`: holds, reserves, places and starts jobs.
//! 8. `view`: the state as people, agents and gateways see it. It only reads.
//! 9. `reports`: turns what agents and gateways report into events.
//! 10. `admission`: validates a new job, or a change to one.
//! 11. `requests`: turns what users and administrators ask for into events.
//! 12. `check`: recounts every total and cache, for tests.
//! 13. `scheduler`: the facade, which hands each input to its stage.

mod admission;
mod check;
mod decider;
mod limits;
mod plan;
mod priority;
mod refusal;
mod reports;
mod requests;
mod round;
mod scheduler;
mod state;
pub mod view;

pub use admission::{Leeway, StoredRequest, check_dependencies, check_program, guess_defaults, stored_request};
pub use refusal::Refusal;
pub use reports::Readings;
pub use scheduler::{Changes, Scheduler};
pub use state::{
    Allocation, AuditEvent, CheckedJobs, Event, LoginNode, LoginNodes, Message, NodeId, Notice, ServingEvent, Snapshot,
    State, StoredJobs, Token, Tokens, Victim, find_element,
};
pub use view::{IdRanges, Listing, PendingCommand, Presence, explain_finished};
