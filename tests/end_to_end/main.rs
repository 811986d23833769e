//! The whole path: the built binary, a real nats-server and real processes. One test binary, to save linking.

mod access;
mod cluster;
mod command_line;
mod discovery;
mod dlworkspace;
mod messages;
mod output;
mod restarts;
mod scheduling;
mod tasks;
mod up;
