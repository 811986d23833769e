//! Sending each node its list of commands.

use std::time::Duration;

use bytes::Bytes;
use neap_protocol::codec;
use neap_protocol::wire::{self, Commands, subject};
use neap_scheduler::{State, view};
use neap_spec::ids::NodeName;
use neap_spec::program::Program;
use tokio::time::Instant;

use super::Fleet;
use crate::journal::Head;
use crate::platform::Platform;

/// The most bytes of programs in one list of commands.
const PROGRAMS_PER_MESSAGE: usize = Program::LARGEST;
const SHORTEST_PULSE: Duration = Duration::from_millis(500);

impl Fleet {
    pub fn has_nodes_behind(&self) -> bool {
        !self.behind.is_empty()
    }

    /// Sends the lists that are due. A list renews leases, so the caller must have confirmed that the journal ends at
    /// `head` after the last report arrived.
    pub async fn send_lists(&mut self, platform: &impl Platform, changed: Vec<NodeName>, state: &State, head: &Head) {
        let version = head.lineage.decided;
        self.versions.extend(changed.iter().map(|node| (node.clone(), version)));
        let mut due = std::mem::take(&mut self.behind);
        due.extend(changed.into_iter().chain(std::mem::take(&mut self.renewing)));
        // A list is addressed to one run of an agent, so a node gets none until it has reported.
        for (node, heard) in due.iter().filter_map(|node| Some((node, self.heard.get(node)?))) {
            let mut size = 0;
            let programs =
                view::programs_to_start(state, node, &heard.launching).into_iter().take_while(|(_, program)| {
                    size += program.size();
                    size <= PROGRAMS_PER_MESSAGE
                });
            let mut list = Commands {
                format: wire::FORMAT,
                journal: head.id.clone(),
                version,
                commands: view::commands(state, node),
                programs: programs.collect(),
                programs_withheld: false,
                position: head.lineage.position().unwrap_or_default(),
                continues: heard.continues.clone(),
                heard: heard.stamp.clone(),
                authority: self.authority,
                out_of_service: view::gpus_out_of_service(state, node),
            };
            if size > PROGRAMS_PER_MESSAGE {
                self.cut_short.insert(node.clone());
            }
            if !list.programs.is_empty() {
                platform.publish(subject::programs(node), codec::encode(&list).into()).await;
                (list.programs, list.programs_withheld) = (Vec::new(), true);
            }
            platform.publish(subject::commands(node), codec::encode(&list).into()).await;
        }
        if self.pulsed_at.is_none_or(|at| at.elapsed() >= SHORTEST_PULSE) {
            self.pulsed_at = Some(Instant::now());
            platform.publish(subject::PULSE.into(), Bytes::new()).await;
        }
    }
}
