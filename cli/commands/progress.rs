//! Tells a user who waits for a job why it is not running, and how far an array has come.

use std::io;
use std::time::{Duration, Instant};

use anyhow::Result;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use neap_protocol::api::{ArrayView, Hold, JobDetail, JobView};
use neap_spec::states::JobState;

use super::{Context, why};
use crate::print;

/// The interval between lines of progress, when there is no terminal for a bar.
const LINE_INTERVAL: Duration = Duration::from_secs(10);
/// The pause between polls of a large array, which changes constantly.
const ARRAY_POLL_INTERVAL: Duration = Duration::from_millis(100);

#[derive(Default)]
pub struct ProgressReporter {
    explained: Option<(JobState, Vec<Hold>, u32)>,
    bar: Option<ProgressBar>,
    last_line: Option<(Instant, String)>,
}

impl ProgressReporter {
    /// Prints whatever has changed since the last call.
    pub async fn report(&mut self, context: &Context, job: &JobView) {
        let waits = waits(job.state);
        let status = (job.state, job.holds.clone(), job.attempt);
        // An array can be queued for a moment between two elements, which needs no explanation.
        let has_begun = job.array.is_some() && job.started_at.is_some() && job.state != JobState::Paused;
        if waits && !has_begun && self.explained.replace(status.clone()) != Some(status) {
            say_why_it_waits(context, job).await;
        }
        if let Some(array) = job.array.as_ref().filter(|_| !waits || has_begun) {
            self.show_progress(job, array);
        }
    }

    fn show_progress(&mut self, job: &JobView, array: &ArrayView) {
        if print::supports_escape_codes(io::stderr()) {
            let bar = self.bar.get_or_insert_with(|| {
                let style = ProgressStyle::with_template("job {prefix} {bar:30} {pos}/{len} {wide_msg}");
                let bar = ProgressBar::new(array.size.into()).with_style(style.expect("it is a constant"));
                bar.with_prefix(job.label()).with_finish(ProgressFinish::Abandon)
            });
            bar.set_position(array.finished().into());
            return bar.set_message(array.to_string());
        }
        let line = format!("job {}: {} of {} finished ({array})", job.id, array.finished(), array.size);
        let is_due = |(at, last): &(Instant, String)| {
            *last != line && (at.elapsed() >= LINE_INTERVAL || job.state.is_finished())
        };
        if self.last_line.as_ref().is_none_or(is_due) {
            print::note(&line);
            self.last_line = Some((Instant::now(), line));
        }
    }

    pub async fn until_finished(mut self, context: &Context, mut detail: JobDetail) -> Result<JobView> {
        loop {
            self.report(context, &detail.job).await;
            if detail.job.state.is_finished() {
                return Ok(detail.job);
            }
            if detail.job.array.as_ref().is_some_and(|array| array.waiting > array.running) {
                tokio::time::sleep(ARRAY_POLL_INTERVAL).await;
            }
            detail = context.client.next_change(&detail).await?;
        }
    }
}

pub async fn say_why_it_waits(context: &Context, job: &JobView) {
    // The job has been accepted either way, so a failed request is ignored.
    if waits(job.state)
        && let Ok(why) = context.client.why(job.id).await
        && waits(why.state)
    {
        why::reason_lines(&why).for_each(|line| print::note(format!("job {} is {line}", job.label())));
    }
}

fn waits(state: JobState) -> bool {
    matches!(state, JobState::Held | JobState::Queued | JobState::Paused)
}
