//! The ways to name jobs and steps: `7`, `7_3`, `7_[1-4,9]`, `7_*`, `7.0` and `7_3.batch`.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use neap_protocol::api::JobRow;
use neap_spec::array::{Array, MAX_ELEMENTS};
use neap_spec::ids::JobId;

use crate::hostlist;

/// With more indices than this, the whole array is fetched.
const MAX_INDICES_ASKED: usize = 100;
/// In all of a command's lists together, since a few bytes can name a whole array's.
const MAX_INDICES: usize = 10 * MAX_ELEMENTS;

#[derive(Clone, Debug, PartialEq)]
pub struct Reference {
    pub job: JobId,
    /// `None` is the job, or all of an array's elements.
    pub indices: Option<BTreeSet<u32>>,
    /// A number, or a word like `batch`.
    pub step: Option<String>,
}

impl Reference {
    fn parse(text: &str) -> Option<Self> {
        let (text, step) = text.split_once('.').map_or((text, None), |(job, step)| (job, Some(step)));
        let is_step = |step: &str| ["batch", "extern", "interactive"].contains(&step) || step.parse::<u32>().is_ok();
        let (job, indices) = match text.split_once('_') {
            None => (text, None),
            Some((job, "*")) => (job, None),
            Some((job, list)) => {
                let list = list.strip_prefix('[').and_then(|list| list.strip_suffix(']')).unwrap_or(list);
                (job, Some(list.parse::<Array>().ok()?.indices.iter().collect()))
            }
        };
        let job = JobId(job.parse().ok().filter(|&id| id > 0)?);
        step.is_none_or(is_step).then(|| Self { job, indices, step: step.map(str::to_owned) })
    }

    pub fn matches(&self, job: &JobRow) -> bool {
        match (&self.indices, job.element) {
            (None, element) => job.id == self.job || element.is_some_and(|element| element.array == self.job),
            (Some(indices), Some(element)) => element.array == self.job && indices.contains(&element.index),
            (Some(_), None) => false,
        }
    }

    /// The names that neap knows these jobs by.
    pub fn names(&self) -> Vec<String> {
        match &self.indices {
            None => vec![self.job.to_string()],
            Some(indices) => indices.iter().map(|index| format!("{}_{index}", self.job)).collect(),
        }
    }
}

/// A list of references, indexed so that thousands can be compared with thousands of jobs.
#[derive(Default)]
pub struct References(BTreeMap<JobId, Vec<Reference>>);

impl References {
    /// Reads lists whose items are separated by commas or spaces.
    pub fn parse<Text: AsRef<str>>(lists: impl IntoIterator<Item = Text>) -> Result<Self> {
        let (mut references, mut indices) = (Self::default(), 0);
        for list in lists {
            for item in hostlist::items(list.as_ref()) {
                let reference = Reference::parse(item).with_context(|| format!("Invalid job id: {item:.40}"))?;
                indices += reference.indices.as_ref().map_or(0, BTreeSet::len);
                ensure!(
                    indices <= MAX_INDICES,
                    "the ids name over {MAX_INDICES} elements; name a whole array by its id"
                );
                references.0.entry(reference.job).or_default().push(reference);
            }
        }
        Ok(references)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn iter(&self) -> impl Iterator<Item = &Reference> {
        self.0.values().flatten()
    }

    /// The references to a job or to its steps.
    pub fn to<'a>(&'a self, job: &'a JobRow) -> impl Iterator<Item = &'a Reference> {
        let ids = [job.id].into_iter().chain(job.element.map(|element| element.array));
        ids.filter_map(|id| self.0.get(&id)).flatten().filter(|reference| reference.matches(job))
    }

    /// Whether a step is named, alone or through its job. An empty list names everything.
    pub fn has_step(&self, job: &JobRow, step: &str) -> bool {
        self.is_empty() || self.to(job).any(|reference| reference.step.as_ref().is_none_or(|named| named == step))
    }

    /// What to ask the coordinator for. It may bring more jobs than are named.
    pub fn to_fetch(&self) -> Vec<String> {
        let names = |reference: &Reference| match &reference.indices {
            Some(indices) if indices.len() > MAX_INDICES_ASKED => vec![reference.job.to_string()],
            _ => reference.names(),
        };
        self.iter().flat_map(names).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn commas_inside_brackets_belong_to_the_array() {
        let references = References::parse(["9_[1,3-4%2],7.batch 8_*", "5_2.0"]).unwrap();
        assert_eq!(references.to_fetch(), ["5_2", "7", "8", "9_1", "9_3", "9_4"]);
        assert_eq!(References::parse(["9_[1-500]"]).unwrap().to_fetch(), ["9"]);
        for text in ["x", "0", "7.x", "7_", "7_[1", "7+1", "-1"] {
            assert!(References::parse([text]).is_err(), "{text}");
        }
    }

    #[test]
    fn the_elements_of_all_the_lists_count_together() {
        let error = References::parse(["1_[0-99999]"; 11]).err().unwrap();
        assert_eq!(error.to_string(), "the ids name over 1000000 elements; name a whole array by its id");
    }
}
