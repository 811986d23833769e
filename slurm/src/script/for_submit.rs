//! What a script means to `neap submit`, which runs it on each node unless it starts its own tasks.

use anyhow::Result;
use neap_spec::problem::Problem;
use neap_spec::program::RunOn;
use neap_spec::request::JobRequest;
use neap_spec::text::printable;

use super::directives::{self, Directives, problem_of};
use super::{add_streams, add_variables, aim_warning, launcher_in, mentions_slurm};
use crate::options::{Culprit, Options, Source};

pub struct Submission {
    /// What the script asks for. The caller's own options go over it.
    pub request: JobRequest,
    /// Lines that change nothing, or not as they would under Slurm.
    pub remarks: Vec<Problem>,
}

/// `overrides` has the options from flags and the job file.
pub fn for_submit(script: &str, overrides: &JobRequest) -> Result<Submission, Vec<Problem>> {
    let Directives { mut options, mut remarks } = directives::read(script)?;
    let launcher = launcher_in(script);
    if launcher.is_none() && !mentions_slurm(script) {
        return Ok(Submission { request: JobRequest::default(), remarks });
    }
    forget_overridden(&mut options, overrides);
    let run_on = overrides.run_on.unwrap_or(if launcher.is_some() { RunOn::First } else { RunOn::Each });
    let request = request(&options, overrides, run_on, &mut remarks).map_err(|error| vec![problem_of(&error, 1)])?;
    let has_several_nodes = overrides.nodes.or(request.nodes).is_some_and(|nodes| nodes > 1);
    if let Some((line, name)) = launcher.filter(|_| has_several_nodes && overrides.run_on.is_none()) {
        let message =
            format!("the script calls {name}, so it runs only on the first node; --run-on each overrides that");
        remarks.push(Problem { line, message });
    }
    remarks.sort_by_key(|remark| remark.line);
    Ok(Submission { request, remarks })
}

/// A flag gives an amount for each node, which replaces the script's however that is counted.
fn forget_overridden(options: &mut Options, overrides: &JobRequest) {
    let groups: [(bool, &[&str]); 4] = [
        (overrides.gpus.is_some(), &["gpus", "gpus-per-task"]),
        (overrides.cores.is_some(), &["cpus-per-task", "cpus-per-gpu", "mincpus"]),
        (overrides.memory_bytes.is_some(), &["mem", "mem-per-cpu", "mem-per-gpu"]),
        (overrides.gpus == Some(0), &["gres", "gpus-per-node", "ntasks-per-gpu", "cpus-per-gpu", "mem-per-gpu"]),
    ];
    groups.iter().filter(|(is_given, _)| *is_given).flat_map(|(_, names)| *names).for_each(|name| options.forget(name));
}

fn request(options: &Options, overrides: &JobRequest, run_on: RunOn, remarks: &mut Vec<Problem>) -> Result<JobRequest> {
    options.refuse("test-only", "it is for sbatch; remove it, and use --dry-run")?;
    options.refuse("export-file", "it is for sbatch; use --export")?;
    let mut notes = options.check()?;
    let mut note = |name, text: &str| notes.extend(options.culprit(name).map(|culprit| (culprit, text.to_owned())));
    note("wait", "changes nothing: use `neap run` or `neap wait`");
    let mut request = options.request()?;
    add_streams(options, &mut request, |pattern| Ok(pattern.to_owned().into()))?;
    request.directory = options.value("chdir").map(|path| path.to_owned().into());
    let array = overrides.array.clone().or(request.array.clone());
    add_variables(options, array.as_deref(), &mut request)?;
    options.add_image(&mut request)?;
    if run_on == RunOn::Each {
        // Each further node would run the script again, so only the script's own counts may add one.
        if let (false, Some(all), Some(each)) =
            (options.has("nodes"), request.totals.processes, request.totals.processes_per_node)
        {
            request.nodes = request.nodes.max(Some(all.div_ceil(each)));
        }
        request.max_nodes = None;
        if request
            .totals
            .processes_per_node
            .or(request.totals.processes.map(|all| all.div_ceil(request.nodes.unwrap_or(1))))
            > Some(1)
        {
            let name = if options.has("ntasks-per-node") { "ntasks-per-node" } else { "ntasks" };
            note(name, "makes room for the tasks, and each node runs the script once; srun or torchrun starts them");
        }
    } else {
        request.run_on = Some(run_on);
        aim_warning(options, &mut request);
    }
    if !options.has("nodes") && request.gpus.is_none() && request.totals == Default::default() {
        // The script says nothing of its size, so `--gpus` may choose the nodes.
        (request.nodes, request.max_nodes) = (None, None);
    }
    if let Some(nodes) = overrides.nodes {
        request.totals.processes = request.totals.processes.map(|tasks| tasks.max(nodes));
    }
    for (Culprit { name, source }, text) in notes {
        if let Source::Script(line) = source {
            remarks.push(Problem { line, message: printable(&format!("--{name} {text}")) });
        }
    }
    Ok(request)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn submitted(script: &str) -> Submission {
        for_submit(script, &JobRequest::default()).unwrap()
    }

    #[test]
    fn a_script_runs_on_each_node_unless_it_starts_its_own_tasks() {
        let each = submitted("#SBATCH -n 8 --ntasks-per-node 4 --signal USR1\ntorchrun a");
        assert_eq!((each.request.run_on, each.request.nodes, each.request.signal_to), (None, Some(2), None));
        assert!(each.remarks[0].message.contains("runs the script once"));
        let first = submitted("#SBATCH -N 2\nsrun a");
        assert_eq!((first.request.run_on, first.remarks[0].line), (Some(RunOn::First), 2));
        assert_eq!(submitted("echo plain").request, JobRequest::default());
    }

    #[test]
    fn a_flag_replaces_the_scripts_amount_however_that_is_counted() {
        let flags = JobRequest { gpus: Some(1), cores: Some(2), ..JobRequest::default() };
        let request = for_submit("#SBATCH -G 8 -c 16", &flags).unwrap().request;
        assert_eq!(request.totals, Default::default());
        assert!(request.env.iter().all(|(name, _)| name.0 != b"SLURM_CPUS_PER_TASK"));
    }

    #[test]
    fn a_bad_value_names_its_line() {
        let problem = for_submit("#SBATCH -N 2\n#SBATCH --mem=lots", &JobRequest::default()).err().unwrap().remove(0);
        assert!(problem.line == 2 && problem.message.starts_with("--mem: \"lots\" is not a size"), "{problem}");
    }
}
