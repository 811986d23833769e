//! Filters that select jobs to list or cancel.

use std::collections::BTreeSet;

use neap_spec::ids::{JobId, MAX_NAME_LENGTH};
use neap_spec::job::JobKind;
use neap_spec::states::JobState;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::JobView;

const MAX_VALUES: usize = 32;
pub const MAX_FILTER_IDS: usize = 10_000;

/// A job matches if it meets every field that is given. Within a field, any one value is enough.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields)]
pub struct JobFilter {
    pub user: Vec<String>,
    pub bank: Vec<String>,
    /// An array also matches `held` and `queued` if any element waits, and `paused`, `failed` or `cancelled` if any
    /// element is in that state.
    pub state: Vec<JobState>,
    /// Job names, where `*` matches any text.
    pub name: Vec<String>,
    pub kind: Option<JobKind>,
    /// Only this array's elements.
    pub array: Option<JobId>,
    /// Only these jobs or elements. An array's own id matches nothing: see `array`.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub id: BTreeSet<JobId>,
}

impl JobFilter {
    /// Limits the filter's size, since every value is compared with every job.
    pub fn check(&self) -> Result<(), String> {
        let lists = [&self.user, &self.bank, &self.name];
        let is_long = |text: &String| text.chars().count() > 2 * MAX_NAME_LENGTH;
        if self.state.len() > MAX_VALUES || lists.iter().any(|list| list.len() > MAX_VALUES || list.iter().any(is_long))
        {
            return Err(format!(
                "a filter may list {MAX_VALUES} values, each of a name's length; give fewer, or use *"
            ));
        }
        if self.id.len() > MAX_FILTER_IDS {
            return Err(format!("a filter may list {MAX_FILTER_IDS} ids; give fewer"));
        }
        Ok(())
    }

    /// Checks the fields that are known without building the job's view.
    pub fn admits(&self, user: &str, bank: &str, name: &str) -> bool {
        any(&self.user, |each| each == user)
            && any(&self.bank, |each| each == bank)
            && any(&self.name, |pattern| matches_pattern(pattern, name))
    }

    pub fn matches(&self, job: &JobView) -> bool {
        self.admits(&job.user, &job.bank, &job.name)
            && any(&self.state, |&state| state == job.state || job.array.as_ref().is_some_and(|array| array.has(state)))
            && (self.id.is_empty() || self.id.contains(&job.id))
            && self.kind.is_none_or(|kind| kind == job.kind)
            && self.array.is_none_or(|array| job.element.is_some_and(|element| element.array == array))
    }
}

fn any<T>(values: &[T], is_met: impl Fn(&T) -> bool) -> bool {
    values.is_empty() || values.iter().any(is_met)
}

fn matches_pattern(pattern: &str, name: &str) -> bool {
    let Some((middle, end)) = pattern.rsplit_once('*') else { return pattern == name };
    let mut parts = middle.split('*');
    let rest = parts.next().and_then(|start| name.strip_prefix(start)?.strip_suffix(end));
    rest.and_then(|rest| parts.try_fold(rest, |rest, part| Some(rest.split_once(part)?.1))).is_some()
}

#[cfg(test)]
mod tests {
    use super::matches_pattern;

    #[test]
    fn a_star_stands_for_any_text() {
        for (pattern, name, is_match) in [
            ("lr", "lr", true),
            ("lr", "lr-1", false),
            ("lr*", "lr", true),
            ("*-*3", "lr-0.3", true),
            ("a*a", "a", false),
        ] {
            assert_eq!(matches_pattern(pattern, name), is_match, "{pattern} {name}");
        }
    }
}
