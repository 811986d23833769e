//! Sending each node its list of commands.

use std::time::Duration;

use bytes::Bytes;
use neap_protocol::codec;
use neap_protocol::credential::Credential;
use neap_protocol::wire::{self, Command, Commands, subject};
use neap_scheduler::{State, view};
use neap_spec::ids::{NodeName, TaskId};
use neap_spec::program::Program;
use tokio::time::Instant;

use super::Agents;
use crate::journal::Head;
use crate::platform::Platform;

/// The most bytes of programs in one list of commands.
const MAX_PROGRAM_BYTES: usize = Program::MAX_SIZE;
/// More renewals than this do not wait for the heartbeat, since sending them all at once would delay other commands.
const MAX_RENEWALS: usize = 64;
const MIN_HEARTBEAT_INTERVAL: Duration = Duration::from_millis(500);

impl Agents {
    pub fn has_commands_due(&self) -> bool {
        !self.behind.is_empty() || self.renewing.len() >= MAX_RENEWALS
    }

    /// The credentials of the tasks that the list can start.
    fn credentials_for(&self, list: &Commands) -> Vec<(TaskId, Credential)> {
        let assignments = list.commands.iter().flat_map(|command| match command {
            Command::Start(assignment) => std::slice::from_ref(&**assignment),
            Command::Resize { replicas, .. } => replicas.as_slice(),
            _ => &[],
        });
        let new = assignments.filter(|each| !each.has_run && list.programs.iter().any(|(job, _)| *job == each.job));
        new.map(|each| (each.task, self.credentials.issue(&list.journal, each))).collect()
    }

    /// Sends the lists that are due. A list renews leases, so the caller must have confirmed that the journal ends at
    /// `head` after the last report arrived.
    pub async fn send_commands(
        &mut self,
        platform: &impl Platform,
        changed: Vec<NodeName>,
        state: &State,
        head: &Head,
    ) {
        let version = head.history.decided;
        self.versions.extend(changed.iter().map(|node| (node.clone(), version)));
        let mut due = std::mem::take(&mut self.behind);
        due.extend(changed.into_iter().chain(std::mem::take(&mut self.renewing)));
        // A list is addressed to one run of an agent, so a node gets none until it has reported.
        for (node, latest) in due.iter().filter_map(|node| Some((node, self.last_reports.get(node)?))) {
            let mut size = 0;
            let programs =
                view::programs_to_start(state, node, &latest.launching).into_iter().take_while(|(_, program)| {
                    size += program.size();
                    size <= MAX_PROGRAM_BYTES
                });
            let mut list = Commands {
                format: wire::FORMAT,
                journal: head.id.clone(),
                version,
                commands: view::commands(state, node),
                programs: programs.collect(),
                credentials: Vec::new(),
                programs_withheld: false,
                position: head.history.position().unwrap_or_default(),
                continues: latest.continues.clone(),
                heard: latest.stamp.clone(),
                authority: self.authority,
                out_of_service: view::gpus_out_of_service(state, node),
                cluster_size: view::presences(state).len() as u32,
            };
            if size > MAX_PROGRAM_BYTES {
                self.truncated.insert(node.clone());
            }
            if !list.programs.is_empty() {
                list.credentials = self.credentials_for(&list);
                platform.publish(subject::programs(node), codec::encode(&list).into()).await;
                (list.programs, list.credentials, list.programs_withheld) = (Vec::new(), Vec::new(), true);
            }
            platform.publish(subject::commands(node), codec::encode(&list).into()).await;
        }
        if self.heartbeat_at.is_none_or(|at| at.elapsed() >= MIN_HEARTBEAT_INTERVAL) {
            self.heartbeat_at = Some(Instant::now());
            platform.publish(subject::LEADER_HEARTBEAT.into(), Bytes::new()).await;
        }
    }
}
