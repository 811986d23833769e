//! The key and the pass with which the gateway authenticates to replicas' tunnels.

use std::sync::{Mutex, MutexGuard};

use neap_protocol::tunnel::Pass;
use neap_service::tunnel::Identity;

pub struct Credentials {
    pub identity: Identity,
    pass: Mutex<Option<Pass>>,
}

impl Credentials {
    pub fn generate() -> Self {
        Self { identity: Identity::generate(), pass: Mutex::default() }
    }

    fn lock(&self) -> MutexGuard<'_, Option<Pass>> {
        self.pass.lock().expect("a panic ends the process")
    }

    pub fn pass(&self) -> Option<Pass> {
        self.lock().clone()
    }

    /// Keeps the pass for this gateway's key. Any others are for gateways with the same name.
    pub fn keep_own_pass(&self, passes: Vec<Pass>) {
        let own = self.identity.fingerprint();
        if let Some(pass) = passes.into_iter().find(|pass| pass.gateway == own) {
            *self.lock() = Some(pass);
        }
    }
}
