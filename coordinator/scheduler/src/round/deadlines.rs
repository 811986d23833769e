//! What happens when a time comes: time limits, planned drains of nodes, and the ends of replicas' drains.

use neap_spec::exit::StopReason;

use crate::decider::Decider;
use crate::state::{AfterStop, Event, Moment, Outcome, ServingEvent};

pub fn enforce_time_limits(decider: &mut Decider) {
    while let Some(&(deadline, job)) = decider.state().index().time_limits.first() {
        if deadline > decider.state().now() {
            return decider.wake_by(deadline);
        }
        let after_stop = AfterStop::Finish(Outcome::TimedOut { exit_code: None });
        decider.emit(Event::Stopped { job, reason: StopReason::TimeLimit, after_stop });
    }
}

pub fn begin_planned_drains(decider: &mut Decider) {
    let Moment { steady, wall } = decider.state().moment();
    for (node, at) in decider.state().planned_drains().clone() {
        if at > wall {
            decider.wake_by(steady + at.since(wall));
        } else {
            let node = decider.state().nodes()[node].name.clone();
            decider.emit(Event::Drained { node, gpu: None, drained: true, reason: None });
        }
    }
}

pub fn end_overdue_drains(decider: &mut Decider) {
    while let Some(&(until, task)) = decider.state().index().draining.first() {
        if until > decider.state().now() {
            return decider.wake_by(until);
        }
        decider.emit(ServingEvent::DrainOverdue { task });
    }
}
