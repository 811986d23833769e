//! The arguments of `usage` and `replay`.

use std::path::PathBuf;

use clap::ValueEnum;
use jiff::civil::Date;
use neap_spec::job::ReplicaRange;

use super::times::parse_day;
use crate::simulation::Simulation;

#[derive(clap::Args)]
pub struct UsageOptions {
    /// How to group the rows
    #[arg(long, value_name = "WHAT", value_delimiter = ',', default_value = "user,bank", ignore_case = true)]
    pub by: Vec<Grouping>,
    /// Print a row for each period, in UTC [default: one row for the whole time]
    #[arg(long, ignore_case = true)]
    pub period: Option<Period>,
    /// The first day: a date like 2026-03-01, or an age like 30d [default: the start of the records]
    #[arg(long, value_name = "DAY", value_parser = parse_day)]
    pub since: Option<Date>,
    /// The last day [default: today]
    #[arg(long, value_name = "DAY", value_parser = parse_day)]
    pub until: Option<Date>,
    /// Only this user
    #[arg(long)]
    pub user: Option<String>,
    /// Only this bank, and those below it
    #[arg(long)]
    pub bank: Option<String>,
    /// Print CSV
    #[arg(long, conflicts_with = "json")]
    pub csv: bool,
    /// Print the finished training jobs instead, as a trace for `neap replay`
    #[arg(long, conflicts_with_all = ["json", "by", "period"])]
    pub trace: bool,
    /// Print the requests and tokens of each model and caller instead. --user is then the caller or the owner
    #[arg(long, conflicts_with_all = ["trace", "by", "bank"])]
    pub models: bool,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Grouping {
    User,
    Bank,
    Cluster,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Period {
    Day,
    Week,
    Month,
    Year,
}

#[derive(clap::Args)]
pub struct ReplayOptions {
    /// CSV with the columns submit, duration and gpus, or the output of `sacct --parsable2`; `-` reads standard input
    pub trace: PathBuf,
    /// Simulated hardware: nodes=2,gpus=8[,cores=64][,memory=512G][,model=H100][,label=ib]. Repeat it for a mixed
    /// cluster
    #[arg(long, value_name = "SPEC", required = true)]
    pub simulate: Vec<Simulation>,
    /// A policy to try. Repeat it to compare several; `default` is the built-in one [default: default]
    #[arg(long, value_name = "FILE")]
    pub policy: Vec<PathBuf>,
    /// Add an inference job with this range of one-GPU replicas
    #[arg(long, value_name = "MIN:MAX", value_parser = parse_range)]
    pub serve: Option<ReplicaRange>,
    /// Average over this many copies of the trace, and show their range. In all but the first, which --jobs-out and
    /// --plot show, each submission is delayed by up to a minute
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u64).range(1..=1000))]
    pub copies: u64,
    /// Write id,submit,start,end,gpus for each job that ran. Needs a single policy
    #[arg(long, value_name = "FILE")]
    pub jobs_out: Option<PathBuf>,
    /// Draw the GPUs in use and the queue over time
    #[arg(long, value_name = "FILE.svg")]
    pub plot: Option<PathBuf>,
}

fn parse_range(text: &str) -> Result<ReplicaRange, String> {
    let ends = text.split_once(':').and_then(|(min, max)| min.trim().parse().ok().zip(max.trim().parse().ok()));
    match ends {
        Some((min, max)) if min <= max && max > 0 => Ok(ReplicaRange { min, max }),
        _ => Err("give two whole numbers, like 0:64; MAX must be at least MIN, and at least 1".to_owned()),
    }
}
