//! The commands that list and change existing jobs and nodes, and what they share.

mod columns;
mod dates;
mod flags;
mod job_fields;
mod jobs;
mod nodes;
mod references;
mod reservations;
pub mod sacct;
pub mod sacctmgr;
pub mod scancel;
pub mod scontrol;
pub mod sinfo;
pub mod squeue;
mod states;
mod steps;
mod tres;
mod users;

use crate::NO_QUEUE;
use crate::variables::{CLUSTER_NAME, QOS};
