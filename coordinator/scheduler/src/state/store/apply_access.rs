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
            AccessEvent::LoginNodeAdded { name, node } => {
                Arc::make_mut(&mut access.login_nodes).insert(name.clone(), node.clone());
            }
            AccessEvent::LoginNodeRemoved { name } => _ = Arc::make_mut(&mut access.login_nodes).remove(name),
            AccessEvent::KeyIssued { key } => _ = access.issued_keys.insert(key.clone()),
            AccessEvent::KeyRevoked { key } => {
                access.issued_keys.remove(key);
                access.revoked_keys.insert(key.clone());
            }
            AccessEvent::Audited(event) => {
                access.last_audit_number = event.number;
                access.earliest_audit_time = Some(access.earliest_audit_time.unwrap_or(event.at).min(event.at));
                access.audit_events.push_back(event.clone());
            }
            AccessEvent::AuditEventsArchived { through } => access.audit_events.retain(|event| event.number > *through),
        }
    }

    fn touch_routes_of(&mut self, user: &str) {
        let models = self.index.by_name.values().filter(|job| *self.jobs[job].association().user == *user);
        self.touched.jobs.extend(models);
    }
}
