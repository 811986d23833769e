//! The state as others see it: JSON for people, standing commands for nodes, and routes for gateways.

mod commands;
mod jobs;
mod limits;
mod nodes;
mod serving;
mod why;

pub use why::explain_finished;
