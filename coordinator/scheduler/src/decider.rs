//! The handle through which a stage reads the state and records its decisions.

use std::collections::BTreeMap;

use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::job::Association;
use neap_spec::units::Time;

use crate::state::{AccessEvent, AuditEvent, Event, Message, State, Touched};

/// The state, and the events that have been applied to it but not yet taken for the journal.
///
/// It owns the only mutable [`State`], so a stage can change nothing durable without an event.
#[derive(Clone, Default)]
pub struct Decider {
    state: State,
    events: Vec<Event>,
    generation: u64,
    next_wake: Option<Time>,
}

impl Decider {
    pub fn new(state: State) -> Self {
        Self { state, ..Self::default() }
    }

    pub fn state(&self) -> &State {
        &self.state
    }

    /// Applies a new decision, and keeps it for the journal.
    pub fn emit(&mut self, event: impl Into<Event>) {
        let event = event.into();
        let may_make_room = match event {
            // A start frees nothing, but a replica that has started can swap tiers with another.
            Event::Started { .. } | Event::Running { .. } => self.state.has_movable_minimums(),
            Event::Retired { .. } | Event::Measured { .. } | Event::NoticesSettled { .. } => false,
            _ => true,
        };
        self.generation += u64::from(may_make_room);
        self.state.apply(&event);
        self.events.push(event);
    }

    /// Adds an audit event, giving it its number and time.
    pub fn record(&mut self, event: AuditEvent) {
        let event =
            AuditEvent { number: self.state.access().last_audit_number + 1, at: self.state.wall_time(), ..event };
        self.emit(Event::Access(AccessEvent::Audited(event)));
    }

    /// Adds an audit event for something that nobody asked for.
    pub fn record_automatic(&mut self, action: &str, detail: String, job: Option<(JobId, Association)>) {
        self.record(AuditEvent { job, ..AuditEvent::automatic(action, detail) });
    }

    /// Adds such an event, and tells the administrators.
    pub fn announce(&mut self, action: &str, node: Option<NodeName>, summary: String) {
        self.record_automatic(action, summary.clone(), None);
        if !self.state.policy().notifications.administrators.is_empty() {
            let message = Message { event: action.to_owned(), job: None, node, summary, detail: String::new() };
            self.emit(Event::Announced { message });
        }
    }

    /// Applies decisions that the journal has already.
    pub fn replay(&mut self, events: &[Event]) {
        self.generation += 1;
        events.iter().for_each(|event| self.state.apply(event));
    }

    /// The events emitted since they were last taken.
    pub fn events(&self) -> &[Event] {
        &self.events
    }

    pub fn take_events(&mut self) -> Vec<Event> {
        std::mem::take(&mut self.events)
    }

    /// A number that grows with every event after which a waiting job might fit.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    /// Asks for a round no later than `time`.
    pub fn wake_by(&mut self, time: Time) {
        self.next_wake = Some(self.next_wake.map_or(time, |earlier| earlier.min(time)));
    }

    pub fn next_wake(&self) -> Option<Time> {
        self.next_wake
    }

    pub fn clear_next_wake(&mut self) {
        self.next_wake = None;
    }

    pub fn advance_clock(&mut self, now: Time) {
        self.state.advance_clock(now);
    }

    pub fn set_requests_in_flight(&mut self, by_replica: BTreeMap<TaskId, u32>) {
        self.state.set_requests_in_flight(by_replica);
    }

    pub fn touched_mut(&mut self) -> &mut Touched {
        self.state.touched_mut()
    }
}
