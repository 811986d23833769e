//! Reads a job's request from a job file.

pub mod file;
