//! Capabilities: the job options that not every agent can carry out.
//!
//! Each agent reports its own, and a task is placed only on a node that has all that it needs. So an older agent is
//! never sent an option that it would ignore. A field whose loss cannot change a job's result needs no capability, so
//! that a cluster keeps running ordinary jobs during an upgrade; its comment says what an older agent does instead.
//!
//! To add one, name it below and in [`Capabilities::required_by`]. The agent reports it as the shim's, unless the shim's
//! `CAPABILITIES` leaves it out because only some launchers have it.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::job::Shape;
use crate::program::{Program, RunOn};
use crate::serving::Serving;

bitflags::bitflags! {
    /// A set of capabilities, each named after the option that needs it.
    ///
    /// The set is sent and stored as a list of these names, so never rename one. Unknown names are skipped.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    #[serde(from = "Vec<String>", into = "Vec<&str>")]
    pub struct Capabilities: u32 {
        /// Release 3afa9a4 sends no signal before a preemption or a pause, so the job would lose its checkpoint.
        const SIGNAL = 1 << 0;
        const TRUNCATE = 1 << 1;
        const INPUT = 1 << 2;
        const RUN_ON = 1 << 8;
        const SIGNAL_TO = 1 << 9;
        const STDIN = 1 << 10;
        /// A replica that spans nodes. It follows from the job's size, and not from its program.
        const NODES = 1 << 11;
        /// The node must have skopeo and umoci too.
        const IMAGE = 1 << 12;
        /// A share of a GPU. It follows from the job's shape.
        const GPU_MEMORY = 1 << 13;
    }
}

impl Capabilities {
    /// The capabilities that an agent needs to run the program.
    pub fn required_by(program: &Program) -> Self {
        let mut required = Self::empty();
        required.set(Self::SIGNAL, program.warning.is_some());
        required.set(Self::TRUNCATE, program.options.truncate == Some(true));
        required.set(Self::INPUT, program.options.input.is_some());
        required.set(Self::RUN_ON, program.run_on() != RunOn::Each);
        required.set(Self::SIGNAL_TO, program.options.signal_to.is_some());
        required.set(Self::STDIN, program.stdin.is_some());
        required.set(Self::IMAGE, program.options.image.is_some());
        required
    }

    /// The capabilities that an agent needs to give a task its GPUs. Only one that supports MIG reports instances.
    pub fn required_for(shape: &Shape) -> Self {
        if shape.gpu_memory().is_some() { Self::GPU_MEMORY } else { Self::empty() }
    }

    /// The capabilities that an agent needs to run its part of a replica.
    pub fn required_to_serve(serving: &Serving) -> Self {
        if serving.nodes > 1 { Self::NODES } else { Self::empty() }
    }
}

impl From<Vec<String>> for Capabilities {
    fn from(names: Vec<String>) -> Self {
        names.iter().filter_map(|name| Self::from_name(name)).collect()
    }
}

impl From<Capabilities> for Vec<&str> {
    fn from(capabilities: Capabilities) -> Self {
        capabilities.iter_names().map(|(name, _)| name).collect()
    }
}

/// Lists the options, such as `--signal`.
impl fmt::Display for Capabilities {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let options = self.iter_names().map(|(name, _)| format!("--{}", name.to_lowercase().replace('_', "-")));
        formatter.write_str(&Vec::from_iter(options).join(" and "))
    }
}

#[cfg(test)]
mod tests {
    use super::Capabilities;

    #[test]
    fn a_newer_agents_capabilities_are_skipped_and_the_known_ones_kept() {
        let bytes = rmp_serde::to_vec(&["FROM_A_LATER_RELEASE", "SIGNAL"]).unwrap();
        let read: Capabilities = rmp_serde::from_slice(&bytes).unwrap();
        assert_eq!(read, Capabilities::SIGNAL);
        assert_eq!(rmp_serde::to_vec(&read).unwrap(), rmp_serde::to_vec(&["SIGNAL"]).unwrap());
    }
}
