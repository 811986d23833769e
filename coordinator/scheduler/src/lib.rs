//! All of neap's policy and durable state. There is no I/O, clock or randomness here: time is an input.
//!
//! A [`Scheduler`] decides by emitting [`Event`]s, and applying an event is the only way that [`State`] changes,
//! live and in recovery alike. The `round` module is the place to start reading.

mod access;
mod admission;
mod amend;
mod broken_nodes;
mod check;
mod dry_run;
mod evacuation;
mod event;
mod exits;
mod history;
mod holds;
mod names;
mod never_fits;
mod plan;
mod policies;
mod ports;
mod priority;
mod program;
mod recipe;
mod reports;
mod requests;
mod restore;
mod round;
mod serving;
mod silence;
mod state;
mod traffic;
mod update;
mod view;

use std::collections::{BTreeMap, BTreeSet};

pub use admission::check_dependencies;
pub use amend::Leeway;
pub use event::{Event, Fate, Outcome, Seat, ServingEvent, Victim};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::units::Time;
pub use program::check_program;
pub use recipe::Recipe;
pub use silence::Presence;
pub use state::{Act, CheckedJobs, NodeId, Receipt, Snapshot, State, StoredJobs, Token, Tokens};
pub use view::{Listing, Order, explain_finished, find_element};

const CLOCK_TOLERANCE_MS: u64 = 500;

#[derive(Clone, Default)]
pub struct Scheduler {
    state: State,
    /// Applied, but not yet taken for the journal.
    events: Vec<Event>,
    heads: round::Heads,
    crowds: round::Crowds,
    prospects: plan::Prospects,
    /// By tier, when a pass last found nothing to place, if nothing has happened since that could change that.
    dead_ends: [Option<Time>; 4],
    reviews: round::Reviews,
    fair_shares: priority::FairShares,
    /// Inference jobs with a replacement under way, or waiting for room or quota. Derived, as `heads` is.
    replacing: BTreeSet<JobId>,
    /// Not stored: a new leader only takes longer to give replicas back.
    lulls: BTreeMap<JobId, traffic::Lull>,
    next_wake: Option<Time>,
    port_offset: u16,
}

/// Everything that has happened since the last [`Scheduler::take_changes`].
pub struct Changes {
    pub events: Vec<Event>,
    /// The nodes whose standing commands differ.
    pub nodes: Vec<NodeName>,
    pub jobs: BTreeSet<JobId>,
}

/// Why a request changed nothing.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The request makes no sense.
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

impl Scheduler {
    pub fn state(&self) -> &State {
        &self.state
    }

    pub fn from_snapshot(snapshot: Snapshot) -> Self {
        Self { state: State::from_snapshot(snapshot), ..Self::default() }
    }

    /// Shifts the ports given to tasks, so that clusters which share a host seldom choose the same ones.
    pub fn set_port_offset(&mut self, offset: u16) {
        self.port_offset = offset;
    }

    /// Sets the time of the events that follow. Timers run on it, so it must never jump, and it never goes back.
    pub fn advance(&mut self, now: Time) {
        self.state.now = self.state.now.max(now);
    }

    /// The wall clock dates usage and planned drains, and runs no timer, so it may jump either way.
    pub fn read_wall_clock(&mut self, wall: Time) {
        if wall.0.abs_diff(self.state.moment().wall.0) > CLOCK_TOLERANCE_MS {
            self.emit(Event::ClockSet { offset: wall.0.wrapping_sub(self.state.now.0).cast_signed() });
        }
    }

    /// Applies events from the journal.
    pub fn replay(&mut self, at: Time, events: &[Event]) {
        self.advance(at);
        self.dead_ends = Default::default();
        for event in events {
            self.state.apply(event);
        }
    }

    /// When a round is next due if no input comes first.
    pub fn next_wake(&self) -> Option<Time> {
        self.next_wake
    }

    /// Whether anything has happened, or any deadline has come, since changes were last taken.
    pub fn is_round_due(&self) -> bool {
        !self.events.is_empty() || self.next_wake.is_some_and(|time| time <= self.state.now)
    }

    pub fn take_changes(&mut self) -> Changes {
        let nodes = std::mem::take(&mut self.state.touched.nodes);
        Changes {
            events: std::mem::take(&mut self.events),
            nodes: nodes.into_iter().map(|node| self.state.nodes[node].name.clone()).collect(),
            jobs: std::mem::take(&mut self.state.touched.jobs),
        }
    }

    fn emit(&mut self, event: impl Into<Event>) {
        let event = event.into();
        // A start frees nothing, but a replica that has started can change places with another.
        let is_start = matches!(event, Event::Started { .. } | Event::Running { .. });
        if !(is_start && !self.state.has_movable_minimums() || matches!(event, Event::Retired { .. })) {
            self.dead_ends = Default::default();
        }
        self.state.apply(&event);
        self.events.push(event);
    }
}
