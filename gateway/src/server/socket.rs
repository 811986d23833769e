//! The listening socket. Under systemd it outlasts the process, so that a restart refuses no connection.

use std::io;
use std::net::SocketAddr;
use std::os::fd::AsFd;
use std::time::Duration;

use listenfd::ListenFd;
use neap_service::supervision;
use tokio::net::{TcpListener, TcpSocket};
use tokio::time::{Instant, sleep};

const BACKLOG: u32 = 4096;
/// systemd does not say when it has closed a socket.
const RELEASE_TIMEOUT: Duration = Duration::from_secs(5);

pub async fn listen(address: SocketAddr) -> io::Result<TcpListener> {
    let mut deadline = Instant::now();
    if let Some(kept) = ListenFd::from_env().take_tcp_listener(0)? {
        let bound = kept.local_addr()?;
        if bound.ip() == address.ip() && [0, bound.port()].contains(&address.port()) {
            kept.set_nonblocking(true)?;
            return TcpListener::from_std(kept);
        }
        // `listen` has changed.
        supervision::release_socket();
        deadline += RELEASE_TIMEOUT;
    }
    loop {
        match bind(address) {
            Err(error) if error.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline => {
                sleep(Duration::from_millis(20)).await;
            }
            bound => return bound.inspect(|listener| supervision::keep_socket(listener.as_fd())),
        }
    }
}

fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}
