//! Slurm's lists of hosts, such as `gpu-[08-11,14],head`.

use std::fmt::Write;

use anyhow::{Context, Result, bail, ensure};

/// The most hosts that a list may name. It is also Slurm's limit for one range.
const MAX_HOSTS: usize = 65_536;
/// The longest name that DNS allows.
const MAX_NAME_LENGTH: usize = 255;

/// Splits a list of hosts or jobs at the commas and white space that are outside brackets.
pub fn items(list: &str) -> impl Iterator<Item = &str> {
    let mut is_in_brackets = false;
    let is_separator = move |letter: char| {
        is_in_brackets = letter == '[' || is_in_brackets && letter != ']';
        !is_in_brackets && (letter == ',' || letter.is_whitespace())
    };
    list.split(is_separator).filter(|item| !item.is_empty())
}

/// Returns each host of a list, in order.
pub fn expand(list: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for item in items(list) {
        let names = expand_item(item, MAX_HOSTS - hosts.len());
        hosts.extend(names.with_context(|| format!("Invalid hostlist {item:.60}"))?);
    }
    Ok(hosts)
}

/// Expands an item such as `rack[1-2]-gpu[0-3]` into at most `room` names.
fn expand_item(mut item: &str, room: usize) -> Result<Vec<String>> {
    let mut names = vec![String::new()];
    while !item.is_empty() {
        let (text, rest) = item.split_at(item.find('[').unwrap_or(item.len()));
        ensure!(!text.contains(']'), "a ] has no [");
        let (endings, rest) = match rest.strip_prefix('[') {
            Some(rest) => {
                let (ranges, rest) = rest.split_once(']').context("a [ has no ]")?;
                (numbers(ranges)?, rest)
            }
            None => (vec![String::new()], rest),
        };
        ensure!(names.len().saturating_mul(endings.len()) <= room, "a list may have {MAX_HOSTS} hosts at most");
        let longest = |texts: &[String]| texts.iter().map(String::len).max().unwrap_or(0);
        let length = longest(&names) + text.len() + longest(&endings);
        ensure!(length <= MAX_NAME_LENGTH, "a name may have {MAX_NAME_LENGTH} bytes at most; shorten it");
        names = names.iter().flat_map(|name| endings.iter().map(move |end| format!("{name}{text}{end}"))).collect();
        item = rest;
    }
    Ok(names)
}

/// Expands `08-11,14`. Each number is as wide as the start of its range.
fn numbers(ranges: &str) -> Result<Vec<String>> {
    let mut numbers = Vec::new();
    for range in ranges.split(',').map(str::trim) {
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        let (Some(low), Some(high)) = (number(first), number(last)) else {
            bail!("write numbers or ranges between the brackets, like [1-4,7]");
        };
        ensure!(low <= high, "the range {range} runs backwards");
        ensure!(high - low < (MAX_HOSTS - numbers.len()) as u64, "a list may have {MAX_HOSTS} hosts at most");
        numbers.extend((low..=high).map(|number| format!("{number:0width$}", width = first.len())));
    }
    Ok(numbers)
}

fn number(digits: &str) -> Option<u64> {
    digits.parse().ok().filter(|_| digits.len() < 19 && digits.bytes().all(|byte| byte.is_ascii_digit()))
}

/// Splits a name into its prefix and its final number, which is empty if it has none.
fn split_number(name: &str) -> (&str, &str) {
    let (prefix, digits) = name.split_at(name.trim_end_matches(|letter: char| letter.is_ascii_digit()).len());
    if number(digits).is_some() { (prefix, digits) } else { (name, "") }
}

/// Writes hosts as a list that expands to the same hosts in the same order.
pub fn compress<Name: AsRef<str>>(hosts: impl IntoIterator<Item = Name>) -> String {
    let hosts: Vec<Name> = hosts.into_iter().collect();
    let hosts: Vec<_> = hosts.iter().map(|host| split_number(host.as_ref())).collect();
    let groups = hosts.chunk_by(|one, next| one.0 == next.0 && !one.1.is_empty() && !next.1.is_empty());
    let items = groups.map(|group| match group {
        [(prefix, digits)] => format!("{prefix}{digits}"),
        _ => format!("{}[{}]", group[0].0, ranges(group.iter().map(|&(_, digits)| digits))),
    });
    items.collect::<Vec<_>>().join(",")
}

fn ranges<'a>(numbers: impl Iterator<Item = &'a str>) -> String {
    let (mut numbers, mut text) = (numbers.peekable(), String::new());
    while let Some(first) = numbers.next() {
        let mut last = first;
        let after = |last| format!("{:0width$}", number(last).unwrap_or_default() + 1, width = first.len());
        while let Some(next) = numbers.next_if(|next| *next == after(last)) {
            last = next;
        }
        let _ = if last == first { write!(text, "{first},") } else { write!(text, "{first}-{last},") };
    }
    text.pop();
    text
}

/// A key that sorts hosts as Slurm does, with `gpu2` before `gpu10`.
pub fn sort_key(host: &str) -> (String, Option<u64>) {
    let (prefix, digits) = split_number(host);
    (prefix.to_owned(), number(digits))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_expands_and_compresses_in_order() {
        for (list, hosts) in [
            ("gpu-[08-11,14],head", "gpu-08 gpu-09 gpu-10 gpu-11 gpu-14 head"),
            ("n[3,1-2],m1,n[9-10,011]", "n3 n1 n2 m1 n9 n10 n011"),
            ("a,a,a[1,1]", "a a a1 a1"),
        ] {
            assert_eq!(expand(list).unwrap().join(" "), hosts);
            assert_eq!(compress(hosts.split(' ')), list);
        }
        assert_eq!(expand("r[1-2]g[0,1].ib\nx").unwrap(), ["r1g0.ib", "r1g1.ib", "r2g0.ib", "r2g1.ib", "x"]);
    }

    #[test]
    fn a_malformed_or_huge_list_is_refused() {
        for list in ["n[1", "n1]", "n[]", "n[2-1]", "n[a]", "n[0-99999999999]", "a[1-999]b[1-999]", "n[1-65536],m"] {
            assert!(expand(list).is_err(), "{list}");
        }
    }

    #[test]
    fn every_name_is_checked_for_its_length() {
        let prefix = "a".repeat(250);
        assert_eq!(expand(&format!("{prefix}[1,10000]")).unwrap()[1].len(), 255);
        for ending in ["[1,100000]", "[1,10000]b"] {
            let error = expand(&format!("{prefix}{ending}")).unwrap_err();
            assert!(format!("{error:#}").contains("255 bytes at most"), "{ending}");
        }
    }
}
