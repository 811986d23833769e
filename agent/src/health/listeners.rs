//! Finds who listens on a port, so that a gateway never sends one user's requests to another's program.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};

use nix::libc::{AF_INET, AF_INET6, IPPROTO_TCP, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

const TCP_LISTEN: u32 = 10;
const SOCK_DIAG_BY_FAMILY: u16 = 20;

/// The inodes of the sockets that listen on the port, at any address.
pub fn on_port(port: u16) -> BTreeSet<u64> {
    // Some kernels and sandboxes lack sock_diag. `/proc` costs milliseconds, since it walks every connection's bucket.
    by_sock_diag(port).unwrap_or_else(|_| by_proc(port))
}

/// Asks the kernel over netlink. The message layouts are in sock_diag(7).
fn by_sock_diag(port: u16) -> io::Result<BTreeSet<u64>> {
    let protocol = SockProtocol::NetlinkSockDiag;
    let netlink = File::from(socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?);
    let (mut inodes, mut replies) = (BTreeSet::new(), BufReader::with_capacity(32 << 10, &netlink));
    for family in [AF_INET, AF_INET6] {
        let flags = (NLM_F_REQUEST | NLM_F_DUMP) as u16;
        let header = [&72u32.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
        let states = 1u32 << TCP_LISTEN;
        let query =
            [&[family as u8, IPPROTO_TCP as u8, 0, 0][..], &states.to_ne_bytes(), &port.to_be_bytes(), &[0; 46]];
        (&netlink).write_all(&[header.concat(), query.concat()].concat())?;
        loop {
            let mut header = [0; 16];
            replies.read_exact(&mut header)?;
            let mut body = vec![0; (word(&header, 0)? as usize).next_multiple_of(4).saturating_sub(header.len())];
            replies.read_exact(&mut body)?;
            match u16::from_ne_bytes([header[4], header[5]]) {
                SOCK_DIAG_BY_FAMILY => _ = inodes.insert(word(&body, 68)?.into()),
                kind if i32::from(kind) == NLMSG_DONE && word(&body, 0)? == 0 => break,
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
    }
    Ok(inodes)
}

fn word(bytes: &[u8], at: usize) -> io::Result<u32> {
    Ok(u32::from_ne_bytes(*bytes.get(at..).and_then(<[u8]>::first_chunk).ok_or(io::ErrorKind::InvalidData)?))
}

fn by_proc(port: u16) -> BTreeSet<u64> {
    let (suffix, listening) = (format!(":{port:04X}"), format!("{TCP_LISTEN:02X}"));
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter().flat_map(File::open);
    let inode = |line: String| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, _, state, _, _, _, _, _, inode, ..] if state == listening && local.ends_with(&suffix) => {
            inode.parse().ok()
        }
        _ => None,
    };
    tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok)).filter_map(inode).collect()
}

pub fn sockets_of(pids: &BTreeSet<u32>) -> BTreeSet<u64> {
    let files = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/fd"))).flatten().flatten();
    let inode = |file: fs::DirEntry| {
        fs::read_link(file.path()).ok()?.to_str()?.strip_prefix("socket:[")?.strip_suffix(']')?.parse().ok()
    };
    files.filter_map(inode).collect()
}

#[cfg(test)]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn netlink_and_proc_both_find_a_listener_and_not_its_connections() {
        // Where there is IPv6, the first takes IPv4 too.
        for listener in ["[::]:0", "127.0.0.1:0"].into_iter().flat_map(TcpListener::bind) {
            let port = listener.local_addr().unwrap().port();
            let _connection = (TcpStream::connect(("127.0.0.1", port)).unwrap(), listener.accept().unwrap());
            let found = by_sock_diag(port).expect("this kernel has no sock_diag for TCP");
            assert_eq!((found.len(), &found), (1, &by_proc(port)));
            assert!(found.is_subset(&sockets_of(&[std::process::id()].into())));
        }
    }
}
