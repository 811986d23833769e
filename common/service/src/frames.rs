//! Messages on a byte stream: each is four bytes of length, and then MessagePack.

use std::io;

use neap_protocol::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};

const MAX_LENGTH: usize = 64 << 20;

pub fn encode(message: &impl Serialize) -> Vec<u8> {
    let bytes = codec::encode(message);
    [&(bytes.len() as u32).to_be_bytes()[..], &bytes].concat()
}

pub async fn write(stream: &mut (impl AsyncWrite + Unpin), message: &impl Serialize) -> io::Result<()> {
    stream.write_all(&encode(message)).await?;
    stream.flush().await
}

/// Reads one message. It is not safe to cancel, since part of one may have been read.
pub async fn read<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    read_at_most(stream, MAX_LENGTH).await
}

pub async fn read_at_most<T: DeserializeOwned>(stream: &mut (impl AsyncRead + Unpin), most: usize) -> io::Result<T> {
    let mut bytes = vec![0; checked(stream.read_u32().await?, most)?];
    stream.read_exact(&mut bytes).await?;
    codec::decode(&bytes).map_err(io::Error::other)
}

pub fn read_blocking<T: DeserializeOwned>(stream: &mut impl io::Read) -> io::Result<T> {
    let mut length = [0; 4];
    stream.read_exact(&mut length)?;
    let mut bytes = vec![0; checked(u32::from_be_bytes(length), MAX_LENGTH)?];
    stream.read_exact(&mut bytes)?;
    codec::decode(&bytes).map_err(io::Error::other)
}

/// Takes the first message from the bytes that have come so far, if it is whole.
pub fn take<T: DeserializeOwned>(unread: &mut Vec<u8>) -> io::Result<Option<T>> {
    let mut rest = &unread[..];
    match read_blocking(&mut rest) {
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => Ok(None),
        message => {
            *unread = rest.to_vec();
            message.map(Some)
        }
    }
}

fn checked(length: u32, most: usize) -> io::Result<usize> {
    let too_long = || io::Error::other(format!("a message has {length} bytes, and the most is {most}"));
    Some(length as usize).filter(|&length| length <= most).ok_or_else(too_long)
}
