//! Connects a session to one of the task's own TCP ports.

use std::collections::BTreeSet;
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, TcpStream};
use std::time::Duration;

use neap_service::listeners;

use crate::processes;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);

/// The shim may be root, whom no firewall stops. So it connects only if the task has every listener on that port, both
/// before and after.
pub fn connect(port: u16) -> Result<TcpStream, String> {
    let (before, refusal) =
        (listeners::on_port(port), || format!("the job does not listen on port {port} on this node"));
    let own: BTreeSet<u64> = listeners::sockets_of(&processes::own_descendants());
    if before.is_empty() || !before.is_subset(&own) {
        return Err(refusal());
    }
    let reachable = |address: IpAddr| match address {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        address => address,
    };
    // A node may have no IPv6 on loopback, though a listener takes both kinds.
    let addresses = listeners::addresses_on_port(port).into_iter().map(reachable).chain([Ipv4Addr::LOCALHOST.into()]);
    let mut connections =
        addresses.filter_map(|address| TcpStream::connect_timeout(&(address, port).into(), CONNECT_TIMEOUT).ok());
    connections.next().filter(|_| listeners::on_port(port).is_subset(&before)).ok_or_else(refusal)
}
