//! A script's `#SBATCH` lines. Each is honoured, or named with the reason why not.

use neap_spec::array::Array;
use neap_spec::labels::parse_constraint;
use neap_spec::output_file;
use neap_spec::problem::Problem;
use neap_spec::request::flags::checked;
use neap_spec::request::{JobName, JobRequest};
use neap_spec::text::closest;

use super::sbatch_amounts::Amounts;
use super::sbatch_values::{self as values, number};
use super::script;
use crate::problems::{excerpt, problem};

const MARK: &str = "#SBATCH";
/// The options that take a value, each with its short form, or a space if it has none.
#[rustfmt::skip]
const OPTIONS: [(&str, char); 26] = [
    ("job-name", 'J'), ("account", 'A'), ("partition", 'p'), ("nodes", 'N'), ("gres", ' '), ("gpus", 'G'),
    ("gpus-per-node", ' '), ("gpus-per-task", ' '), ("cpus-per-task", 'c'), ("cpus-per-gpu", ' '), ("ntasks", 'n'),
    ("ntasks-per-node", ' '), ("mem", ' '), ("mem-per-cpu", ' '), ("mem-per-gpu", ' '), ("time", 't'), ("array", 'a'),
    ("dependency", 'd'), ("output", 'o'), ("error", 'e'), ("chdir", 'D'), ("constraint", 'C'), ("signal", ' '),
    ("nice", ' '), ("export", ' '), ("open-mode", ' '),
];

pub struct Directives {
    pub request: JobRequest,
    /// Lines that are not honoured, or not as Slurm would.
    pub remarks: Vec<Problem>,
}

pub fn has_directives(script: &str) -> bool {
    script.lines().any(|line| line.starts_with(MARK))
}

/// `overrides` has the options from flags and the job file, which decide how totals are divided among the nodes.
pub fn parse(script: &str, overrides: &JobRequest) -> Result<Directives, Vec<Problem>> {
    let (mut request, mut amounts) = (JobRequest::default(), Amounts::default());
    let (mut remarks, mut problems, mut has_begun) = (Vec::new(), Vec::new(), false);
    for (at, line) in (1..).zip(script.lines().map(str::trim)) {
        has_begun |= !line.is_empty() && !line.starts_with('#');
        let (mark, rest) = line.split_at(line.find([' ', '\t', '-']).unwrap_or(line.len()));
        if mark != MARK && !is_mistyped_directive(mark, rest) {
            continue;
        }
        if has_begun || mark != MARK {
            let cause = if has_begun { "it comes after the first command" } else { "it must start with #SBATCH" };
            remarks.push(problem(at, format!("{} is ignored, as Slurm would ignore it: {cause}", excerpt(line))));
            continue;
        }
        for option in values::words(rest).map_or_else(|cause| vec![Err(cause)], |words| options(&words)) {
            match option.and_then(|(name, value)| apply_option(&name, &value, at, &mut request, &mut amounts)) {
                Ok(remark) => remarks.extend(remark.map(|remark| problem(at, remark))),
                Err(cause) => problems.push(problem(at, cause)),
            }
        }
    }
    if let Err(uneven) = amounts.divide_among_nodes(&mut request, overrides, &mut remarks) {
        problems.push(uneven);
    }
    remarks.extend(script::unsupported_features(script));
    remarks.sort_by_key(|remark| remark.line);
    if problems.is_empty() { Ok(Directives { request, remarks }) } else { Err(problems) }
}

/// Splits a line's words into options and their values. A known option gets its long name.
fn options(words: &[String]) -> Vec<Result<(String, String), String>> {
    let (mut words, mut options) = (words.iter().peekable(), Vec::new());
    while let Some(word) = words.next() {
        let (name, attached) =
            match (word.strip_prefix("--"), word.strip_prefix('-').and_then(|rest| rest.chars().next())) {
                (Some(long), _) => {
                    let (name, value) = long.split_once('=').unwrap_or((long, ""));
                    (full_name(name).to_owned(), value)
                }
                (None, Some(short)) => {
                    let name = OPTIONS
                        .iter()
                        .find(|&&(_, own)| own == short)
                        .map_or(short.to_string(), |each| each.0.to_owned());
                    (name, word[1 + short.len_utf8()..].trim_start_matches('='))
                }
                (None, None) => {
                    options.push(Err(format!("{} is not an option; put a value with spaces in quotes", excerpt(word))));
                    continue;
                }
            };
        let next = words.next_if(|next| attached.is_empty() && !next.starts_with('-'));
        let mut value = next.map_or(attached, String::as_str).to_owned();
        // `--mem=16 GiB`.
        value.extend(words.next_if(|unit| name.starts_with("mem") && !unit.starts_with('-')).map(String::as_str));
        let lacks_value = value.is_empty() && name != "nice" && OPTIONS.iter().any(|(known, _)| *known == name);
        options.push(if lacks_value { Err(format!("--{name} has no value; give it one")) } else { Ok((name, value)) });
    }
    options
}

/// `##SBATCH` is not a typo: it is how a line is switched off.
fn is_mistyped_directive(mark: &str, rest: &str) -> bool {
    let is_comment = mark.starts_with('#') && !mark.starts_with("##");
    is_comment && rest.trim().starts_with('-') && closest(mark, &["#sbatch"]).is_some()
}

/// Expands an abbreviation. Slurm accepts any prefix that only one option has.
fn full_name(name: &str) -> &str {
    let mut meant = OPTIONS.iter().map(|&(known, _)| known).filter(|known| name.len() > 2 && known.starts_with(name));
    meant.next().filter(|_| meant.next().is_none()).unwrap_or(name)
}

/// Applies one option. Returns a remark if its effect differs from that in Slurm.
fn apply_option(
    name: &str,
    value: &str,
    at: usize,
    request: &mut JobRequest,
    amounts: &mut Amounts,
) -> Result<Option<String>, String> {
    let lower = value.to_lowercase();
    let mut remark = None;
    let mut gpus = |text: &str| {
        let (model, count) = values::gpus(text)?;
        request.gpu_model = model;
        Ok::<_, String>(count)
    };
    let pattern = || output_file::check(&value.into()).map(|()| Some(value.into()));
    let mut read = || -> Result<(), String> {
        match name {
            "job-name" => request.name = Some(value.to_owned()),
            "account" => request.bank = Some(value.to_owned()),
            "partition" => {
                request.queue = value.split(',').next().map(str::to_owned);
                remark = value.contains(',').then(|| "a job has one queue, so it gets the first".to_owned());
            }
            "nodes" => {
                let (least, most) = value.split_once('-').unwrap_or((value, value));
                request.nodes = Some(number(least)?);
                remark = (least != most).then(|| format!("a job has a fixed number of nodes, so it gets {least}"));
            }
            "gres" => {
                for item in lower.split(',').map(|item| item.trim_start_matches("gres/")) {
                    match item.split_once(':').unwrap_or((item, "1")) {
                        ("gpu", amount) => request.gpus = Some(gpus(amount)?),
                        _ => remark = Some(format!("{} is ignored: neap counts only GPUs", excerpt(item))),
                    }
                }
            }
            "gpus-per-node" => request.gpus = Some(gpus(value)?),
            "gpus" => amounts.gpus_in_all = Some((at, gpus(value)?)),
            "gpus-per-task" => amounts.gpus_per_task = Some(gpus(value)?),
            "cpus-per-task" => amounts.cores_per_task = Some(number(value)?),
            "cpus-per-gpu" => amounts.cores_per_gpu = Some(number(value)?),
            "ntasks" => amounts.tasks_in_all = Some((at, number(value)?)),
            "ntasks-per-node" => amounts.tasks_per_node = Some((at, number(value)?)),
            "mem" => {
                request.memory_bytes = Some(values::size(value)?);
                remark =
                    (request.memory_bytes == Some(0)).then(|| "0 reserves no memory here, not all of it".to_owned());
            }
            "mem-per-cpu" => amounts.memory_per_core = Some(values::size(value)?),
            "mem-per-gpu" => amounts.memory_per_gpu = Some(values::size(value)?),
            "time" => request.time = values::time(value)?,
            "array" => request.array = Some(checked(str::parse::<Array>)(value)?),
            "dependency" => {
                for (kind, jobs) in lower.split(',').map(|each| each.split_once(':').unwrap_or((each, ""))) {
                    let is_plain = jobs.split(':').all(|job| job.split('_').all(|part| part.parse::<u64>().is_ok()));
                    let list = match kind {
                        "afterok" if is_plain => &mut request.after,
                        "afterany" if is_plain => &mut request.after_any,
                        "afternotok" if is_plain => &mut request.after_failure,
                        // To ignore it would run the job too soon.
                        _ => {
                            return Err(
                                "neap has only afterok:ID, afterany:ID and afternotok:ID; change the line".to_owned()
                            );
                        }
                    };
                    list.extend(jobs.split(':').map(|job| JobName::Text(job.to_owned())));
                }
            }
            "output" => request.output = pattern()?,
            "error" => request.error = pattern()?,
            "chdir" => request.directory = Some(value.into()),
            "constraint" => request.constraint = Some(checked(parse_constraint)(value)?),
            "signal" => request.signal = Some(values::signal(value)?),
            "nice" => request.nice = Some(if value.is_empty() { 100 } else { number(value)? }),
            "requeue" | "no-requeue" => request.requeue = Some(name == "requeue"),
            "export" => {
                let is_all = |item: &&str| item.eq_ignore_ascii_case("all");
                request.clean_env = Some(!value.split(',').any(|item| is_all(&item)));
                for item in value.split(',').filter(|item| !is_all(item) && !item.eq_ignore_ascii_case("none")) {
                    let (name, value) = item.split_once('=').map_or((item, None), |(name, value)| (name, Some(value)));
                    request.env.push((name.into(), value.map(Into::into)));
                }
            }
            "hold" | "H" | "begin" | "b" => {
                return Err("neap cannot put a start off, and the job would run too soon; remove it".to_owned());
            }
            _ if closest(name, &["dependency"]).is_some() => return Err("did you mean --dependency?".to_owned()),
            "open-mode" => remark = (lower != "append").then(|| "neap always appends".to_owned()),
            _ => {
                let meant = closest(name, &OPTIONS.map(|(name, _)| name)).filter(|_| name.len() > 3);
                let meant = meant.map(|meant| format!("; did you mean --{meant}?")).unwrap_or_default();
                remark = Some(format!("it is ignored, as neap has no such option{meant}"));
            }
        }
        Ok(())
    };
    let flag = format!("{}{name}", if name.chars().count() == 1 { "-" } else { "--" });
    read().map_err(|cause| format!("{flag}: {cause}"))?;
    Ok(remark.map(|remark| format!("{flag}: {remark}")))
}
