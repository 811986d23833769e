//! What happens when a time comes: time limits, times to begin, planned drains of nodes, and the ends of replicas' drains.

use neap_spec::exit::StopReason;

use crate::decider::Decider;
use crate::state::{AfterStop, Event, Moment, Node, Outcome, ServingEvent};

pub fn enforce_time_limits(decider: &mut Decider) {
    while let Some(&(deadline, job)) = decider.state().index().time_limits.first() {
        if deadline > decider.state().now() {
            return decider.wake_by(deadline);
        }
        let (reason, after_stop) = (StopReason::TimeLimit, AfterStop::Finish(Outcome::TimedOut { exit_code: None }));
        decider.emit(match decider.state().spec(job).timing.requeue_at_limit {
            true => Event::Requeued { job, reason },
            false => Event::Stopped { job, reason, after_stop },
        });
    }
}

pub fn reach_begin_times(decider: &mut Decider) {
    let Moment { steady, wall } = decider.state().moment();
    while let Some(&(begin, job)) = decider.state().index().begins.first() {
        if begin > wall {
            return decider.wake_by(steady + begin.since(wall));
        }
        decider.emit(Event::BeginReached { job });
    }
}

pub fn begin_planned_drains(decider: &mut Decider) {
    let Moment { steady, wall } = decider.state().moment();
    for (node, at) in decider.state().planned_drains().clone() {
        if at > wall {
            decider.wake_by(steady + at.since(wall));
        } else {
            let Node { name, drain_reason, .. } = &decider.state().nodes()[node];
            let (node, reason) = (name.clone(), drain_reason.clone());
            decider.record_automatic("drain", format!("{node} was drained, as planned"), None);
            decider.emit(Event::Drained { node, gpu: None, drained: true, reason });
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
