//! Releases the name of a model that has ended. A name stays its owner's, since clients go on sending prompts to it.

use neap_protocol::api::ReservedName;

use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::state::Event;
use crate::view;

/// Frees a name for anyone to use. `may_release` is given the name's owner.
pub fn release_name(
    decider: &mut Decider,
    name: &str,
    may_release: impl Fn(&str) -> bool,
) -> Result<ReservedName, Refusal> {
    if let Some(job) = decider.state().index().by_name.get(name) {
        return Err(Refusal::Conflict(format!("job {job} is still called {name}; cancel it, and let it end first")));
    }
    let unknown = || Refusal::Unknown(format!("nobody has the name {name:?}; `neap names` lists those that are kept"));
    let reserved = view::reserved_name(decider.state(), name)
        .or_else(|| view::reserved_listed_name(decider.state(), name))
        .ok_or_else(unknown)?;
    if !may_release(&reserved.user) {
        return Err(Refusal::Forbidden(format!("{name} is {}'s; ask them, or an administrator", reserved.user)));
    }
    decider.emit(Event::NameReleased { name: name.to_owned() });
    Ok(reserved)
}
