//! `--distribution`: how many of a step's tasks each node gets, and which.

use anyhow::{Context, Result, bail, ensure};

use crate::units::parse_count;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Distribution {
    #[default]
    Block,
    /// Blocks, with each node filled before the next.
    Packed,
    /// The nodes take turns, and each takes so many tasks at a time. `cyclic` is one at a time.
    Plane(u32),
    /// A list has each task's node.
    Arbitrary,
}

impl Distribution {
    /// Reads the part about nodes. The parts after a colon bind tasks to sockets, which neap does not do.
    pub fn parse(text: &str) -> Result<Self> {
        let text = text.to_lowercase();
        let mut words = text.split(',');
        let method = words.next().and_then(|levels| levels.split(':').next()).unwrap_or_default();
        let is_packed = method == "pack" || words.any(|word| word == "pack");
        let size = match method.split_once('=').unwrap_or((method, "")) {
            ("*" | "block" | "pack" | "nopack", "") => return Ok(if is_packed { Self::Packed } else { Self::Block }),
            ("arbitrary" | "hostfile", "") => return Ok(Self::Arbitrary),
            ("cyclic", "") => 1,
            ("plane", "") => {
                parse_count(&std::env::var("SLURM_DIST_PLANESIZE").ok().context("give the size, like plane=2")?)?
            }
            ("plane", size) => parse_count(size)?,
            _ => bail!("\"{text:.40}\" is not a distribution; use block, cyclic, plane=SIZE or arbitrary"),
        };
        ensure!(size > 0, "a plane has at least 1 task");
        Ok(Self::Plane(size))
    }

    /// Returns each task's node. `room` is how many tasks each node holds; if that is too few, they share the rest.
    pub fn assign(self, tasks: u32, room: &[u32]) -> Vec<usize> {
        let mut counts = vec![0; room.len()];
        let mut left = tasks;
        let mut deal = |most: &dyn Fn(usize, u32) -> u32| {
            let before = left;
            for (node, count) in counts.iter_mut().enumerate() {
                let more = most(node, *count).min(left);
                (*count, left) = (*count + more, left - more);
            }
            left < before
        };
        deal(&|_, _| 1);
        let at_a_time = if self == Self::Packed { u32::MAX } else { 1 };
        while deal(&|node, count| room[node].saturating_sub(count).min(at_a_time)) {}
        while deal(&|_, _| 1) {}

        let at_a_time = if let Self::Plane(size) = self { size } else { u32::MAX };
        let mut nodes = Vec::new();
        while counts.iter().any(|&count| count > 0) {
            for (node, count) in counts.iter_mut().enumerate() {
                let taken = at_a_time.min(*count);
                *count -= taken;
                nodes.extend((0..taken).map(|_| node));
            }
        }
        nodes
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_method_deals_the_tasks_as_slurm_does() {
        for (text, tasks, room, expected) in [
            ("block:cyclic", 5, [4, 4, 4], &[0, 0, 1, 1, 2][..]),
            ("block", 7, [8, 2, 1], &[0, 0, 0, 0, 1, 1, 2]),
            ("*", 5, [1, 1, 1], &[0, 0, 1, 1, 2]),
            ("block,Pack", 7, [4, 4, 4], &[0, 0, 0, 0, 1, 1, 2]),
            ("cyclic", 5, [4, 4, 4], &[0, 1, 2, 0, 1]),
            ("plane=2", 7, [4, 4, 4], &[0, 0, 1, 1, 2, 2, 0]),
        ] {
            assert_eq!(Distribution::parse(text).unwrap().assign(tasks, &room), expected, "{text}");
        }
        assert!(["plane=0", "round", "cyclic=2"].iter().all(|text| Distribution::parse(text).is_err()));
    }
}
