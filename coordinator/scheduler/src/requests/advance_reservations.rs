//! Makes and removes advance reservations.

use neap_protocol::api::ReservationRequest;
use neap_spec::ids::check_label;
use neap_spec::units::Time;

use super::nodes::{check_reason, find_node};
use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::state::{AdvanceReservation, Event, State};

/// Placement looks at each of them.
const MAX_RESERVATIONS: usize = 100;
const MAX_HOLDERS: usize = 1000;

/// Makes a reservation, or replaces the one with its name.
pub fn reserve(decider: &mut Decider, name: &str, asked: ReservationRequest) -> Result<(), Refusal> {
    let state = decider.state();
    check_label("a reservation's name", name).map_err(Refusal::Invalid)?;
    let new = resolve(state, asked)?;
    let others = || state.advance_reservations().iter().filter(|(other, _)| *other != name);
    if others().count() >= MAX_RESERVATIONS {
        return Err(Refusal::Conflict(format!("there may be {MAX_RESERVATIONS} reservations; remove one")));
    }
    for (other, old) in others().filter(|(_, old)| old.from < new.until && new.from < old.until) {
        if let Some(node) = old.nodes.intersection(&new.nodes).next() {
            let (from, until) = (old.from.rfc3339(), old.until.rfc3339());
            return Err(Refusal::Conflict(format!(
                "the reservation {other} has {node} from {from} until {until}; choose other nodes or times"
            )));
        }
    }
    decider.emit(Event::AdvanceReserved { name: name.to_owned(), reservation: Some(new) });
    Ok(())
}

pub fn remove_reservation(decider: &mut Decider, name: &str) -> Result<(), Refusal> {
    if !decider.state().advance_reservations().contains_key(name) {
        return Err(Refusal::Unknown(format!("there is no reservation {name:?}; `neap reservations` lists them")));
    }
    decider.emit(Event::AdvanceReserved { name: name.to_owned(), reservation: None });
    Ok(())
}

fn resolve(state: &State, asked: ReservationRequest) -> Result<AdvanceReservation, Refusal> {
    let ReservationRequest { nodes, from, until, users, banks, maintenance, reason } = asked;
    let invalid = |problem: &str| Err(Refusal::Invalid(problem.to_owned()));
    if maintenance != (users.is_empty() && banks.is_empty()) {
        return invalid("a reservation is for some --user or --bank, or else for --maintenance; give one or the other");
    }
    if nodes.is_empty() {
        return invalid("a reservation needs nodes; name them with --nodes");
    }
    if users.len() + banks.len() > MAX_HOLDERS {
        return invalid(&format!("a reservation may name {MAX_HOLDERS} users and banks; make them a bank's members"));
    }
    users.iter().try_for_each(|user| check_label("a user's name", user)).map_err(Refusal::Invalid)?;
    if let Some(bank) = banks.iter().find(|bank| !state.policy().has_bank(bank)) {
        return Err(Refusal::Unknown(format!("there is no bank {bank:?}; `neap limits` lists them")));
    }
    let parse = |text: &str| {
        let problem = || Refusal::Invalid(format!("{text:.40?} is not a time; write it like 2026-03-01T08:00:00Z"));
        Time::from_rfc3339(text).ok_or_else(problem)
    };
    let now = state.wall_time();
    let (from, until) = (from.as_deref().map_or(Ok(now), parse)?.max(now), parse(&until)?);
    if until <= from {
        let (from, until) = (from.rfc3339(), until.rfc3339());
        return invalid(&format!("it would start at {from} and end at {until}; give a later --until"));
    }
    let name_of = |node: &String| find_node(state, node).map(|id| state.nodes()[id].name.clone());
    Ok(AdvanceReservation {
        nodes: nodes.iter().map(name_of).collect::<Result<_, _>>()?,
        from,
        until,
        users: users.into_iter().collect(),
        banks: banks.into_iter().collect(),
        reason: check_reason(reason)?,
        has_begun: false,
    })
}
