//! The whole path: the built binary, a real nats-server and real processes. One test binary, to save linking.

mod access;
mod backup;
mod bad_journals;
mod cluster;
mod command_line;
mod discovery;
mod dlworkspace;
mod formats;
mod full_disks;
mod gateway;
mod gpu_health;
mod history;
mod installed;
mod isolation;
mod messages;
mod node_faults;
mod output;
mod packaged;
mod programs;
mod restarts;
mod scheduling;
mod scripts;
mod site;
mod standby;
mod tasks;
mod up;
