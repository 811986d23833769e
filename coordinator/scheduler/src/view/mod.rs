//! The state as others see it: JSON for people, standing commands for nodes, and routes for gateways.

mod advance_reservations;
mod commands;
mod credentials;
mod efficiency;
mod ending;
mod in_the_way;
mod jobs;
mod limits;
mod listing;
mod nodes;
mod progress;
mod queues;
mod reasons;
mod rows;
mod serving;
mod standing;
mod steps;
mod usage;
mod why;
mod why_waiting;

pub use advance_reservations::{find_reservation, reservation_views, reserved_node_count};
pub use commands::{PendingCommand, commands, pending_commands, programs_to_start};
pub use credentials::{TaskStanding, task_standing};
pub use efficiency::idle_jobs;
pub use jobs::{find_task, job_detail, job_view};
pub use limits::{association_view, bank_views, budget_views, limits_view, policy_warnings, replaced_policy};
pub use listing::{
    IdRanges, Listing, absent_jobs, count_jobs, job_views, jobs_held_or_released_by, jobs_to_retire, list_jobs,
    longest_wait, representative,
};
pub use nodes::{
    Presence, gpus_at_work, gpus_out_of_service, node_view, node_view_of, node_views, presence, presences,
};
pub use queues::queue_views;
pub(crate) use rows::job_rows;
pub(crate) use serving::{reserved_listed_name, reserved_name};
pub use serving::{reserved_names, route};
pub(crate) use steps::client_of;
pub use steps::{StepSite, step_site, tasks_to_signal};
pub use usage::{call_records, gpu_time_by_bank, shares_view, usage_records};
pub(crate) use why::explain;
pub use why::explain_finished;
pub(crate) use why_waiting::why_held;
