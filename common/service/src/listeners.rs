//! Finds who listens on a port, so that a gateway never sends one user's requests to another's program.
//! It also finds who made a connection on loopback.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::IpAddr;

use nix::libc::{AF_INET, AF_INET6, IPPROTO_TCP, NLM_F_DUMP, NLM_F_REQUEST, NLMSG_DONE};
use nix::sys::socket::{AddressFamily, SockFlag, SockProtocol, SockType, socket};

const TCP_ESTABLISHED: u32 = 1;
const TCP_FIN_WAIT1: u32 = 4;
const TCP_FIN_WAIT2: u32 = 5;
const TCP_LISTEN: u32 = 10;
const SOCK_DIAG_BY_FAMILY: u16 = 20;

#[derive(Debug, PartialEq)]
struct Socket {
    inode: u64,
    uid: u32,
    address: IpAddr,
    remote_port: u16,
}

/// The inodes of the sockets that listen on the port, at any address.
pub fn on_port(port: u16) -> BTreeSet<u64> {
    sockets(TCP_LISTEN, port).iter().map(|socket| socket.inode).collect()
}

pub fn addresses_on_port(port: u16) -> Vec<IpAddr> {
    sockets(TCP_LISTEN, port).iter().map(|socket| socket.address).collect()
}

/// The user who made the connection between two ports of this host, if that can be told.
pub fn connection_owner(from: u16, to: u16) -> Option<u32> {
    // The caller may have finished sending. A socket that it has closed has no inode, and shows root as its owner.
    let open = [TCP_ESTABLISHED, TCP_FIN_WAIT1, TCP_FIN_WAIT2].into_iter().flat_map(|state| sockets(state, from));
    let owners = open.filter(|socket| socket.remote_port == to).map(|socket| (socket.inode != 0).then_some(socket.uid));
    match Vec::from_iter(BTreeSet::from_iter(owners))[..] {
        [only] => only,
        _ => None,
    }
}

/// The sockets that are in this state, and have this local port.
fn sockets(state: u32, port: u16) -> Vec<Socket> {
    // Some kernels and sandboxes lack sock_diag. `/proc` costs milliseconds, since it walks every connection's bucket.
    by_sock_diag(state, port).unwrap_or_else(|_| by_proc(state, port))
}

/// Asks the kernel over netlink. The message layouts are in sock_diag(7).
fn by_sock_diag(state: u32, port: u16) -> io::Result<Vec<Socket>> {
    let protocol = SockProtocol::NetlinkSockDiag;
    let netlink = File::from(socket(AddressFamily::Netlink, SockType::Datagram, SockFlag::SOCK_CLOEXEC, protocol)?);
    let (mut found, mut replies) = (Vec::new(), BufReader::with_capacity(32 << 10, &netlink));
    for family in [AF_INET, AF_INET6] {
        let flags = (NLM_F_REQUEST | NLM_F_DUMP) as u16;
        let header = [&72u32.to_ne_bytes()[..], &SOCK_DIAG_BY_FAMILY.to_ne_bytes(), &flags.to_ne_bytes(), &[0; 8]];
        let states = 1u32 << state;
        let query =
            [&[family as u8, IPPROTO_TCP as u8, 0, 0][..], &states.to_ne_bytes(), &port.to_be_bytes(), &[0; 46]];
        (&netlink).write_all(&[header.concat(), query.concat()].concat())?;
        loop {
            let mut header = [0; 16];
            replies.read_exact(&mut header)?;
            let mut body = vec![0; (word(&header, 0)? as usize).next_multiple_of(4).saturating_sub(header.len())];
            replies.read_exact(&mut body)?;
            match u16::from_ne_bytes([header[4], header[5]]) {
                SOCK_DIAG_BY_FAMILY => found.push(Socket {
                    inode: word(&body, 68)?.into(),
                    uid: word(&body, 64)?,
                    address: address_of(&body[8..if family == AF_INET { 12 } else { 24 }])
                        .ok_or(io::ErrorKind::InvalidData)?,
                    remote_port: u16::from_be_bytes([body[6], body[7]]),
                }),
                kind if i32::from(kind) == NLMSG_DONE && word(&body, 0)? == 0 => break,
                _ => return Err(io::ErrorKind::Unsupported.into()),
            }
        }
    }
    Ok(found)
}

fn address_of(bytes: &[u8]) -> Option<IpAddr> {
    <[u8; 4]>::try_from(bytes).map(IpAddr::from).or(<[u8; 16]>::try_from(bytes).map(IpAddr::from)).ok()
}

fn word(bytes: &[u8], at: usize) -> io::Result<u32> {
    Ok(u32::from_ne_bytes(*bytes.get(at..).and_then(<[u8]>::first_chunk).ok_or(io::ErrorKind::InvalidData)?))
}

fn by_proc(state: u32, port: u16) -> Vec<Socket> {
    let (suffix, wanted) = (format!(":{port:04X}"), format!("{state:02X}"));
    let tables = ["/proc/self/net/tcp", "/proc/self/net/tcp6"].into_iter().flat_map(File::open);
    let socket = |line: String| match line.split_whitespace().collect::<Vec<_>>()[..] {
        [_, local, remote, state, _, _, _, uid, _, inode, ..] if state == wanted && local.ends_with(&suffix) => {
            let remote_port = u16::from_str_radix(remote.rsplit(':').next()?, 16).ok()?;
            // The address is written as 32-bit words, each in the machine's order.
            let words = local.strip_suffix(&suffix)?.as_bytes().chunks(8);
            let words =
                words.map(|word| u32::from_str_radix(str::from_utf8(word).ok()?, 16).ok().map(u32::to_ne_bytes));
            let address = address_of(&words.collect::<Option<Vec<_>>>()?.concat())?;
            Some(Socket { inode: inode.parse().ok()?, uid: uid.parse().ok()?, address, remote_port })
        }
        _ => None,
    };
    tables.flat_map(|table| BufReader::new(table).lines().map_while(Result::ok)).filter_map(socket).collect()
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
            let found = by_sock_diag(TCP_LISTEN, port).expect("this kernel has no sock_diag for TCP");
            assert_eq!((found.len(), &found), (1, &by_proc(TCP_LISTEN, port)));
            assert!(on_port(port).is_subset(&sockets_of(&[std::process::id()].into())));
        }
    }

    #[test]
    fn netlink_and_proc_both_find_who_made_a_connection() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let connection = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let [from, to] = [connection.local_addr(), connection.peer_addr()].map(|address| address.unwrap().port());
        let own = by_sock_diag(TCP_ESTABLISHED, from).unwrap().into_iter().find(|socket| socket.remote_port == to);
        assert!(by_proc(TCP_ESTABLISHED, from).contains(&own.unwrap()));
        assert_eq!([to, 1].map(|to| connection_owner(from, to)), [Some(nix::unistd::geteuid().as_raw()), None]);
    }
}
