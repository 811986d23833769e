//! What is wanted of a job, from each place that can say so: flags, a job file, and a script's `#SBATCH` lines.

pub mod file;
pub mod sbatch;
mod sbatch_amounts;
mod sbatch_values;
pub mod script;

use neap_protocol::api::{RangeRequest, ServingRequest, Submission};
use neap_spec::text::OsText;

/// One place's word. The fields beside `given` are those where a submission cannot tell silence from a default.
#[derive(Clone, Debug, Default)]
pub struct Wishes {
    /// Its `directory` may be relative.
    pub given: Submission,
    pub nice: Option<u32>,
    pub retries: Option<u32>,
    pub preemptible: Option<bool>,
    pub requeue: Option<bool>,
    pub clean_env: Option<bool>,
    /// One without a value has the caller's. The last for a name wins.
    pub env: Vec<(OsText, Option<OsText>)>,
}

macro_rules! fill_in {
    ($upper:expr, $lower:expr; $($field:ident),*) => {
        $($upper.$field = $upper.$field.take().or($lower.$field);)*
    };
}

impl Wishes {
    /// `lower` has a say only where this is silent.
    pub fn over(mut self, lower: Self) -> Self {
        fill_in!(self, lower; nice, retries, preemptible, requeue, clean_env);
        self.env.splice(..0, lower.env);
        let (own, lower) = (&mut self.given, lower.given);
        fill_in!(own, lower; name, user, bank, gpus, cores, memory_bytes, gpu_model, grace, queue, constraint);
        fill_in!(own, lower; nodes, time, array, signal, directory, output, error);
        if own.command.is_empty() {
            (own.command, own.script) = (lower.command, lower.script);
        }
        if own.after.is_empty() && own.after_any.is_empty() && own.after_failure.is_empty() {
            (own.after, own.after_any, own.after_failure) = (lower.after, lower.after_any, lower.after_failure);
        }
        own.range = range_over(own.range, lower.range);
        own.serving = serving_over(std::mem::take(&mut own.serving), lower.serving);
        self
    }

    /// With no environment yet.
    pub fn into_submission(self) -> Submission {
        Submission {
            nice: self.nice.unwrap_or(0),
            retries: self.retries.unwrap_or(0),
            preemptible: self.preemptible.unwrap_or(false),
            requeue: self.requeue.unwrap_or(false),
            ..self.given
        }
    }
}

/// Each end may be in GPUs in one place, and in replicas in the other.
fn range_over(upper: RangeRequest, lower: RangeRequest) -> RangeRequest {
    let min = if upper.min_gpu.or(upper.min_replicas).is_some() { upper } else { lower };
    let max = if upper.max_gpu.or(upper.max_replicas).is_some() { upper } else { lower };
    RangeRequest { max_gpu: max.max_gpu, max_replicas: max.max_replicas, ..min }
}

fn serving_over(mut upper: ServingRequest, lower: ServingRequest) -> ServingRequest {
    fill_in!(upper, lower; ready, startup_limit, unready_limit, drain, max_wait, public, target_concurrency, cooldown);
    fill_in!(upper, lower; expose);
    upper
}

/// The text itself, once `parse` has accepted it.
pub fn checked<T>(
    parse: impl Fn(&str) -> Result<T, String> + Clone,
) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| parse(text).map(|_| text.to_owned())
}
