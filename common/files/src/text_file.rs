//! Reads the text files that people write, however their editor saved them.

use std::borrow::Cow;
use std::fs::{File, Metadata};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, anyhow, ensure};
use encoding_rs::UTF_8;
use neap_spec::units::format_size;
use serde::de::DeserializeOwned;

/// The maximum size of one kind of file, and the words of the error for a larger one.
pub struct SizeLimit {
    pub kind: &'static str,
    pub bytes: u64,
    pub remedy: &'static str,
}

const SETTINGS: SizeLimit =
    SizeLimit { kind: "a file of settings or keys", bytes: 16 << 20, remedy: "check that it is the right one" };

impl SizeLimit {
    pub fn read_bytes(&self, file: File, name: &str) -> Result<Vec<u8>> {
        self.read_at_most(self.bytes, file, name)
    }

    /// The limit is on the text as UTF-8. In UTF-16 the file takes twice as much.
    pub fn read(&self, file: File, name: &str) -> Result<String> {
        let bytes = self.read_at_most(2 * self.bytes, file, name)?;
        let text = decode(&bytes).map_err(|problem| anyhow!("{name}: {problem}"))?;
        ensure!(text.len() as u64 <= self.bytes, self.too_large(name));
        Ok(text)
    }

    /// A regular file that is too large is refused unread, and a pipe or a device once it has passed the limit.
    fn read_at_most(&self, limit: u64, file: File, name: &str) -> Result<Vec<u8>> {
        let size = file.metadata().ok().filter(Metadata::is_file).map_or(0, |metadata| metadata.len());
        ensure!(size <= limit, self.too_large(name));
        let mut bytes = Vec::with_capacity(size as usize);
        file.take(limit + 1).read_to_end(&mut bytes).with_context(|| format!("cannot read {name}"))?;
        ensure!(bytes.len() as u64 <= limit, self.too_large(name));
        Ok(bytes)
    }

    fn too_large(&self, name: &str) -> anyhow::Error {
        anyhow!("{name} is too large: {} may take {}; {}", self.kind, format_size(self.bytes), self.remedy)
    }
}

pub fn open(path: &Path) -> Result<File> {
    File::open(path).with_context(|| format!("cannot read {}", path.display()))
}

/// Reads a file of settings or keys.
pub fn read(path: &Path) -> Result<String> {
    SETTINGS.read(open(path)?, &path.display().to_string())
}

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    SETTINGS.read_bytes(open(path)?, &path.display().to_string())
}

pub fn read_toml<T: DeserializeOwned>(path: &Path) -> Result<T> {
    toml::from_str(&read(path)?).with_context(|| format!("{} is not valid", path.display()))
}

/// Reads a TOML file that holds a secret. An error gives only the line's number, where the parser would quote it.
pub fn read_secret_toml<T: DeserializeOwned>(path: &Path, remedy: &str) -> Result<T> {
    let text = decode(&read_bytes(path)?).map_err(|_| anyhow!("{} is not text in UTF-8; {remedy}", path.display()))?;
    toml::from_str(&text).map_err(|error| {
        let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start).min(text.len())];
        let line = 1 + before.iter().filter(|&&byte| byte == b'\n').count();
        anyhow!("{} is not valid, at line {line}; {remedy}", path.display())
    })
}

/// Decodes UTF-8, or UTF-16 with a byte order mark. Line ends become `\n`.
pub fn decode(bytes: &[u8]) -> Result<String, String> {
    Ok(to_utf8(bytes)?.replace("\r\n", "\n").replace('\r', "\n"))
}

pub(crate) fn to_utf8(bytes: &[u8]) -> Result<Cow<'_, str>, String> {
    let (text, encoding, is_malformed) = UTF_8.decode(bytes);
    if is_malformed {
        let line = 1 + text.lines().take_while(|line| !line.contains(char::REPLACEMENT_CHARACTER)).count();
        return Err(format!("line {line}: this is not {}; save the file as UTF-8", encoding.name()));
    }
    Ok(text)
}

#[cfg(test)]
mod tests {
    use std::io::{Seek, Write};

    use super::{SizeLimit, decode};

    #[test]
    fn a_size_limit_allows_the_same_text_in_every_encoding() {
        let fits = |bytes: Vec<u8>| {
            let mut file = tempfile::tempfile().unwrap();
            file.write_all(&bytes).and_then(|()| file.rewind()).unwrap();
            SizeLimit { kind: "a test", bytes: 10, remedy: "" }.read(file, "it").is_ok()
        };
        for (text, is_short) in [("123456789", true), ("12345678901", false)] {
            let utf16 = format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
            assert_eq!([fits(text.into()), fits(utf16)], [is_short; 2], "{text}");
        }
    }

    #[test]
    fn windows_encodings_read_like_plain_text() {
        for bytes in [&b"\xef\xbb\xbfa\r\n"[..], b"\xff\xfea\0\r\0\n\0", b"\xfe\xff\0a\0\n", b"a\r"] {
            assert_eq!(decode(bytes).unwrap(), "a\n");
        }
    }

    #[test]
    fn malformed_text_is_refused_at_its_line() {
        assert_eq!(decode(b"a\n\xe9").unwrap_err(), "line 2: this is not UTF-8; save the file as UTF-8");
        assert_eq!(decode(b"\xff\xfe\n\0a").unwrap_err(), "line 2: this is not UTF-16LE; save the file as UTF-8");
    }
}
