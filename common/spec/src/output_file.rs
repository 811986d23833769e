//! The patterns of `--output`, `--error` and `--input`.

use crate::array::Element;
use crate::ids::JobId;
use crate::text::OsText;

/// The values that fill in a pattern.
#[derive(Default)]
pub struct Names<'a> {
    pub job: JobId,
    pub element: Option<Element>,
    pub name: &'a str,
    pub user: &'a str,
    pub node: &'a str,
    /// The rank, or the replica's number.
    pub rank: u32,
}

pub fn check(pattern: &OsText) -> Result<(), String> {
    if pattern.0.is_empty() || pattern.0.ends_with(b"/") {
        return Err(format!("{:?} names no file; write it like logs/%j.out", pattern.lossy()));
    }
    expand(pattern, &Names::default()).map(drop)
}

pub fn expand(pattern: &OsText, names: &Names) -> Result<OsText, String> {
    // A job's name is any text, and must not lead to another folder.
    let as_file_name = |text: &str| if text == ".." { "__".to_owned() } else { text.replace('/', "_") };
    let (mut path, mut bytes) = (Vec::new(), pattern.0.iter().copied().peekable());
    while let Some(byte) = bytes.next() {
        if byte != b'%' {
            path.push(byte);
            continue;
        }
        let digits = std::iter::from_fn(|| bytes.next_if(u8::is_ascii_digit));
        let width = digits.fold(0, |width, digit| (width * 10 + usize::from(digit - b'0')).min(10));
        let padded = |number: u64| format!("{number:0width$}");
        let text = match bytes.next() {
            Some(b'%') => "%".to_owned(),
            Some(b'j' | b'J') => padded(names.job.0),
            Some(b'A') => padded(names.element.map_or(names.job, |element| element.array).0),
            Some(b'a') => padded(names.element.map_or(0, |element| element.index).into()),
            Some(b'r' | b'n' | b't') => padded(names.rank.into()),
            // The step, which a job's own command is not.
            Some(b's') => padded(0),
            Some(b'x') => as_file_name(names.name),
            Some(b'u') => as_file_name(names.user),
            Some(b'N') => names.node.to_owned(),
            _ => {
                return Err(format!(
                    "{:?} has a % that stands for nothing; use %j (job), %A (array), %a (index), %x (name), %u (user), \
                     %N (node), %r (rank) or %%",
                    pattern.lossy()
                ));
            }
        };
        path.extend(text.bytes());
    }
    Ok(OsText(path))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_letter_is_filled_in_and_a_name_stays_one_file_name() {
        let element = Some(Element { array: JobId(7), index: 3 });
        let names = Names { job: JobId(10), element, name: "../%j", user: "..", node: "n1", rank: 2 };
        let path = expand(&"%u/%x/%A_%03a-%j-%N.%r%%".into(), &names).unwrap();
        assert_eq!(path.lossy(), "__/.._%j/7_003-10-n1.2%");
        for pattern in ["", "logs/", "%q", "100%"] {
            assert!(check(&pattern.into()).is_err(), "{pattern}");
        }
    }
}
