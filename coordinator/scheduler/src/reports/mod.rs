//! Turns what agents and gateways report, or their silence, into events.

mod broken_nodes;
mod exits;
mod gateways;
mod gpu_failures;
mod idle_jobs;
mod idle_models;
mod images;
mod nodes;
mod silent_nodes;
mod utilisation;
mod verdicts;

pub use gateways::{Cooldowns, end_drains, gateway_gone, gateway_seen, load_reported};
pub use idle_models::{QuietModels, note_demand};
pub use nodes::{node_reported, set_absent, set_silent, tasks_reported};
pub use silent_nodes::{write_off, write_off_silent};
pub use utilisation::{Meters, Readings, node_measured, record_measurements};
pub use verdicts::{ability_found, calls_counted, end_probation, names_listed, pass_trials, replica_failing};
