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
    let length = stream.read_u32().await? as usize;
    if length > MAX_LENGTH {
        return Err(io::Error::other(format!("a message has {length} bytes, and the most is {MAX_LENGTH}")));
    }
    let mut bytes = vec![0; length];
    stream.read_exact(&mut bytes).await?;
    codec::decode(&bytes).map_err(io::Error::other)
}
