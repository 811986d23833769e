//! A backup's bytes: one [checksummed](crate::checksum) map of `format`, `taken_at`, `snapshot`, `archive` and
//! `checksum`, in that order. The archive may be larger than memory, so it is written and read a page at a time.

use std::fs::File;
use std::io::{self, BufReader, Read, Seek};

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use futures_util::{Stream, StreamExt, stream};
use neap_protocol::codec::{self, DecodeError};
use neap_spec::text::OsText;
use neap_spec::units::Time;
use serde::de::DeserializeOwned;

use crate::checksum::{Checksum, Unreadable};
use crate::journal::StoredSnapshot;

const FORMAT: u32 = 1;
const FIELDS: u32 = 5;
const NOT_WHOLE: &str =
    "it is not a whole backup; give a file just as `neap backup` wrote it, not compressed, cut short or edited";
const IN_MEMORY: &str = "memory takes every write";

/// Streams a backup. `pages` has `count` items, of which an empty one stands for a page that has expired since they
/// were counted.
pub fn write<E>(
    snapshot: Bytes,
    count: u32,
    pages: impl Stream<Item = Result<Bytes, E>>,
) -> impl Stream<Item = Result<Bytes, E>> {
    let (mut before, mut between) = (Vec::new(), codec::encode(&"archive"));
    rmp::encode::write_map_len(&mut before, FIELDS).expect(IN_MEMORY);
    before.extend([codec::encode(&"format"), codec::encode(&FORMAT)].concat());
    before.extend([codec::encode(&"taken_at"), codec::encode(&Time::now()), codec::encode(&"snapshot")].concat());
    rmp::encode::write_bin_len(&mut before, snapshot.len() as u32).expect(IN_MEMORY);
    rmp::encode::write_array_len(&mut between, count).expect(IN_MEMORY);
    let framed = |page: Bytes| {
        let mut bytes = Vec::new();
        rmp::encode::write_bin(&mut bytes, &page).expect(IN_MEMORY);
        Bytes::from(bytes)
    };
    let mut after = [codec::encode(&"checksum"), codec::encode(&Checksum::default())].concat();
    after.truncate(after.len() - size_of::<u32>());

    let body = stream::iter([before.into(), snapshot, between.into()].map(Ok))
        .chain(pages.map(move |page| page.map(framed)))
        .chain(stream::iter([Ok(after.into())]));
    let mut sum = crc32fast::Hasher::new();
    body.map(Some).chain(stream::iter([None])).map(move |piece| match piece {
        Some(piece) => piece.inspect(|bytes| sum.update(bytes)),
        None => Ok(sum.clone().finalize().to_be_bytes().to_vec().into()),
    })
}

/// A backup file whose checksum is right, and which has been read up to its archive.
pub struct Backup {
    pub taken_at: Time,
    pub(super) snapshot: Vec<u8>,
    pub(super) pages: Pages,
}

impl Backup {
    /// Reads the file through once, so that nothing is restored from one that turns out to be damaged.
    pub fn open(mut file: File) -> Result<Self> {
        if !file.metadata()?.is_file() {
            file = spooled(file)?;
        }
        ensure!(has_valid_checksum(&mut file)?, NOT_WHOLE);
        file.rewind()?;
        let whole = |backup: Self| StoredSnapshot::check(&backup.snapshot).map(|()| backup);
        Self::read_head(BufReader::new(file)).and_then(whole).map_err(|problem| match problem {
            Unreadable::Damaged => anyhow!(NOT_WHOLE),
            unsupported => unsupported.into(),
        })
    }

    fn read_head(mut file: BufReader<File>) -> Result<Self, Unreadable> {
        rmp::decode::read_map_len(&mut file).map_err(|_| Unreadable::Damaged)?;
        let found = field(&mut file, "format")?;
        if found > FORMAT {
            return Err(DecodeError::Newer { found, known: FORMAT }.into());
        }
        let (taken_at, OsText(snapshot)) = (field(&mut file, "taken_at")?, field(&mut file, "snapshot")?);
        expect_key(&mut file, "archive")?;
        let left = rmp::decode::read_array_len(&mut file).map_err(|_| Unreadable::Damaged)?;
        Ok(Self { taken_at, snapshot, pages: Pages { file, left } })
    }
}

pub(super) struct Pages {
    file: BufReader<File>,
    left: u32,
}

impl Iterator for Pages {
    type Item = Result<Bytes>;

    fn next(&mut self) -> Option<Self::Item> {
        self.left = self.left.checked_sub(1)?;
        let page = rmp_serde::from_read(&mut self.file).context("cannot read the backup's archive");
        Some(page.map(|OsText(page)| page.into()))
    }
}

fn expect_key(file: &mut impl Read, key: &str) -> Result<(), Unreadable> {
    rmp_serde::from_read(file).ok().filter(|found: &String| found == key).map(drop).ok_or(Unreadable::Damaged)
}

fn field<T: DeserializeOwned>(file: &mut impl Read, key: &str) -> Result<T, Unreadable> {
    expect_key(file, key)?;
    rmp_serde::from_read(file).map_err(|error| DecodeError::from(error).into())
}

fn has_valid_checksum(file: &mut File) -> io::Result<bool> {
    let Some(mut left @ 1..) = file.metadata()?.len().checked_sub(size_of::<u32>() as u64) else { return Ok(false) };
    let (mut sum, mut buffer) = (crc32fast::Hasher::new(), vec![0; 64 << 10]);
    file.rewind()?;
    while left > 0 {
        let length = left.min(buffer.len() as u64);
        let piece = &mut buffer[..length as usize];
        file.read_exact(piece)?;
        sum.update(piece);
        left -= length;
    }
    let mut stored = [0; size_of::<u32>()];
    file.read_exact(&mut stored)?;
    Ok(sum.finalize().to_be_bytes() == stored)
}

/// Copies a pipe to a temporary file, since a backup is read twice. The start is checked first, so that an endless
/// device does not fill the disk.
fn spooled(mut pipe: File) -> Result<File> {
    let (key, mut start) = (codec::encode(&"format"), Vec::new());
    (&mut pipe).take(1 + key.len() as u64).read_to_end(&mut start)?;
    ensure!(start.get(1..) == Some(&key), NOT_WHOLE);
    let copy = |mut file: File| io::copy(&mut start.chain(pipe), &mut file).map(|_| file);
    tempfile::tempfile().and_then(copy).context("cannot copy it to a temporary file; set TMPDIR to a folder with room")
}
