//! What users and administrators ask for. A request is refused whole or takes effect whole, and a round follows.

mod access;
mod advance_reservations;
mod archive;
mod dry_run;
mod idempotency;
mod jobs;
mod model_names;
mod nodes;
mod notices;
mod policy;
mod restore;
mod steps;

pub use access::{
    add_login_node, create_token, issue_key, remove_login_node, retire_audit_events, revoke_key, revoke_token,
};
pub use advance_reservations::{remove_reservation, reserve};
pub use archive::retire;
pub use dry_run::{try_policy, try_submission};
pub use idempotency::{earlier_result, record_result};
pub use jobs::{cancel, cancel_as, expedite, pause, pause_later, requeue, resume, submit_after};
pub use model_names::release_name;
pub use nodes::{plan_drain, remove_node, set_drained};
pub use notices::settle_notices;
pub use policy::{replace_policy, set_policy};
pub use restore::{begin_restore, settle_restore};
pub use steps::{end_step, start_step};
