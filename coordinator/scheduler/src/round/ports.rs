//! Chooses each replica's `$PORT`, and each training job's `MASTER_PORT`.
//!
//! Model servers take further ports by counting up from their own. SGLang takes `$PORT` + 13, a run from + 233, and one
//! at random up to + 1000. So tasks on one node get ports that are far apart.

use std::ops::{Range, RangeInclusive};

use neap_spec::ids::TaskId;

use crate::state::{Launch, NodeId, State, Task};

/// Below the range from which Linux takes the ports of outgoing connections.
const PORTS: Range<u16> = 20_000..30_000;
/// The distance between consecutive tasks' ports. It is coprime with the number of ports, so every port is reached.
const STRIDE: u64 = 1031;
/// Offsets from `$PORT` to keep free for a replica: all that it may take, those that it takes without checking, and
/// those that it must have. A crowded node falls back from each set to the next.
const RESERVED_OFFSETS: [&[RangeInclusive<u16>]; 3] = [&[0..=1000], &[0..=13, 233..=255], &[0..=4]];
/// How many ports are tried with each set but the last. It bounds the search on a crowded node.
const TRIES: usize = 64;

/// The ports that a replica is given beside its `$PORT`.
pub fn spare_ports(port: u16) -> [u16; 3] {
    [port + 1, port + 2, port + 3]
}

/// Where the ranks of a replica that spans nodes meet. It is the last of the first rank's ports, since SGLang counts up
/// from it.
pub fn master_port(port: u16) -> u16 {
    port + 4
}

#[derive(Clone, Copy)]
struct Listener {
    port: u16,
    is_replica: bool,
}

impl Listener {
    fn ports(self, reserved: &'static [RangeInclusive<u16>]) -> impl Iterator<Item = RangeInclusive<u16>> {
        const ONE: &[RangeInclusive<u16>] = &[0..=0];
        let offsets = if self.is_replica { reserved } else { ONE };
        offsets.iter().map(move |offsets| self.port + offsets.start()..=self.port + offsets.end())
    }

    fn overlaps(self, other: Self, reserved: &'static [RangeInclusive<u16>]) -> bool {
        self.ports(reserved)
            .any(|own| other.ports(reserved).any(|its| own.start() <= its.end() && its.start() <= own.end()))
    }
}

/// A port for each of the launch's tasks. Ports follow task ids, so simulated nodes on one host get different ones.
pub fn choose_ports(state: &State, port_offset: u16, launch: &Launch) -> Vec<u16> {
    let is_replica = state.jobs()[&launch.job].is_inference();
    let listener =
        |task: &Task| Some(Listener { port: task.listener?.1, is_replica: state.jobs()[&task.job].is_inference() });
    let mut chosen: Vec<(NodeId, Listener)> = Vec::new();
    for id in launch.tasks.iter().take(if is_replica { usize::MAX } else { 1 }) {
        let node = state.tasks()[id].node;
        let beside = chosen.iter().filter(|(at, _)| *at == node).map(|&(_, each)| each);
        let taken: Vec<Listener> = state.tasks_on(node).filter_map(listener).chain(beside).collect();
        chosen.push((node, choose(*id, port_offset, is_replica, &taken)));
    }
    chosen.iter().map(|(_, each)| each.port).cycle().take(launch.tasks.len()).collect()
}

fn choose(task: TaskId, offset: u16, is_replica: bool, taken: &[Listener]) -> Listener {
    let count = PORTS.len() as u64;
    let nth = |step: usize| {
        let index = ((task.0 % count + step as u64) * STRIDE + u64::from(offset)) % count;
        Listener { port: PORTS.start + index as u16, is_replica }
    };
    let search =
        |(reserved, tries)| (0..tries).map(nth).find(|new| !taken.iter().any(|old| old.overlaps(*new, reserved)));
    RESERVED_OFFSETS.into_iter().zip([TRIES, TRIES, PORTS.len()]).find_map(search).unwrap_or(nth(0))
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn fill_a_node(tasks: impl Iterator<Item = (u64, bool)>) -> Vec<Listener> {
        let mut taken = Vec::new();
        tasks.for_each(|(task, is_replica)| taken.push(choose(TaskId(task), 4321, is_replica, &taken)));
        taken
    }

    #[track_caller]
    fn assert_none_shared(taken: &[Listener], offsets: &[u16]) {
        let of = |each: &Listener| -> Vec<u16> {
            offsets.iter().take(if each.is_replica { usize::MAX } else { 1 }).map(|offset| each.port + offset).collect()
        };
        let all: Vec<u16> = taken.iter().flat_map(of).collect();
        assert_eq!(all.iter().collect::<BTreeSet<_>>().len(), all.len());
    }

    #[test]
    fn replicas_on_one_node_leave_room_for_the_ports_that_servers_add() {
        assert_none_shared(&fill_a_node((1..=8).map(|task| (task, true))), &Vec::from_iter(0..=1000));
        let of_sglang: Vec<u16> = [0, 1, 2, 3, 13].into_iter().chain(233..=255).collect();
        for gap in [1, 7, 97, 10_000] {
            assert_none_shared(&fill_a_node((1..=64).map(|nth| (nth * gap, nth % 4 != 0))), &of_sglang);
        }
        assert_none_shared(&fill_a_node((1..=400).map(|task| (task, true))), &[0, 1, 2, 3, 4]);
    }
}
