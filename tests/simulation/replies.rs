//! The invariant that no reply is cut or changed, checked against what the simulated replicas really did.

use std::collections::BTreeMap;

use model_stand_in::Reading;
use serde_json::Value;
use tokio::time::Instant;

use crate::replica::{self, Version, Visit};
use crate::world::World;

/// How many replicas may fail a request before the gateway gives it up.
const MAX_FAILURES: usize = 3;

#[derive(Default)]
pub struct ServingHistory {
    /// Every version by its number, and when an update to it was accepted.
    pub versions: Vec<(Version, Option<Instant>)>,
    visits: BTreeMap<String, Vec<Visit>>,
}

impl ServingHistory {
    pub fn visit(&mut self, call: String, visit: Visit) {
        self.visits.entry(call).or_default().push(visit);
    }
}

pub struct Call {
    pub id: String,
    pub request: Value,
    pub began: Instant,
    /// `None` if the connection broke.
    pub status: Option<u16>,
    pub reading: Reading,
    pub has_lost_gateway: bool,
}

/// Returns whether the reply was whole.
pub fn check(world: &World, call: &Call) -> bool {
    let Call { id, request, status, reading, .. } = call;
    let (versions, visits) = {
        let history = world.serving.borrow();
        (history.versions.clone(), history.visits.get(id).cloned().unwrap_or_default())
    };
    let reply_id = reading.ids.first().map_or("", String::as_str);
    let own = versions.iter().map(|(version, _)| version).filter(|version| request["model"] == *version.name);
    let mut undisturbed = own.map(|version| version.model().reading(request, reply_id));
    if reading.is_done {
        let is_same = *status == Some(200) && undisturbed.any(|right| right == *reading);
        assert!(
            is_same || call.has_lost_gateway && status.is_none(),
            "a reply is changed: {id}, {reading:?}, {visits:?}"
        );
        world.note("reply whole", format_args!("{id}, {visits:?}"));
        for visit in visits.iter().filter(|visit| visits.last().is_some_and(|last| last.task != visit.task)) {
            world.note(if visit.was_well { "reply handed over" } else { "reply outlived its replica" }, id);
        }
        return true;
    }
    let is_beginning = reading.ids.len() <= 1 && undisturbed.any(|right| right.text.starts_with(&reading.text));
    assert!(is_beginning, "a reply is changed: {id}, {reading:?}, {visits:?}");
    assert!(*status != Some(200), "a cut reply looks whole: {id}, {reading:?}");
    let excuse = excuse(world, call, &versions, &visits);
    world.note(excuse.unwrap_or_else(|| panic!("a reply is cut: {id}, {reading:?}, {visits:?}")), id);
    false
}

/// The cases in which the manual lets a request fail. The gateway must have said which, and it must be true.
fn excuse(
    world: &World,
    call: &Call,
    versions: &[(Version, Option<Instant>)],
    visits: &[Visit],
) -> Option<&'static str> {
    let says = |words: &str| call.reading.errors.iter().any(|error| error.contains(words));
    let was_troubled = world.has_been_troubled_since(call.began);
    // A gateway cannot tell a replica that it has lost sight of from one that has died.
    let failures = visits.iter().filter(|visit| !visit.was_well || was_troubled).count();
    let is_version_gone = visits.last().is_some_and(|last| {
        let successors = versions[last.version + 1..].iter().filter(|(each, _)| call.request["model"] == *each.name);
        let updated_at = successors.map(|(_, at)| at.unwrap_or_else(Instant::now)).max();
        let is_left = replica::all(world).iter().any(|replica| replica.version.number == last.version);
        was_troubled || !is_left && (!last.was_well || updated_at.is_some_and(|at| last.left_at <= at))
    });
    [
        ("reply lost with its gateway", call.has_lost_gateway),
        ("reply lost with its version", says("has been updated") && is_version_gone),
        ("request failed three replicas", says("failed on this request") && failures >= MAX_FAILURES),
        ("request got a replica's error", says("the engine is dead") && visits.iter().any(|visit| !visit.was_well)),
        ("request came before any route", says("not yet heard from a coordinator") && was_troubled),
    ]
    .into_iter()
    .find_map(|(what, is_so)| is_so.then_some(what))
}
