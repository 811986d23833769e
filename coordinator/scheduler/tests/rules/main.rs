//! The rules, tested on the real scheduler with pretend nodes.

mod crowds;
mod layers;
mod random;
mod script;
mod script_hardware;
mod script_options;
mod script_policy;
mod script_questions;
mod script_serving;
mod world;
