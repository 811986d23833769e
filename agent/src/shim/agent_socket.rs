//! The socket between a plain shim and the agent that started it. Both run the same binary, so this is no format.
//!
//! A task comes with the shim's end of its FIFO, which therefore has a reader from the moment that it is made.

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

/// What a shim tells the agent.
#[derive(Clone, Copy, PartialEq)]
pub enum Word {
    /// The task's command has started.
    Started,
    /// The task has ended, and the shim can take another.
    Free,
}

impl Word {
    pub fn from_byte(byte: u8) -> Option<Self> {
        [Self::Started, Self::Free].into_iter().find(|&word| word as u8 == byte)
    }

    /// The agent may be gone by now.
    pub fn say(self, mut line: &UnixStream) {
        let _ = line.write_all(&[self as u8]);
    }
}

pub fn send_task(line: impl AsFd, task: TaskId, control: &File) -> io::Result<()> {
    let (mut space, files) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [control.as_fd()]);
    let mut attached = SendAncillaryBuffer::new(&mut space);
    attached.push(SendAncillaryMessage::ScmRights(&files));
    sendmsg(line, &[IoSlice::new(&task.0.to_le_bytes())], &mut attached, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// `None` if the agent has closed the line.
pub fn receive_task(line: &UnixStream) -> Option<(TaskId, File)> {
    let (mut space, mut id) = ([MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(1))], [0; 8]);
    let mut attached = RecvAncillaryBuffer::new(&mut space);
    recvmsg(line, &mut [IoSliceMut::new(&mut id)], &mut attached, RecvFlags::CMSG_CLOEXEC).ok()?;
    let RecvAncillaryMessage::ScmRights(mut files) = attached.drain().next()? else { return None };
    Some((TaskId(u64::from_le_bytes(id)), files.next()?.into()))
}
