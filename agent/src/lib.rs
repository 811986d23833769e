//! The agent, one on each node: it reports the hardware, and carries out the node's standing commands.
//!
//! `daemon` is the main loop. It passes each list of commands to `node`, which decides what to do and does no I/O.
//! `tasks` records each task in the `store` and starts it through a `launcher`. A `shim` then runs the task, inside its
//! `isolation` and any `image`, writes its `output`, and starts a daemon for each `step`. `discovery` watches the GPUs, and `health` the
//! replicas.
//!
//! Tasks belong to their shims and to the files in the state folder, so the agent can restart and adopt them again.

mod config;
mod daemon;
mod dialect;
mod discovery;
mod health;
mod image;
mod isolation;
mod launcher;
mod node;
mod output;
mod processes;
mod scripts;
pub mod shim;
mod sshd;
mod step;
mod store;
mod tasks;

pub use config::{Config, RunAs, Simulated, default_name};
pub use daemon::{run, stop_all_tasks};
pub use dialect::Dialect;
pub use discovery::{PROBER_VERB, count_gpus, run_prober};
pub use image::{check_cdi, missing_tools};
pub use node::reconcile::KnownTask;
pub use node::throttle::ReportThrottle;
pub use node::{Host, HostStatus, JournalState, Node};
pub use output::DEFAULT_OUTPUT_RESERVE;
pub use shim::lease::Lease;
pub use sshd::has_sshd;
