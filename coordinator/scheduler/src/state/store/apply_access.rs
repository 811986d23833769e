//! What the events about tokens, keys and the audit log do.

use std::sync::Arc;

use super::State;
use crate::state::AccessEvent;

impl State {
    pub(super) fn apply_access(&mut self, event: &AccessEvent) {
        let access = &mut self.access;
        match event {
            AccessEvent::TokenCreated { hash, token } => {
                Arc::make_mut(&mut access.tokens).insert(hash.clone(), token.clone());
                self.touch_routes_of(&token.user);
            }
            AccessEvent::TokenRemoved { hash } => {
                if let Some(token) = Arc::make_mut(&mut access.tokens).remove(hash) {
                    self.touch_routes_of(&token.user);
                }
            }
            AccessEvent::KeyIssued { key } => _ = access.issued_keys.insert(key.clone()),
            AccessEvent::KeyRevoked { key } => {
                access.issued_keys.remove(key);
                access.revoked_keys.insert(key.clone());
            }
            AccessEvent::Acted(act) => {
                access.last_act = act.number;
                access.earliest_act = Some(access.earliest_act.unwrap_or(act.at).min(act.at));
                access.acts.push_back(act.clone());
            }
            AccessEvent::ActsArchived { through } => access.acts.retain(|act| act.number > *through),
        }
    }

    fn touch_routes_of(&mut self, user: &str) {
        let models = self.index.by_name.values().filter(|job| *self.jobs[job].association().user == *user);
        self.touched.jobs.extend(models);
    }
}
