//! Fetching jobs, and folding an array's waiting elements into one line as Slurm does.

use std::collections::BTreeMap;
use std::collections::btree_map::Entry;
use std::fmt::{self, Write};
use std::io::Write as _;
use std::process::ExitCode;
use std::sync::Arc;

use anyhow::{Context, Result};
use neap_client::{Client, query};
use neap_protocol::api::{JobBatch, JobRow, Particulars, SharedRequest};
use neap_spec::ids::{JobId, MAX_NAME_LENGTH};
use neap_spec::states::JobState;
use neap_spec::units::Time;

use super::references::References;

/// The coordinator's limits on one request.
const IDS_PER_REQUEST: usize = 1000;
const MAX_FILTER_VALUES: usize = 32;

#[derive(Clone)]
pub struct Job {
    pub row: JobRow,
    pub shared: Arc<SharedRequest>,
    /// The indices of all the elements that this one stands for, if it stands for several.
    pub folded: Vec<u32>,
    /// When a waiting job should start. See [`estimate_starts`].
    pub estimate: Option<Time>,
}

/// The error that tools take to mean that a job is long over. Some compare the whole line.
#[derive(Debug)]
pub struct UnknownJob;

impl fmt::Display for UnknownJob {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str("slurm_load_jobs error: Invalid job id specified")
    }
}

impl UnknownJob {
    /// Prints this error without the command's name, and passes any other on.
    pub fn report(outcome: Result<ExitCode>) -> Result<ExitCode> {
        match outcome {
            Err(error) if error.is::<Self>() => {
                let _ = std::io::stderr().write_all(format!("{error}\n").as_bytes());
                Ok(ExitCode::FAILURE)
            }
            outcome => outcome,
        }
    }
}

/// Which finished jobs to fetch.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Finished {
    #[default]
    None,
    /// Those that are not yet archived, like the jobs that Slurm's controller still remembers.
    Recent,
    Since(Time),
}

/// What to fetch. The users and names only save work: the caller must still compare them.
#[derive(Clone, Copy, Default)]
pub struct Selection<'a> {
    pub references: Option<&'a References>,
    pub users: &'a [String],
    pub names: &'a [String],
    pub finished: Finished,
    pub with_particulars: bool,
}

/// Returns the jobs in order of id.
pub async fn fetch(client: &Client, selection: Selection<'_>) -> Result<Vec<Job>> {
    let Selection { references, users, names, finished, with_particulars } = selection;
    let references = references.filter(|references| !references.is_empty());
    let ids: Vec<Option<String>> = match references {
        Some(references) => references.to_fetch().chunks(IDS_PER_REQUEST).map(|ids| Some(ids.join(","))).collect(),
        None => vec![None],
    };
    let filter = |values: &[String]| {
        let is_short = values.iter().all(|value| value.len() <= MAX_NAME_LENGTH && !value.contains(','));
        (is_short && (1..=MAX_FILTER_VALUES).contains(&values.len())).then(|| values.join(","))
    };
    let (mut jobs, is_in_parts) = (Vec::new(), ids.len() > 1);
    for ids in ids {
        let query = query([
            ("id", ids),
            ("user", filter(users)),
            ("name", filter(names)),
            ("recent", (finished == Finished::Recent).then(|| true.to_string())),
            ("since", if let Finished::Since(time) = finished { Some(time.rfc3339()) } else { None }),
            ("particulars", with_particulars.then(|| true.to_string())),
        ]);
        let batches: Vec<JobBatch> = client.get(&format!("/v1/job-rows?{query}")).await?;
        jobs.reserve(batches.iter().flat_map(|batch| &batch.jobs).map(|row| 1 + row.alike.len()).sum());
        for JobBatch { requests, jobs: rows } in batches {
            let rows = rows.into_iter().flat_map(JobRow::unfold);
            for row in rows.filter(|row| references.is_none_or(|named| named.to(row).next().is_some())) {
                let shared = requests.get(row.request).context("the coordinator's list has a job with no request")?;
                jobs.push(Job { row, shared: shared.clone(), folded: Vec::new(), estimate: None });
            }
        }
    }
    if is_in_parts {
        jobs.sort_by_key(|job| job.row.id);
        jobs.dedup_by_key(|job| job.row.id);
    }
    Ok(jobs)
}

/// Asks when the jobs at the front of the queue should start. neap has no estimate for the others.
pub async fn estimate_starts(client: &Client, jobs: &mut [Job]) -> Result<()> {
    for job in jobs.iter_mut().filter(|job| job.row.is_next) {
        job.estimate = client.why(job.row.id).await?.expected_start.as_deref().and_then(Time::from_rfc3339);
    }
    Ok(())
}

/// Gives archived elements their array's command and paths.
pub async fn complete_particulars(client: &Client, jobs: &mut [Job]) -> Result<()> {
    let mut arrays = BTreeMap::new();
    for row in jobs.iter_mut().map(|job| &mut job.row) {
        let (Some(element), Some(own)) = (row.element, &mut row.particulars) else { continue };
        if own.command.as_ref().is_some_and(Vec::is_empty) {
            if let Entry::Vacant(unknown) = arrays.entry(element.array) {
                unknown.insert(Particulars::new(client.job(element.array).await?, true));
            }
            let array = arrays[&element.array].clone();
            (own.command, own.directory, own.output, own.error) =
                (array.command, array.directory, array.output, array.error);
        }
    }
    Ok(())
}

/// Replaces the elements of each array that have never started with the first, which then stands for them all. Those
/// that are paused, were cancelled or ask for something else are folded apart.
pub fn fold(jobs: &mut Vec<Job>, references: &References) {
    let mut firsts: BTreeMap<JobId, Vec<usize>> = BTreeMap::new();
    let mut is_kept = vec![true; jobs.len()];
    let kind = |job: &Job| (job.row.state.is_finished(), job.row.state == JobState::Paused);
    for at in 0..jobs.len() {
        let job = &jobs[at];
        let Some(element) = job.row.element.filter(|_| job.row.attempt == 0) else { continue };
        let firsts = firsts.entry(element.array).or_default();
        let is_alike = |first: &Job| {
            let is_asked_alike =
                || Arc::ptr_eq(&first.shared, &job.shared) || first.shared.request == job.shared.request;
            kind(first) == kind(job) && is_asked_alike()
        };
        match firsts.iter().rev().take(16).copied().find(|&first| is_alike(&jobs[first])) {
            Some(first) => {
                jobs[first].folded.push(element.index);
                is_kept[at] = false;
            }
            None => {
                firsts.push(at);
                jobs[at].folded.push(element.index);
            }
        }
    }
    let mut is_kept = is_kept.into_iter();
    jobs.retain(|_| is_kept.next() == Some(true));
    // An element that was asked for by itself keeps its own name.
    let is_named = |row: &JobRow| references.to(row).any(|each| each.indices.is_some() || each.job == row.id);
    jobs.iter_mut().filter(|job| job.folded.len() == 1 && is_named(&job.row)).for_each(|job| job.folded.clear());
}

/// Writes indices as Slurm does: with a step only if one step gives them all, and they are many.
pub fn format_indices(indices: &[u32]) -> String {
    if let [first, second, .., last] = *indices
        && let step = second.saturating_sub(first)
        && step > 1
        && indices.len() > 5
        && last.saturating_sub(first) > 10
        && indices.windows(2).all(|pair| pair[0].checked_add(step) == Some(pair[1]))
    {
        return format!("{first}-{last}:{step}");
    }
    let mut text = String::new();
    for run in indices.chunk_by(|one, next| one.checked_add(1) == Some(*next)) {
        let _ = match run {
            [first, .., last] => write!(text, "{first}-{last},"),
            _ => write!(text, "{},", run[0]),
        };
    }
    text.pop();
    text
}

#[cfg(test)]
mod tests {
    use super::format_indices;

    #[test]
    fn only_a_long_even_series_gets_a_step() {
        assert_eq!(format_indices(&[5, 7, 9, 20, 21, 22]), "5,7,9,20-22");
        assert_eq!(format_indices(&[0, 2, 4]), "0,2,4");
        assert_eq!(format_indices(&[0, 3, 6, 9, 12, 15]), "0-15:3");
    }
}
