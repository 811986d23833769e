//! Begins and ends advance reservations. `plan::filters` keeps others' guaranteed work off their nodes.

use neap_spec::ids::JobId;
use neap_spec::text::counted;

use crate::decider::Decider;
use crate::state::{AdvanceReservation, Event, Moment, Phase};

pub fn follow_advance_reservations(decider: &mut Decider) {
    let Moment { steady, wall } = decider.state().moment();
    // Those that end go first, since the next one on their nodes may begin at the same time.
    let mut all = Vec::from_iter(
        decider
            .state()
            .advance_reservations()
            .iter()
            .filter(|(_, each)| match each.has_begun {
                true => each.until <= wall,
                false => each.from <= wall,
            })
            .map(|(name, each)| (name.clone(), each.clone())),
    );
    all.sort_by_key(|(_, each)| each.until > wall);
    for (name, reservation) in all {
        let detail = format!("{name}, on {}", counted(reservation.nodes.len() as u64, "node"));
        let reservation = (reservation.until > wall).then_some(AdvanceReservation { has_begun: true, ..reservation });
        decider.record_automatic(
            if reservation.is_some() { "reservation-began" } else { "reservation-ended" },
            detail,
            None,
        );
        decider.emit(Event::AdvanceReserved { name, reservation });
    }
    let changes =
        decider.state().advance_reservations().values().map(|each| if each.has_begun { each.until } else { each.from });
    if let Some(next) = changes.min() {
        decider.wake_by(steady + next.since(wall));
    }
    clear_for_maintenance(decider);
}

/// Stops the preemptible training on nodes in maintenance. Replicas move off them as they do off drained ones.
fn clear_for_maintenance(decider: &mut Decider) {
    let state = decider.state();
    let mut evictions = std::collections::BTreeMap::<JobId, String>::new();
    for (name, reservation) in
        state.advance_reservations().iter().filter(|(_, each)| each.has_begun && each.is_maintenance())
    {
        let tasks = reservation.nodes.iter().flat_map(|node| state.occupying(node));
        let jobs = tasks
            .map(|task| &state.jobs()[&task.job])
            .filter(|job| job.is_preemptible() && job.phase == Phase::Started);
        evictions.extend(jobs.map(|job| (job.id, format!("preempted by the maintenance {name}"))));
    }
    evictions.into_iter().for_each(|(job, message)| decider.emit(Event::Evicted { job, message }));
}
