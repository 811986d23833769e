//! Arrays: many jobs from one request, each with an index.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use crate::ids::JobId;

/// Every element is a job in the coordinator's memory, and in each snapshot.
pub const MAX_ELEMENTS: usize = 100_000;

/// The array that a job belongs to, and its index there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
pub struct Element {
    pub array: JobId,
    pub index: u32,
}

/// `7_3`, as Slurm writes it.
impl fmt::Display for Element {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}_{}", self.array, self.index)
    }
}

impl Element {
    pub fn parse(text: &str) -> Option<Self> {
        let (array, index) = text.split_once('_')?;
        Some(Self { array: JobId(array.parse().ok()?), index: index.parse().ok()? })
    }
}

/// What `--array` asks for.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Array {
    pub indices: Indices,
    /// The most elements that may be queued or running at once.
    pub at_once: Option<u32>,
}

/// A set of indices, in ascending order.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Indices(Vec<Run>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Run {
    first: u32,
    last: u32,
    step: u32,
}

impl Run {
    fn iter(self) -> impl Iterator<Item = u32> {
        (self.first..=self.last).step_by(self.step as usize)
    }

    fn parse(text: &str) -> Option<Self> {
        let number = |digits: &str| digits.trim().parse::<u32>().ok();
        let (range, step) = text.split_once(':').unwrap_or((text, "1"));
        let (first, last) = range.split_once('-').unwrap_or((range, range));
        Some(Self { first: number(first)?, last: number(last)?, step: number(step)? })
    }
}

impl Indices {
    pub fn iter(&self) -> impl Iterator<Item = u32> {
        self.0.iter().flat_map(|run| run.iter())
    }

    pub fn count(&self) -> u32 {
        self.0.iter().map(|run| (run.last - run.first) / run.step + 1).sum()
    }

    /// Returns an element's id. An array's elements have the ids that follow its own.
    pub fn job_of(&self, Element { array, index }: Element) -> Option<JobId> {
        self.iter().position(|each| each == index).map(|before| JobId(array.0 + 1 + before as u64))
    }
}

impl From<&BTreeSet<u32>> for Indices {
    fn from(indices: &BTreeSet<u32>) -> Self {
        let (mut runs, mut rest) = (Vec::new(), &indices.iter().copied().collect::<Vec<_>>()[..]);
        while let [first, others @ ..] = rest {
            let step = others.first().map_or(1, |second| second - first);
            let more = rest.windows(2).take_while(|pair| pair[1] - pair[0] == step).count();
            // `1,5` reads better than `1-5:4`.
            let more = if more == 1 && step > 1 { 0 } else { more };
            runs.push(Run { first: *first, last: rest[more], step });
            rest = &rest[more + 1..];
        }
        Self(runs)
    }
}

impl fmt::Display for Indices {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let describe = |&Run { first, last, step }: &Run| match step {
            _ if first == last => first.to_string(),
            1 => format!("{first}-{last}"),
            _ => format!("{first}-{last}:{step}"),
        };
        formatter.write_str(&self.0.iter().map(describe).collect::<Vec<_>>().join(","))
    }
}

impl fmt::Display for Array {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}{}", self.indices, self.at_once.map(|most| format!("%{most}")).unwrap_or_default())
    }
}

impl FromStr for Array {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid =
            |part: &str| format!("{part:?} does not fit an array; write it like 1-100, 1,4,9, 0-90:10 or 1-100%8");
        let (list, at_once) = text.split_once('%').map_or((text, None), |(list, most)| (list, Some(most)));
        let at_once = at_once.map(|most| most.trim().parse().map_err(|_| invalid(most))).transpose()?;
        if at_once == Some(0) {
            return Err("%0 would never let an element run; raise it, or leave it out".to_owned());
        }
        let mut indices = BTreeSet::new();
        for part in list.split(',') {
            let run = Run::parse(part).filter(|run| run.step > 0).ok_or_else(|| invalid(part))?;
            if run.last < run.first {
                return Err(format!("the range {:?} runs backwards; put the lower index first", part.trim()));
            }
            for index in run.iter() {
                if !indices.insert(index) {
                    return Err(format!("the index {index} is in the array twice; remove one"));
                }
                if indices.len() > MAX_ELEMENTS {
                    return Err(format!("an array may have {MAX_ELEMENTS} elements; split it into several"));
                }
            }
        }
        Ok(Self { indices: (&indices).into(), at_once })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lists_ranges_and_steps_are_read_and_written_back() {
        for (text, written, count) in [
            ("1-1000%8", "1-1000%8", 1000),
            ("9, 1,4", "1,4,9", 3),
            ("0-95:10,200", "0-90:10,200", 11),
            ("4294967294-4294967295", "4294967294-4294967295", 2),
        ] {
            let array: Array = text.parse().unwrap();
            assert_eq!((array.to_string(), array.indices.count()), (written.to_owned(), count));
            assert_eq!(written.parse(), Ok(array));
        }
    }

    #[test]
    fn a_bad_array_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "write it like"),
            ("5-1", "backwards"),
            ("1-3,2", "2 is in the array twice"),
            ("1-9:0", "write it like"),
            ("1-9%0", "never"),
            ("-1", "write it like"),
            ("0-4294967295", "100000 elements"),
        ] {
            assert!(text.parse::<Array>().unwrap_err().contains(cause), "{text}");
        }
    }
}
