//! Advance reservations, and the work that is in their way.

use std::collections::BTreeSet;

use neap_protocol::api::ReservationView;

use crate::state::{AdvanceReservation, Job, State};

/// The earliest first.
pub fn reservation_views(state: &State) -> Vec<ReservationView> {
    let mut all = Vec::from_iter(state.advance_reservations());
    all.sort_by_key(|(_, each)| each.from);
    all.into_iter().map(|(name, each)| reservation_view(state, name, each)).collect()
}

/// How many nodes are in reservations that have begun.
pub fn reserved_node_count(state: &State) -> usize {
    state.advance_reservations().values().filter(|each| each.has_begun).map(|each| each.nodes.len()).sum()
}

pub fn find_reservation(state: &State, name: &str) -> Option<ReservationView> {
    Some(reservation_view(state, name, state.advance_reservations().get(name)?))
}

fn reservation_view(state: &State, name: &str, reservation: &AdvanceReservation) -> ReservationView {
    let nodes = reservation.nodes.iter().filter_map(|node| state.nodes().find(node));
    let tasks = nodes.flat_map(|node| state.tasks_on(node)).filter(|task| task.is_promised());
    let kept = tasks.filter(|task| task.effective_tier().is_guaranteed()).map(|task| &*state.jobs()[&task.job]);
    let is_in_the_way = |job: &&Job| {
        !reservation.is_for(state, job.association()) && reservation.overlaps(job, state.to_wall_clock(job.began()))
    };
    let mut nodes = Vec::from_iter(reservation.nodes.iter().cloned());
    nodes.sort_by(|one, other| one.natural_cmp(other));
    ReservationView {
        name: name.to_owned(),
        nodes,
        from: reservation.from.rfc3339(),
        until: reservation.until.rfc3339(),
        users: reservation.users.iter().cloned().collect(),
        banks: reservation.banks.iter().cloned().collect(),
        maintenance: reservation.is_maintenance(),
        reason: reservation.reason.clone(),
        active: reservation.has_begun,
        in_the_way: BTreeSet::from_iter(kept.filter(is_in_the_way).map(|job| job.id)).into_iter().collect(),
    }
}
