//! The socket over which the agent gives tasks to a shim. During an upgrade the shim may be of a later release, so the
//! messages must not change.
//!
//! Each task is sent with the shim's end of its FIFO, which therefore has a reader from the moment it is created.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Write};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::os::unix::net::UnixStream;

use neap_spec::ids::TaskId;
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
    recvmsg, sendmsg,
};

/// A message from the shim to the agent.
#[derive(Clone, Copy, PartialEq)]
pub enum ShimMessage {
    /// The task's command has started.
    Started,
    /// The task has ended, and the shim can take another.
    Idle,
}

impl ShimMessage {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Started, Self::Idle].into_iter().find(|&message| message as u8 == byte)
    }

    /// Sends the message. A failure only means that the agent has exited.
    pub fn send(self, mut socket: &UnixStream) {
        let _ = socket.write_all(&[self as u8]);
    }
}

pub fn send_task(socket: impl AsFd, task: TaskId, control: &File) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [control.as_fd()]);
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(socket, &[IoSlice::new(&task.0.to_le_bytes())], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// Waits for a task and its FIFO. Returns `None` if the agent has closed the socket.
pub fn receive_task(socket: &UnixStream) -> Option<(TaskId, File)> {
    let (mut space, mut id) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0; 8]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    recvmsg(socket, &mut [IoSliceMut::new(&mut id)], &mut attached, RecvFlags::CMSG_CLOEXEC).ok()?;
    let RecvAncillaryMessage::ScmRights(mut files) = attached.drain().next()? else { return None };
    Some((TaskId(u64::from_le_bytes(id)), files.next()?.into()))
}
