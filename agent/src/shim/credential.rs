//! Gives the task's [credential](neap_protocol::credential) to its own processes, and to no others.
//!
//! The sockets are abstract, so they need no folder that the job can enter, and they close with the task.

use std::io::{self, Write};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};
use std::sync::Arc;

use neap_protocol::credential::{Answer, Credential, TASK_SOCKET_VARIABLE, socket_of_shim};
use neap_spec::environment;
use nix::sys::socket::{getsockopt, sockopt};
use nix::unistd::geteuid;

use super::exec::enter::ExecSpec;
use crate::processes;

/// The most callers to answer in one turn of the shim's loop, so that a flood delays no timer.
const MAX_CALLERS_AT_ONCE: usize = 64;

#[derive(Default)]
pub struct CredentialSockets {
    listeners: Vec<UnixListener>,
    credential: Credential,
    /// The user that the task runs as.
    uid: u32,
}

impl CredentialSockets {
    /// Opens the sockets, and names one in the command's environment.
    pub fn open(credential: Option<&Credential>, spec: &mut ExecSpec) -> io::Result<Self> {
        let Some(credential) = credential.cloned() else { return Ok(Self::default()) };
        // Anyone may take an abstract name, so the task relies only on one that cannot be guessed.
        let name = format!("neap-task/{}", uuid::Uuid::new_v4().simple());
        let listeners = [listen(&name)?].into_iter().chain(listen(&socket_of_shim(std::process::id())).ok()).collect();
        let variables = Arc::make_mut(spec.program.environment.get_or_insert_default());
        environment::set(variables, TASK_SOCKET_VARIABLE.into(), name.as_str().into());
        let uid = spec.account.as_ref().map_or(geteuid().as_raw(), |account| account.uid);
        Ok(Self { listeners, credential, uid })
    }

    pub fn sources(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.listeners.iter().map(AsFd::as_fd)
    }

    pub fn answer_callers(&self) {
        for listener in &self.listeners {
            for caller in listener.incoming().map_while(Result::ok).take(MAX_CALLERS_AT_ONCE) {
                // The caller may have gone.
                let _ = self.answer(caller);
            }
        }
    }

    fn answer(&self, mut caller: UnixStream) -> io::Result<()> {
        let peer = getsockopt(&caller, sockopt::PeerCredentials)?;
        // The shim adopts orphans, so every process of the task descends from it. The user is checked too, since a
        // caller can exit and leave its process id to one of the task's.
        let is_member = peer.uid() == self.uid && processes::is_descendant(peer.pid().cast_unsigned());
        let answer: Answer = match is_member {
            true => Ok(self.credential.clone()),
            false => Err("only a job's own processes get its credential".to_owned()),
        };
        caller.set_nonblocking(true)?;
        caller.write_all(&serde_json::to_vec(&answer)?)
    }
}

fn listen(name: &str) -> io::Result<UnixListener> {
    let listener = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name)?)?;
    listener.set_nonblocking(true).map(|()| listener)
}
