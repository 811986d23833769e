//! Fills nftables' sets over netlink, which takes microseconds where `nft` takes milliseconds.

use std::io;
use std::os::fd::OwnedFd;

use nix::libc;
use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send};

const HEADER_LENGTH: usize = 16;
// The numbers of attributes, from `linux/netfilter/nf_tables.h`.
const TABLE: u16 = 1;
const SET: u16 = 2;
const ELEMENTS: u16 = 3;
const ELEMENT: u16 = 1;
const KEY: u16 = 1;
const DATA: u16 = 2;
const VALUE: u16 = 1;

/// One element of a set, or of a map if it has a value. Both are the bytes that a rule would compare.
pub struct Element {
    pub set: &'static str,
    pub key: Vec<u8>,
    pub value: Option<Vec<u8>>,
}

pub fn add(socket: &OwnedFd, table: &str, elements: &[Element]) -> io::Result<()> {
    commit(socket, libc::NFT_MSG_NEWSETELEM, table, elements)
}

pub fn remove(socket: &OwnedFd, table: &str, elements: &[Element]) -> io::Result<()> {
    commit(socket, libc::NFT_MSG_DELSETELEM, table, elements)
}

fn commit(socket: &OwnedFd, action: i32, table: &str, elements: &[Element]) -> io::Result<()> {
    let name = |kind, text: &str| attribute(kind, &[text.as_bytes(), &[0]].concat());
    let nested = |kind: u16, content: &[u8]| attribute(kind | libc::NLA_F_NESTED as u16, content);
    let mut batch = message(libc::NFNL_MSG_BATCH_BEGIN, &[]);
    for Element { set, key, value } in elements {
        let mut element = nested(KEY, &attribute(VALUE, key));
        element.extend(value.iter().flat_map(|value| nested(DATA, &attribute(VALUE, value))));
        let attributes = [name(TABLE, table), name(SET, set), nested(ELEMENTS, &nested(ELEMENT, &element))];
        batch.extend(message(libc::NFNL_SUBSYS_NFTABLES << 8 | action, &attributes.concat()));
    }
    batch.extend(message(libc::NFNL_MSG_BATCH_END, &[]));
    // The kernel applies all of the batch or none, within `send`, and answers only to refuse it.
    send(socket, &batch, SendFlags::empty())?;
    let mut answer = [0; HEADER_LENGTH + 4];
    match recv(socket, &mut answer, RecvFlags::DONTWAIT) {
        Err(Errno::AGAIN) => Ok(()),
        Err(error) => Err(error.into()),
        Ok(_) => {
            let [.., a, b, c, d] = answer;
            Err(io::Error::from_raw_os_error(-i32::from_ne_bytes([a, b, c, d])))
        }
    }
}

fn message(kind: i32, attributes: &[u8]) -> Vec<u8> {
    let [high, low] = (libc::NFNL_SUBSYS_NFTABLES as u16).to_be_bytes();
    let family_and_subsystem = [libc::NFPROTO_INET as u8, 0, high, low];
    let length = (HEADER_LENGTH + family_and_subsystem.len() + attributes.len()) as u32;
    let [kind, flags] = [kind, libc::NLM_F_REQUEST].map(|field| (field as u16).to_ne_bytes());
    [&length.to_ne_bytes()[..], &kind, &flags, &[0; 8], &family_and_subsystem, attributes].concat()
}

fn attribute(kind: u16, content: &[u8]) -> Vec<u8> {
    let mut bytes = [&(4 + content.len() as u16).to_ne_bytes()[..], &kind.to_ne_bytes(), content].concat();
    bytes.resize(bytes.len().next_multiple_of(4), 0);
    bytes
}
