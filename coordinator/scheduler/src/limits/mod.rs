//! Which limits and quotas a job would exceed, and what the hardware could never run. All of this only reads.

mod blockers;
mod checks;
mod hardware;
mod scopes;
mod whole_nodes;

pub use blockers::blockers;
pub use checks::{
    LimitCheck, amount_needed, checks, could_count_towards, could_ever_run, describe_limit, excesses, excesses_among,
    fits_without_models, hold_for, is_too_big_alone, jobs_counted, model_excesses, must_be_held, name_limit, usage_by,
    without_models_of,
};
pub use hardware::{keeps_cores_from, never_fits, tasks_keeping_cores};
pub use scopes::{
    Scope, allowed, count_in, gpus_of_model, has_node_limit, limit_usage, limited_models, may_join_minimum,
    model_quota_used, replica_gpus_of_model, scopes,
};
pub use whole_nodes::largest_node;
