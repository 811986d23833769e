//! A model's name stays its owner's after the model ends, since clients go on sending their prompts to it.

use neap_protocol::api::ReservedName;

use crate::event::Event;
use crate::{Refusal, Scheduler, State};

impl State {
    pub fn reserved_names(&self) -> impl Iterator<Item = ReservedName> {
        self.names.keys().filter_map(|name| self.reserved_name(name))
    }

    /// `None` while a model has the name, too.
    pub fn reserved_name(&self, name: &str) -> Option<ReservedName> {
        let (user, until) = self.names.get(name).filter(|_| !self.index.by_name.contains_key(name))?;
        let view = || ReservedName {
            name: name.to_owned(),
            user: user.to_string(),
            until: self.on_the_wall(*until).rfc3339(),
        };
        (self.now < *until).then(view)
    }

    pub(crate) fn check_name_is_free(&self, name: &str, asking: &str) -> Result<(), Refusal> {
        match self.reserved_name(name).filter(|reserved| reserved.user != asking) {
            None => Ok(()),
            Some(ReservedName { user, until, .. }) => Err(Refusal::Conflict(format!(
                "the name {name} is {user}'s until {until}, since their clients may still call it; choose another, or \
                 ask them or an administrator to run `neap names release {name}`"
            ))),
        }
    }
}

impl Scheduler {
    /// `may_release` is asked about the name's owner.
    pub fn release_name(&mut self, name: &str, may_release: impl Fn(&str) -> bool) -> Result<ReservedName, Refusal> {
        if let Some(job) = self.state.index.by_name.get(name) {
            return Err(Refusal::Conflict(format!(
                "job {job} is still called {name}; cancel it, and let it end first"
            )));
        }
        let unknown =
            || Refusal::Unknown(format!("nobody has the name {name:?}; `neap names` lists those that are kept"));
        let reserved = self.state.reserved_name(name).ok_or_else(unknown)?;
        if !may_release(&reserved.user) {
            return Err(Refusal::Forbidden(format!("{name} is {}'s; ask them, or an administrator", reserved.user)));
        }
        self.emit(Event::NameReleased { name: name.to_owned() });
        Ok(reserved)
    }
}
