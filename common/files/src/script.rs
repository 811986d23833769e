//! Scripts as editors save them.

use encoding_rs::Encoding;

use crate::text_file;

const SHELLS: [&str; 5] = ["sh", "bash", "dash", "ksh", "zsh"];

/// Gives Unix line ends. Only a script with a byte order mark is converted to UTF-8, since a shell takes any bytes.
pub fn normalise(bytes: &[u8]) -> Result<Vec<u8>, String> {
    let decoded = Encoding::for_bom(bytes).map(|_| text_file::to_utf8(bytes)).transpose()?;
    let bytes = decoded.as_deref().map_or(bytes, str::as_bytes);
    // A carriage return within a line is the script's own, as in a progress message.
    let line_end = if bytes.contains(&b'\n') { b'\n' } else { b'\r' };
    let lines = bytes.split(|&byte| byte == line_end).map(|line| line.strip_suffix(b"\r").unwrap_or(line));
    Ok(lines.collect::<Vec<_>>().join(&b'\n'))
}

pub fn names_a_shell(script: &str) -> bool {
    let first_line = script.trim_start().lines().next().and_then(|line| line.strip_prefix("#!")).unwrap_or_default();
    first_line.split([' ', '\t', '/']).any(|word| SHELLS.contains(&word))
}

#[cfg(test)]
mod tests {
    use super::normalise;

    #[test]
    fn only_the_marks_of_an_editor_are_removed() {
        for saved in [&b"\xef\xbb\xbfa\r\nb\r\n"[..], b"a\rb\r", b"\xff\xfea\0\r\0\n\0b\0\n\0"] {
            assert_eq!(normalise(saved).unwrap(), b"a\nb\n");
        }
        assert_eq!(normalise(b"# caf\xe9\nprintf '1\r2'\n").unwrap(), b"# caf\xe9\nprintf '1\r2'\n");
    }
}
