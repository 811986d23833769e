//! Asking the shim of this process's task, or a login node's service, for a [credential](neap_protocol::credential).

use std::io::{self, Read};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::time::Duration;
use std::{env, fs};

use neap_protocol::credential::{Answer, Credential, TASK_SOCKET_VARIABLE, socket_of_shim};
use nix::sys::socket::{self, AddressFamily, SockFlag, SockType, UnixAddr, UnixCredentials, getsockopt, sockopt};
use nix::unistd::{geteuid, getsid};

use crate::{Error, Result};

/// A login node may have to ask a directory server for the user's name.
const TIMEOUT: Duration = Duration::from_secs(30);
const MAX_ANSWER_BYTES: u64 = 64 << 10;
const MAX_ANCESTORS: usize = 256;

/// Returns `None` outside a job.
pub fn of_job() -> Result<Option<Credential>> {
    // Anyone can listen on an abstract name, so the listener is checked before it is believed or waited for.
    let named = env::var(TASK_SOCKET_VARIABLE).ok().and_then(|name| connect(&name));
    let named = named.filter(|(_, shim)| [0, geteuid().as_raw()].contains(&shim.uid()));
    // The shim leads the session, unless a process has made another. Then it is an ancestor.
    let leader = getsid(None).ok().map(|pid| pid.as_raw().cast_unsigned());
    let ancestors = std::iter::successors(Some(std::os::unix::process::parent_id()), |&pid| parent_of(pid));
    let found = leader
        .into_iter()
        .chain(ancestors.take(MAX_ANCESTORS))
        .filter(|&pid| pid != 0)
        .filter_map(|pid| connect(&socket_of_shim(pid)).filter(|(_, shim)| shim.pid().cast_unsigned() == pid));
    for (socket, _) in named.into_iter().chain(found) {
        match read_answer(socket) {
            Ok(Ok(credential)) => return Ok(Some(credential)),
            // Going on would send the job's requests to whatever other cluster its user knows.
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                return Err(Error::Unreachable("this job's shim does not answer; tell an administrator".to_owned()));
            }
            // The variable was inherited from another job.
            Ok(Err(_)) | Err(_) => {}
        }
    }
    Ok(None)
}

pub fn of_login_node(socket: &Path) -> Result<Credential> {
    let silent = |error| {
        let advice = "see `systemctl status neap-login-node`, or use `neap login`";
        format!("this login node does not answer at {} ({error}); {advice}", socket.display())
    };
    UnixStream::connect(socket).and_then(read_answer).map_err(silent).flatten().map_err(Error::Unreachable)
}

/// Connects without waiting, and returns who listens.
fn connect(name: &str) -> Option<(UnixStream, UnixCredentials)> {
    let flags = SockFlag::SOCK_CLOEXEC | SockFlag::SOCK_NONBLOCK;
    let stream = socket::socket(AddressFamily::Unix, SockType::Stream, flags, None).ok()?;
    socket::connect(stream.as_raw_fd(), &UnixAddr::new_abstract(name.as_bytes()).ok()?).ok()?;
    let listener = getsockopt(&stream, sockopt::PeerCredentials).ok()?;
    Some((stream.into(), listener))
}

fn read_answer(socket: UnixStream) -> io::Result<Answer> {
    socket.set_nonblocking(false)?;
    socket.set_read_timeout(Some(TIMEOUT))?;
    let mut answer = Vec::new();
    socket.take(MAX_ANSWER_BYTES).read_to_end(&mut answer)?;
    Ok(serde_json::from_slice(&answer)?)
}

fn parent_of(pid: u32) -> Option<u32> {
    let stat = fs::read(format!("/proc/{pid}/stat")).ok()?;
    // The process's name comes first, and may have spaces and brackets.
    let fields = std::str::from_utf8(stat.rsplit(|&byte| byte == b')').next()?).ok()?;
    fields.split_whitespace().nth(1)?.parse().ok()
}
