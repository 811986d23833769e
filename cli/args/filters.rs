//! The flags that filter jobs, for `jobs` and `cancel`.

use std::num::NonZeroUsize;

use clap::Args;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use neap_protocol::api::JobFilter;
use neap_spec::ids::JobId;
use neap_spec::states::JobState;

use super::not_empty;

#[derive(Args)]
pub struct FilterFlags {
    /// Only these users' jobs
    #[arg(short, long, value_name = "USER,...", value_delimiter = ',', value_parser = not_empty())]
    user: Vec<String>,
    /// Only your own jobs
    #[arg(long, conflicts_with = "user")]
    pub me: bool,
    /// Only jobs in these banks
    #[arg(short, long, value_name = "BANK,...", value_delimiter = ',', value_parser = not_empty())]
    bank: Vec<String>,
    /// Only jobs in these states
    #[arg(short, long, value_name = "STATE,...", value_delimiter = ',', value_parser = state())]
    state: Vec<JobState>,
    /// Only jobs with these names, where * matches any text
    #[arg(short, long, value_name = "NAME,...", value_delimiter = ',', value_parser = not_empty())]
    name: Vec<String>,
    /// Only this array's elements
    #[arg(long, value_name = "ID")]
    array: Option<u64>,
}

fn state() -> impl TypedValueParser<Value = JobState> {
    PossibleValuesParser::new(JobState::ALL.map(JobState::word)).try_map(|word| word.parse::<JobState>())
}

impl From<FilterFlags> for JobFilter {
    fn from(FilterFlags { user, bank, state, name, array, .. }: FilterFlags) -> Self {
        Self { user, bank, state, name, array: array.map(JobId), ..Self::default() }
    }
}

#[derive(Args)]
pub struct ListOptions {
    /// Include finished jobs
    #[arg(short, long)]
    pub all: bool,
    #[command(flatten)]
    pub filter: FilterFlags,
    /// List each element of an array on its own line, as --json always does
    #[arg(short, long)]
    pub each: bool,
    /// Only the newest N jobs
    #[arg(long, value_name = "N")]
    pub last: Option<NonZeroUsize>,
    /// List the jobs whose GPUs have done nothing for a while, and for how long
    #[arg(long, conflicts_with_all = ["all", "last", "watch"])]
    pub idle: bool,
    /// Keep the list up to date, until Ctrl-C
    #[arg(short, long)]
    pub watch: bool,
}
