//! `neap replay`: its files and its progress bar.

mod tables;

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use neap_import::sheet;
use neap_import::trace::{self, Trace};
use neap_policy::{Bound, Limit, Policy};
use neap_replay::{Replay, ReplayedJob, Report, Setup};
use rayon::iter::{IntoParallelIterator, ParallelIterator};

use crate::args::ReplayOptions;
use crate::{files, print, simulation};

const BUILT_IN_POLICY: &str = "default";

pub fn run(options: &ReplayOptions, json: bool) -> Result<()> {
    ensure!(
        options.jobs_out.is_none() || options.policy.len() <= 1,
        "--jobs-out holds the jobs of one policy; run `neap replay` once for each"
    );
    let nodes = simulation::hardware(&options.simulate)?;
    let trace = trace::parse(&files::read_text(&options.trace, &trace::SIZE_LIMIT)?)
        .map_err(|problems| print::refusal(&options.trace, &problems, "nothing was replayed"))?;
    trace.notes.iter().for_each(print::note);
    let built_in = [PathBuf::from(BUILT_IN_POLICY)];
    let paths = if options.policy.is_empty() { &built_in } else { &options.policy[..] };
    let policies = paths.iter().map(|path| read_policy(path)).collect::<Result<Vec<_>>>()?;
    let names: Vec<String> = paths.iter().map(|path| path.display().to_string()).collect();
    // Open the outputs first, so that a wrong path fails before the long replay.
    let open = |path| Output::open(path, options);
    let (jobs_out, plot) =
        (options.jobs_out.as_deref().map(open).transpose()?, options.plot.as_deref().map(open).transpose()?);

    let setups: Vec<Setup> =
        policies.iter().map(|policy| Setup { nodes: &nodes, policy, serve: options.serve }).collect();
    let (replays, reports) = play(&trace, &names, &setups, options.copies)?;
    let named: Vec<(&str, &Replay)> = names.iter().map(String::as_str).zip(&replays).collect();
    jobs_out.map(|output| output.write(&jobs_sheet(&trace, &replays[0]))).transpose()?;
    plot.map(|output| output.write(&neap_replay::plot(&named))).transpose()?;

    match (json, &reports[..]) {
        (true, [report]) => print::json(report),
        (true, _) => print::json(&reports),
        (false, _) => tables::print(nodes.len() as u64, &replays[0], &reports),
    }
}

fn read_policy(path: &Path) -> Result<Policy> {
    let mut policy = match path == Path::new(BUILT_IN_POLICY) {
        true => Policy::default(),
        false => Policy::parse(&files::read_text(path, &Policy::SIZE_LIMIT)?)
            .map_err(|problems| print::refusal(path, &problems, "nothing was replayed"))?,
    };
    // The built-in limit guards against runaway submission loops. In a trace without users, all jobs would count as one
    // user's and reach it.
    policy.defaults.entry(Limit::ActiveJobs).or_insert(Bound::Unlimited);
    Ok(policy)
}

/// Replays each copy of the trace under each policy, on every core, with a progress bar if there is a terminal. Returns
/// each policy's replay of the trace itself, and its report.
fn play<'a>(
    trace: &'a Trace,
    names: &[String],
    setups: &[Setup],
    copies: u64,
) -> Result<(Vec<Replay<'a>>, Vec<Report>)> {
    let style = ProgressStyle::with_template("{wide_bar} {human_pos}/{human_len} jobs, {eta} left")?;
    let bar = ProgressBar::new(trace.jobs.len() as u64 * setups.len() as u64 * copies);
    let bar = bar.with_style(style).with_finish(ProgressFinish::AndClear);
    let play_one = |(policy, copy): (usize, u64)| {
        let (name, setup, mut shown) = (&names[policy], &setups[policy], 0);
        let progress = |done: u64| bar.inc(done - std::mem::replace(&mut shown, done));
        let refused = |problem| anyhow!("under the policy {name}, {problem}");
        if copy == 0 {
            let replay = neap_replay::replay(&trace.jobs, setup, progress).map_err(refused)?;
            return Ok((replay.report(name, &trace.left_out), Some(replay)));
        }
        let jobs = neap_replay::jittered(&trace.jobs, copy);
        Ok((neap_replay::replay(&jobs, setup, progress).map_err(refused)?.report(name, &trace.left_out), None))
    };
    let runs: Vec<(usize, u64)> =
        (0..setups.len()).flat_map(|policy| (0..copies).map(move |copy| (policy, copy))).collect();
    let played: Vec<(Report, Option<Replay>)> = runs.into_par_iter().map(play_one).collect::<Result<_>>()?;
    let (reports, replays): (Vec<_>, Vec<_>) = played.into_iter().unzip();
    let mut reports = reports.into_iter();
    let average = || Some(reports.next()?.averaged_with(&Vec::from_iter(reports.by_ref().take(copies as usize - 1))));
    Ok((replays.into_iter().flatten().collect(), std::iter::from_fn(average).collect()))
}

/// Returns the CSV for `--jobs-out`. Times are the trace's own seconds, or count from its first submission if it has
/// dates.
fn jobs_sheet(trace: &Trace, replay: &Replay) -> String {
    let origin = trace.jobs.first().filter(|_| !trace.has_dates).map_or(0, |job| job.submit);
    let row = |played: &ReplayedJob| {
        let run = played.run.as_ref().ok()?;
        let times = [played.submit, run.start, run.end].map(|time| (origin + time).to_string());
        Some([played.job.id.clone()].into_iter().chain(times).chain([played.gpus.to_string()]).collect())
    };
    sheet::write(&["id", "submit", "start", "end", "gpus"], replay.jobs.iter().filter_map(row))
}

/// An output file that is opened early, and truncated only when the result is ready.
struct Output<'a>(&'a Path, File);

impl<'a> Output<'a> {
    fn open(path: &'a Path, options: &ReplayOptions) -> Result<Self> {
        let is_same = |input: &PathBuf| input.canonicalize().is_ok_and(|input| path.canonicalize().ok() == Some(input));
        let is_input = path.is_file() && options.policy.iter().chain([&options.trace]).any(is_same);
        ensure!(!is_input, "{} is one of the replay's inputs; write to another file", path.display());
        let file = File::options().write(true).create(true).truncate(false).open(path);
        Ok(Self(path, file.with_context(|| format!("cannot write {}", path.display()))?))
    }

    fn write(self, text: &str) -> Result<()> {
        let Self(path, mut file) = self;
        // A pipe cannot be truncated.
        let emptied = if path.is_file() { file.set_len(0) } else { Ok(()) };
        emptied
            .and_then(|()| file.write_all(text.as_bytes()))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}
