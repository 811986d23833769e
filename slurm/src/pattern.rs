//! The file names of `--output`, `--error` and `--input`, such as `%x-%j.out`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::{OsStrExt, OsStringExt};

use anyhow::{Result, bail};
use neap_spec::array::Element;
use neap_spec::ids::JobId;
use neap_spec::text::OsText;

/// What Slurm writes for the index of a job that is in no array.
const NO_INDEX: u32 = u32::MAX - 1;
const MAX_WIDTH: usize = 10;

/// The values that fill in a step's pattern.
#[derive(Clone, Copy, Default)]
pub struct Names<'a> {
    pub job: JobId,
    pub element: Option<Element>,
    pub name: &'a str,
    pub user: &'a str,
    pub restarts: u32,
    pub step: u32,
    pub node: &'a str,
    /// The node's place in the step.
    pub node_id: u32,
    pub task: u32,
}

enum Piece {
    Byte(u8),
    Field { width: usize, letter: u8 },
}

/// A pattern with a backslash has no fields, and a `%` before any other letter stands for itself.
fn pieces(pattern: &OsStr) -> Vec<Piece> {
    let (mut rest, mut pieces) = (pattern.as_bytes(), Vec::new());
    if rest.contains(&b'\\') {
        return rest.iter().filter(|&&byte| byte != b'\\').map(|&byte| Piece::Byte(byte)).collect();
    }
    while let [byte, after @ ..] = rest {
        let digits = if *byte == b'%' { after.iter().take_while(|byte| byte.is_ascii_digit()).count() } else { 0 };
        let width =
            after[..digits].iter().fold(0, |width, digit| (width * 10 + usize::from(digit - b'0')).min(MAX_WIDTH));
        let (piece, length) = match (byte, after.get(digits)) {
            (b'%', Some(b'%')) if digits == 0 => (Piece::Byte(b'%'), 1),
            (b'%', Some(&letter)) if b"AabJjNnrstux".contains(&letter) => (Piece::Field { width, letter }, digits + 1),
            _ => (Piece::Byte(*byte), 0),
        };
        pieces.push(piece);
        rest = &after[length..];
    }
    pieces
}

/// Whether the pattern names a file for each task or node.
pub fn is_per_task(pattern: &OsStr) -> bool {
    pieces(pattern).iter().any(|piece| matches!(piece, Piece::Field { letter: b't' | b'n' | b'N', .. }))
}

pub fn expand(pattern: &OsStr, names: &Names) -> OsString {
    // A job's name is any text, and must not lead to another folder.
    let as_file_name = |text: &str| if text == ".." { "__".to_owned() } else { text.replace('/', "_") };
    let index = names.element.map_or(NO_INDEX, |element| element.index);
    let bytes = pieces(pattern).into_iter().flat_map(|piece| match piece {
        Piece::Byte(byte) => vec![byte],
        Piece::Field { width, letter } => {
            let padded = |number: u64| format!("{number:0width$}");
            let text = match letter {
                b'A' => padded(names.element.map_or(names.job, |element| element.array).0),
                b'a' => padded(index.into()),
                b'b' => padded((index % 10).into()),
                b'J' => format!("{}.{}", padded(names.job.0), names.step),
                b'j' => padded(names.job.0),
                b'N' => names.node.to_owned(),
                b'n' => padded(names.node_id.into()),
                b'r' => padded(names.restarts.into()),
                b's' => padded(names.step.into()),
                b't' => padded(names.task.into()),
                b'u' => as_file_name(names.user),
                _ => as_file_name(names.name),
            };
            text.into_bytes()
        }
    });
    OsString::from_vec(bytes.collect())
}

/// Translates a batch script's pattern into neap's own, which the node fills in.
pub fn for_script(pattern: &OsStr, is_array: bool) -> Result<OsText> {
    let mut own = Vec::new();
    for piece in pieces(pattern) {
        match piece {
            Piece::Byte(b'%') => own.extend(b"%%"),
            Piece::Byte(byte) => own.push(byte),
            Piece::Field { letter: b's', .. } => own.extend(b"batch"),
            Piece::Field { letter: b'a', .. } if !is_array => own.extend(NO_INDEX.to_string().bytes()),
            Piece::Field { letter: letter @ (b'b' | b'r'), .. } => {
                bail!("a script's file cannot be named by %{}; use %a, or --open-mode=append", char::from(letter))
            }
            Piece::Field { width: 0, letter } => own.extend([b'%', letter]),
            Piece::Field { width, letter } => own.extend(format!("%{width}{}", char::from(letter)).bytes()),
        }
    }
    Ok(OsText(own))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_field_is_filled_in() {
        let element = Some(Element { array: JobId(7), index: 13 });
        let names = Names {
            job: JobId(21),
            element,
            name: "a/b",
            user: "u",
            restarts: 1,
            step: 2,
            node: "n",
            node_id: 3,
            task: 4,
        };
        for (pattern, file) in [
            ("%x-%u-%N_%A_%3a_%b.%J.%4j", "a_b-u-n_7_013_3.21.2.0021"),
            ("%r%s%n%99t", "1230000000004"),
            ("%%j %q %5 100%", "%j %q %5 100%"),
            ("\\%j", "%j"),
        ] {
            assert_eq!(expand(pattern.as_ref(), &names), file);
        }
        assert_eq!(["a%2t", "a%j%%t"].map(|pattern| is_per_task(pattern.as_ref())), [true, false]);
    }

    #[test]
    fn a_scripts_pattern_becomes_neaps() {
        assert_eq!(for_script("%3j_%a.%s%q".as_ref(), false).unwrap().lossy(), "%3j_4294967294.batch%%q");
        assert_eq!(for_script("%A_%a".as_ref(), true).unwrap().lossy(), "%A_%a");
    }
}
