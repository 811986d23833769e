//! Reads the text files that people write, however their editor saved them.

use std::fs::File;
use std::io::{Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use neap_spec::units::format_size;
use serde::de::DeserializeOwned;

/// How large one kind of file may be. In UTF-16 it may take twice that.
pub struct SizeLimit {
    pub kind: &'static str,
    pub bytes: u64,
    pub remedy: &'static str,
}

const SETTINGS: SizeLimit =
    SizeLimit { kind: "a file of settings or keys", bytes: 16 << 20, remedy: "check that it is the right one" };

impl SizeLimit {
    /// A file that is too large is refused unread, and a pipe or a device once it has given too much.
    pub fn read_bytes(&self, mut file: File, name: &str) -> Result<Vec<u8>> {
        let unreadable = || format!("cannot read {name}");
        let mut bytes = Vec::new();
        (&file).take(2).read_to_end(&mut bytes).with_context(unreadable)?;
        let most = if matches!(bytes[..], [0xff, 0xfe] | [0xfe, 0xff]) { 2 * self.bytes } else { self.bytes };
        let size = file.metadata().ok().filter(|found| found.is_file()).map(|found| found.len());
        let unread = size.zip(file.stream_position().ok()).map_or(0, |(size, at)| size.saturating_sub(at));
        if unread <= most {
            bytes.reserve_exact(unread as usize);
            file.take(most).read_to_end(&mut bytes).with_context(unreadable)?;
        }
        let Self { kind, remedy, .. } = self;
        ensure!(
            unread.max(bytes.len() as u64) <= most,
            "{name} is too large: {kind} may take {}; {remedy}",
            format_size(most)
        );
        Ok(bytes)
    }

    pub fn read(&self, file: File, name: &str) -> Result<String> {
        decode(&self.read_bytes(file, name)?).map_err(|problem| anyhow!("{name}: {problem}"))
    }
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

/// For settings and keys, as are the next three.
pub fn read(path: &Path) -> Result<String> {
    SETTINGS.read(open(path)?, &path.display().to_string())
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    SETTINGS.read_bytes(open(path)?, &path.display().to_string())
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    toml::from_str(&read(path)?).with_context(|| format!("{} is not valid", path.display()))
}

/// For a file with a key in it. The parser's own message would quote the line.
pub fn read_secret_toml<T: DeserializeOwned>(path: &Path, remedy: &str) -> Result<T> {
    let text = decode(&read_bytes(path)?).map_err(|_| anyhow!("{} is not text in UTF-8; {remedy}", path.display()))?;
    toml::from_str(&text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start).min(text.len())];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("{} is not valid, at line {line}; {remedy}", path.display())
    })
}

/// Accepts UTF-8, and UTF-16 with a byte order mark. Line ends become `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        [0xef, 0xbb, 0xbf, rest @ ..] | rest => String::from_utf8(rest.to_vec()).map_err(|error| {
            let line = 1 + rest[..error.utf8_error().valid_up_to()].iter().filter(|&&byte| byte == b'\n').count();
            format!("line {line}: this is not UTF-8; save the file as UTF-8")
        })?,
    };
    Ok(text.replace("\r\n", "\n").replace('\r', "\n"))
}

fn utf16(bytes: &[u8], unit: fn([u8; 2]) -> u16) -> Result<String, String> {
    let (pairs, odd_byte) = bytes.as_chunks();
    let units: Vec<u16> = pairs.iter().copied().map(unit).collect();
    let text = String::from_utf16(&units).ok().filter(|_| odd_byte.is_empty());
    text.ok_or_else(|| "this is damaged UTF-16; save the file as UTF-8".to_owned())
}

#[cfg(test)]
mod tests {
    use super::decode;

    #[test]
    fn windows_encodings_read_like_plain_text() {
        for bytes in [&b"\xef\xbb\xbfa\r\n"[..], b"\xff\xfea\0\r\0\n\0", b"\xfe\xff\0a\0\n", b"a\r"] {
            assert_eq!(decode(bytes).unwrap(), "a\n");
        }
        assert!(decode(b"a\n\xe9").unwrap_err().starts_with("line 2:"));
    }
}
