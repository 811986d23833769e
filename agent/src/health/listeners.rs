//! Who listens on a port. A gateway must never send one user's requests to another's program.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader};

const LISTENING: &str = "0A";

/// The inodes of the sockets that listen on the port, at any address.
pub fn on_port(port: u16) -> BTreeSet<u64> {
    let suffix = format!(":{port:04X}");
    let mut inodes = BTreeSet::new();
    for table in ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter().flat_map(File::open) {
        for line in BufReader::new(table).lines().map_while(Result::ok).skip(1) {
            let fields: Vec<&str> = line.split_whitespace().collect();
            // The kernel lists listeners first, and a busy server has thousands of connections after them.
            let [_, local, _, LISTENING, _, _, _, _, _, inode, ..] = fields[..] else { break };
            inodes.extend(inode.parse::<u64>().ok().filter(|_| local.ends_with(&suffix)));
        }
    }
    inodes
}

pub fn sockets_of(pids: &BTreeSet<u32>) -> BTreeSet<u64> {
    let files = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten();
    let inode = |file: fs::DirEntry| {
        fs::read_link(file.path()).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    files.filter_map(inode).collect()
}
