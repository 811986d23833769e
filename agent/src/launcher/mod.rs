//! The ways to start a task's shim.

pub mod process;
pub mod systemd;
