//! The state as others see it: JSON for people, and standing commands for nodes.

mod commands;
mod jobs;
mod limits;
mod nodes;
mod why;

pub use why::explain_finished;
