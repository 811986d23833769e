//! Turns options into a job's request.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Error, Result, bail, ensure};
use neap_spec::array::{Array, MAX_ELEMENTS};
use neap_spec::ids::MAX_NAME_LENGTH;
use neap_spec::job::MAX_COMMENT_LENGTH;
use neap_spec::labels::parse_constraint;
use neap_spec::request::{JobName, JobRequest};
use neap_spec::units::format_duration;
use neap_spec::warning::Warning;

use super::Options;
use crate::units::{Tense, parse_count, parse_date, parse_signal, parse_size, parse_time_limit};

/// What `--nice` alone gives up.
const DEFAULT_NICE: u32 = 100;

impl Options {
    /// The job's name, size and conditions. What it runs, and its streams and environment, are left to the command.
    pub fn request(&self) -> Result<JobRequest> {
        let text = |name| self.text(name).filter(|text| !text.is_empty());
        let time = self.parsed("time", parse_time_limit)?.flatten();
        let mut request = JobRequest {
            name: text("job-name").map(|name| shorten("job-name", name, MAX_NAME_LENGTH)),
            comment: text("comment").map(|comment| shorten("comment", comment, MAX_COMMENT_LENGTH)),
            bank: text("account"),
            queue: text("partition").and_then(|list| list.split(',').next().map(str::to_owned)),
            user: self.parsed("uid", user_name)?,
            time: time.map(format_duration),
            nice: self.parsed("nice", nice)?,
            exclusive: self.parsed("exclusive", exclusive)?,
            array: self.parsed("array", array)?.map(|array| array.to_string()),
            begin: self.parsed("begin", |text| parse_date(text, Tense::Future))?.map(|time| time.rfc3339()),
            paused: self.has("hold").then_some(true),
            requeue: self.has("requeue").then_some(true),
            run_once: self.has("no-requeue").then_some(true),
            signal: self.parsed("signal", |text| warning(text, time))?,
            ..JobRequest::default()
        };
        self.parsed("dependency", |text| add_dependencies(text, &mut request))?;
        self.add_mail(&mut request);
        self.add_nodes(&mut request)?;
        self.add_gpus(&mut request)?;
        self.add_cores(&mut request)?;
        self.add_memory(&mut request)?;
        // Only an amount for the whole job can need another node.
        let largest_total = request.totals.processes.max(request.totals.total_gpus);
        request.max_nodes.take_if(|_| !self.has("nodes") && largest_total <= Some(1));
        let is_for_one_node = request.max_nodes.or(request.nodes) == Some(1);
        request.constraint = self.parsed("constraint", |text| constraint(text, is_for_one_node))?.flatten();
        Ok(request)
    }

    /// Whether `--signal` is for the batch script alone.
    pub fn signals_the_script(&self) -> bool {
        self.text("signal").is_some_and(|text| text.rsplit_once(':').is_some_and(|(to, _)| to.contains(['B', 'b'])))
    }

    fn add_nodes(&self, request: &mut JobRequest) -> Result<()> {
        let distinct = |name| self.hosts(name).map(|hosts| Vec::from_iter(BTreeSet::from_iter(hosts)));
        (request.on_nodes, request.exclude_nodes) = (distinct("nodelist")?, distinct("exclude")?);
        let named = request.on_nodes.len() as u32;
        let (mut least, mut most) = self.nodes()?.unwrap_or((1, u32::MAX));
        if named > most {
            self.refuse("nodes", &format!("--nodelist names {named} nodes, and the job gets them all; name fewer"))?;
        }
        // Slurm leaves no node without a task.
        if let Some(tasks) = self.count("ntasks")?.filter(|_| self.has("nodes")) {
            (least, most) = (least.min(tasks), most.min(tasks));
        }
        // Without a number of nodes, neap would split `--gres` over several.
        request.nodes = Some(least.max(named));
        request.max_nodes = (most > least.max(named)).then_some(most);
        Ok(())
    }

    fn add_gpus(&self, request: &mut JobRequest) -> Result<()> {
        let mut read = |name| -> Result<Option<u32>> {
            let Some(gpus) = self.gpus(name)? else { return Ok(None) };
            if gpus.model.is_some() && request.gpu_model.is_some() && gpus.model != request.gpu_model {
                self.refuse(name, "another option names another model, and a job has one; name it once")?;
            }
            request.gpu_model = request.gpu_model.take().or(gpus.model);
            Ok(Some(gpus.count).filter(|&count| count > 0))
        };
        let (generic, per_node) = (read("gres")?, read("gpus-per-node")?);
        let (total, per_task) = (read("gpus")?, read("gpus-per-task")?);
        request.gpus = generic.or(per_node);
        (request.totals.total_gpus, request.totals.gpus_per_process) = (total, per_task);
        Ok(())
    }

    fn add_cores(&self, request: &mut JobRequest) -> Result<()> {
        let (per_task, least) = (self.count("cpus-per-task")?, self.count("mincpus")?);
        let has_gpus = request.gpus.or(request.totals.total_gpus).or(request.totals.gpus_per_process).is_some();
        let totals = &mut request.totals;
        totals.processes = self.count("ntasks")?;
        totals.processes_per_node = self.count("ntasks-per-node")?;
        totals.processes_per_gpu = self.count("ntasks-per-gpu")?;
        totals.cores_per_gpu = self.count("cpus-per-gpu")?.filter(|_| has_gpus);
        totals.cores_per_process = per_task;
        // If nothing else counts the tasks, `--gpus-per-task` makes Slurm count one for each node.
        let counts = [totals.processes, totals.processes_per_gpu, totals.total_gpus, request.gpus];
        if totals.gpus_per_process.is_some() && self.has("nodes") && counts.iter().all(Option::is_none) {
            totals.processes_per_node.get_or_insert(1);
        }
        if self.has("overcommit") {
            // The node's tasks all share the cores of one.
            let nodes = request.nodes.unwrap_or(1);
            let tasks = totals.processes_per_node.or(totals.processes.map(|all| all.div_ceil(nodes))).unwrap_or(1);
            request.gpus = request.gpus.or(totals.gpus_per_process.take().map(|each| each.saturating_mul(tasks)));
            (totals.processes, totals.processes_per_node, totals.processes_per_gpu) = (None, None, None);
        }
        if let Some(least) = least {
            let tasks = match (totals.processes_per_node, totals.processes, request.nodes) {
                (Some(each), ..) => each,
                (None, Some(all), Some(nodes)) => all.div_ceil(nodes),
                _ => 1,
            };
            request.cores = (least > tasks.saturating_mul(per_task.unwrap_or(1))).then_some(least);
        }
        Ok(())
    }

    fn add_memory(&self, request: &mut JobRequest) -> Result<()> {
        let per_node = self.parsed("mem", parse_size)?;
        let (per_core, per_gpu) = (self.parsed("mem-per-cpu", parse_size)?, self.parsed("mem-per-gpu", parse_size)?);
        match per_node.or(per_core).or(per_gpu) {
            Some(0) => request.totals.all_memory = Some(true),
            _ => {
                (request.memory_bytes, request.totals.memory_per_core, request.totals.memory_per_gpu) =
                    (per_node, per_core, per_gpu)
            }
        }
        Ok(())
    }
}

/// A workflow tool may put all of a job's parameters in its name or comment, and a job must not be refused for that.
fn shorten(option: &str, mut text: String, bytes: usize) -> String {
    if text.len() > bytes {
        crate::print::note(format_args!("only the first {bytes} bytes of --{option} are kept"));
        text.truncate((0..=bytes).rfind(|&end| text.is_char_boundary(end)).unwrap_or(0));
    }
    text
}

fn user_name(text: &str) -> Result<String> {
    let Ok(uid) = text.parse() else { return Ok(text.to_owned()) };
    let user = nix::unistd::User::from_uid(nix::unistd::Uid::from_raw(uid))?;
    user.map(|user| user.name).ok_or_else(|| anyhow::anyhow!("no user has the id {uid}; give a name"))
}

fn nice(text: &str) -> Result<u32> {
    ensure!(!text.starts_with('-'), "a job cannot raise its own priority; give 0 or more");
    if text.is_empty() { Ok(DEFAULT_NICE) } else { parse_count(text) }
}

/// neap takes choices of labels that must all hold, like `ib&(a|b)`. For one node, `[a|b]` is such a choice too.
pub fn constraint(text: &str, is_for_one_node: bool) -> Result<Option<String>> {
    if text.is_empty() {
        return Ok(None);
    }
    let text = if is_for_one_node { text.replace('[', "(").replace(']', ")") } else { text.to_owned() };
    ensure!(
        !text.contains(['*', '[']),
        "neap checks each node alone, so it has no counts and no [..]; write it like ib&(a|b)"
    );
    let mut needs = Vec::new();
    for need in text.split(['&', ',']) {
        let inner = need.strip_prefix('(').and_then(|need| need.strip_suffix(')'));
        // Slurm reads from left to right, so it takes `a&b|c` for `(a&b)|c`.
        ensure!(
            inner.is_some() || needs.is_empty() || !need.contains('|'),
            "put ( ) around each choice, like ib&(a|b)"
        );
        needs.push(inner.unwrap_or(need));
    }
    let plain = needs.join(",");
    parse_constraint(&plain).map_err(Error::msg)?;
    Ok(Some(plain))
}

fn exclusive(text: &str) -> Result<bool> {
    let is_whole = ["", "exclusive", "allocation", "1", "yes"].contains(&&*text.to_lowercase());
    ensure!(
        is_whole,
        "a node is one job's or anyone's, so neap has no {text:.20}; leave the value out for whole nodes"
    );
    Ok(true)
}

/// Slurm also takes brackets around the indices, ranges that overlap, and `%0` for no limit.
fn array(text: &str) -> Result<Array> {
    let text = text.replace(['[', ']'], "");
    let (list, at_once) = text.split_once('%').unwrap_or((&text, "0"));
    let (mut indices, mut named) = (BTreeSet::new(), 0);
    for part in list.split(',') {
        let range = part.parse::<Array>().map_err(Error::msg)?.indices;
        indices.extend(range.iter());
        named += range.count() as usize;
        ensure!(indices.len() <= MAX_ELEMENTS, "an array may have {MAX_ELEMENTS} elements; split it into several");
        // A repeat adds no element, but takes as long to read.
        ensure!(named - indices.len() <= MAX_ELEMENTS, "its ranges repeat over {MAX_ELEMENTS} indices; name each once");
    }
    Ok(Array { indices: (&indices).into(), at_once: Some(parse_count(at_once)?).filter(|&most| most > 0) })
}

/// Reads `[B:]USR1[@SECONDS]`. The `R:` that is about reservations means nothing here.
fn warning(text: &str, limit: Option<Duration>) -> Result<String> {
    let text = text.rsplit(':').next().unwrap_or_default();
    let (signal, seconds) = text.split_once('@').unwrap_or((text, "60"));
    let notice = u64::from(parse_count(seconds)?);
    // Slurm takes a notice that is longer than the limit. At the very start, the job would have no handler yet.
    let notice = limit.map(|limit| limit.as_secs()).filter(|&limit| limit <= notice).map_or(notice, |limit| limit / 2);
    let warning = format!("{}@{notice}s", parse_signal(signal)?);
    warning.parse::<Warning>().map(|warning| warning.to_string()).map_err(Error::msg)
}

pub fn add_dependencies(text: &str, request: &mut JobRequest) -> Result<()> {
    ensure!(!text.contains('?'), "a job waits for all of its dependencies, so neap has no ?; use a comma");
    ensure!(!text.contains('+'), "neap has no delay after a job's start; remove the +MINUTES, or use --begin");
    for item in text.to_lowercase().split(',').filter(|item| !["", "0"].contains(item)) {
        // A bare id is the old way to write `afterany`.
        let (kind, jobs) = match item.starts_with(|first: char| first.is_ascii_digit()) {
            true => ("afterany", item),
            false => item.split_once(':').unwrap_or((item, "")),
        };
        let list = match kind {
            "singleton" => {
                request.singleton = Some(true);
                continue;
            }
            "after" => &mut request.after_start,
            "afterok" => &mut request.after,
            "afterany" | "afterburstbuffer" => &mut request.after_any,
            "afternotok" => &mut request.after_failure,
            "aftercorr" => &mut request.after_each,
            _ => bail!(
                "{kind:.40} is no kind of dependency; use after, afterok, afterany, afternotok, aftercorr or singleton"
            ),
        };
        for job in jobs.split(':').map(|job| job.strip_suffix("_*").unwrap_or(job)) {
            let is_an_id = job.splitn(2, '_').all(|part| part.parse::<u64>().is_ok());
            ensure!(is_an_id, "\"{job:.40}\" is not a job's id; write it like {kind}:7 or {kind}:7_3");
            list.push(
                job.parse().map_or_else(|_| JobName::Text(job.to_owned()), |id| JobName::Id(neap_spec::ids::JobId(id))),
            );
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::super::Command;
    use super::super::tests::given;
    use super::*;

    fn request(line: &str) -> Result<JobRequest> {
        given(Command::Sbatch, line)?.request()
    }

    #[test]
    fn each_spelling_gives_the_same_request() {
        let long = "--job-name=a --account ml --partition=gpu --nodes=2 --gres=gpu:A100:4 --cpus-per-task=8 --mem=16GB \
                    --time=1-12 --array=0-9%2 --dependency=afterok:1:2_3,afterany:4 --ntasks-per-node=2";
        let short = "-Ja -Aml --part gpu -N2 --gpus-per-node a100:4 --tres-per-task cpu=8 --mem 16384 -t 36:00:00 \
                     -a [0-5,3-9]%2 -d AfterOK:1:2_3,4 --tasks-per-node 2";
        let job = request(long).unwrap();
        assert_eq!(job, request(short).unwrap());
        assert_eq!((job.nodes, job.max_nodes, job.gpus, job.memory_bytes), (Some(2), None, Some(4), Some(16 << 30)));
        assert_eq!((job.totals.cores_per_process, job.totals.processes_per_node), (Some(8), Some(2)));
        assert_eq!([job.gpu_model, job.time, job.array].map(Option::unwrap), ["a100", "1d12h", "0-9%2"]);
        assert_eq!((job.after[1].to_string(), job.after_any.len()), ("2_3".to_owned(), 1));
    }

    #[test]
    fn nodes_follow_the_list_and_the_tasks() {
        for (line, nodes) in
            [("-n 48", (1, Some(u32::MAX))), ("-N 3 -n 2", (2, None)), ("-w n[1-2] -N 1-3", (2, Some(3)))]
        {
            let job = request(line).unwrap();
            assert_eq!((job.nodes.unwrap(), job.max_nodes), nodes, "{line}");
        }
    }

    #[test]
    fn special_values_mean_what_they_do_to_slurm() {
        let job = request("--mem 0 -t 0 --signal B:10@90 --nice -C ib&[a|b] --gres none -d singleton").unwrap();
        assert_eq!((job.totals.all_memory, job.time, job.nice, job.gpus), (Some(true), None, Some(100), None));
        assert_eq!([job.signal, job.constraint].map(Option::unwrap), ["USR1@1m30s", "ib,a|b"]);
        assert_eq!(job.singleton, Some(true));
    }

    #[test]
    fn a_value_that_neap_cannot_honour_is_refused_by_its_options_name() {
        for (line, words) in [
            ("--gres gpu:1,nvme:9", "remove nvme:9"),
            ("--dependency afterok:1?afterok:2", "no ?"),
            ("--dependency afterok:$JOB", "not a job's id"),
            ("--exclusive=user", "no user"),
            ("--gpus v100:1 --gres gpu:a100:1", "another model"),
            ("--nodes 1 -w a,b", "names 2 nodes"),
            ("--ntasks 0", "at least 1"),
            ("--constraint a&b|c", "around each choice"),
            ("--constraint [a|b] -N 2", "each node alone"),
            ("--constraint [a*2&b*1]", "no counts"),
        ] {
            let (error, name) = (format!("{:#}", request(line).unwrap_err()), line.split([' ', '=']).next().unwrap());
            assert!(error.starts_with(name) && error.contains(words), "{line}: {error}");
        }
    }

    #[test]
    fn an_arrays_ranges_cannot_overlap_without_end() {
        assert_eq!(array("0-99999,0-99999").unwrap().to_string(), "0-99999");
        let error = array(&["0-99999"; 2000].join(",")).unwrap_err();
        assert_eq!(error.to_string(), "its ranges repeat over 100000 indices; name each once");
    }
}
