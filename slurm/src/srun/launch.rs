//! Turns `srun`'s options into a step's request, and then into the processes of each of its nodes.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{self, Path};
use std::time::Duration;

use anyhow::{Context, Error, Result};
use neap_client::step::{Mpi, RunOptions, Step, inherited_launch};
use neap_files::text_file;
use neap_protocol::api::{JobDetail, StepRequest};
use neap_protocol::step::stream::{Launch, Process};
use neap_spec::environment::{set, value_of};
use neap_spec::ids::{MAX_NAME_LENGTH, NodeName};
use neap_spec::text::{OsText, printable};
use nix::unistd::{AccessFlags, access};

use super::binding::Binding;
use super::environment::{self, set_all};
use super::layout::Layout;
use super::multi_prog::Programs;
use super::streams::Streams;
use super::{Origin, ending, mpi, site};
use crate::export::Export;
use crate::options::Options;
use crate::pattern::Names;
use crate::units::{parse_count, parse_time_limit};

/// What is known of a step before it has its nodes.
pub struct Plan<'a> {
    options: &'a Options,
    detail: &'a JobDetail,
    pub layout: Layout,
    /// A launch with all that the nodes have in common, and with every task.
    common: Launch,
    streams: Streams<'a>,
    run_options: RunOptions<'static>,
}

/// The name of the step, and of a job that is made for it.
pub fn name(options: &Options, origin: Origin) -> String {
    let chosen = options.text("job-name").filter(|_| origin == Origin::Own || options.is_on_command_line("job-name"));
    let program = Path::new(&options.operands[0]).file_name().unwrap_or_default().to_string_lossy();
    printable(chosen.as_deref().unwrap_or(&program)).chars().take(MAX_NAME_LENGTH).collect()
}

pub fn programs(options: &Options) -> Result<Option<Programs>> {
    options.parsed("multi-prog", |_| Programs::parse(&text_file::read(Path::new(&options.operands[0]))?))
}

/// How the step is run. It has no streams yet.
pub fn run_options(options: &Options, origin: Origin) -> Result<RunOptions<'static>> {
    let is_on = |text: &str| Ok(text.is_empty() || parse_count(text)? > 0);
    let wait = options.parsed("wait", parse_count)?.filter(|&seconds| seconds > 0);
    Ok(RunOptions {
        keeps_lines_whole: !options.has("unbuffered"),
        stops_on_failure: options.parsed("kill-on-bad-exit", is_on)?.unwrap_or(false),
        wait_after_first_exit: wait.map(|seconds| Duration::from_secs(seconds.into())),
        // A job of its own has that limit already.
        time_limit: options.parsed("time", parse_time_limit)?.flatten().filter(|_| origin != Origin::Own),
        mpi: mpi::of(options)?,
        describe_exit: Box::new(ending::describe),
        ..RunOptions::default()
    })
}

impl<'a> Plan<'a> {
    pub fn new(options: &'a Options, detail: &'a JobDetail, origin: Origin) -> Result<Self> {
        let (site, programs) = (site::of(detail, origin)?, programs(options)?);
        let refusal = || format!("Unable to create step for job {}", detail.job.id);
        let usual_tasks = programs.as_ref().and_then(Programs::tasks);
        let layout = Layout::new(options, &site, usual_tasks).with_context(refusal)?;
        let tasks = layout.tasks.len() as u32;

        let mut common = inherited_launch()?;
        common.environment = environment::inherited(common.environment, options, detail, origin)?;
        let exported = Export::parse(options.value("export").unwrap_or_default()).settings.into_iter();
        common.chosen = exported.map(|(name, _)| name).chain(options.variables_over_image()).collect();
        let directory = path::absolute(options.value("chdir").unwrap_or(".".as_ref())).context("--chdir")?;
        if options.has("chdir") {
            common.directory = Some(directory.clone().into_os_string().into());
            set(&mut common.environment, "PWD".into(), directory.clone().into_os_string().into());
        }
        let streams = Streams::new(options, tasks, directory.clone())?;
        (common.truncates, common.pid_variable) = (streams.truncates, Some(environment::TASK_PID.into()));

        // An image has programs that this host does not.
        let is_in_another_image = options.has("container-image");
        let resolved = |command| if is_in_another_image { command } else { resolved(command, &common, &directory) };
        let starts: Vec<Vec<OsText>> = match programs {
            Some(programs) => {
                let commands = programs.commands(tasks).context("--multi-prog")?.into_iter();
                let command = |words: Vec<String>| Vec::from_iter(words.iter().map(|word| word.as_str().into()));
                commands.map(|words| resolved(command(words))).collect()
            }
            None => vec![resolved(vec![options.operands[0].clone().into()]); tasks as usize],
        };
        let (binding, mut started) = (Binding::of(options)?, vec![0; layout.shares.len()]);
        for ((rank, mut command), &node) in (0..).zip(starts).zip(&layout.tasks) {
            command.extend(options.operands[1..].iter().cloned().map(OsText::from));
            let gpus = binding.gpus_of(started[node], layout.shares[node].gpus)?;
            let is_unbuffered = options.has("unbuffered");
            common.processes.push(Process { rank, command, gpus, is_unbuffered, ..Process::default() });
            started[node] += 1;
        }
        let mut run_options = run_options(options, origin)?;
        let width = (tasks - 1).to_string().len();
        run_options.label = options.has("label").then(|| Box::new(move |rank| format!("{rank:width$}: ")) as Box<_>);
        Ok(Self { options, detail, layout, common, streams, run_options })
    }

    pub fn request(&self, name: String) -> Result<StepRequest> {
        let nodes = |names: &[String]| {
            names.iter().cloned().map(NodeName::try_from).collect::<Result<Vec<_>, _>>().map_err(Error::msg)
        };
        Ok(StepRequest {
            name,
            shares: self.layout.shares.clone(),
            nodes: nodes(&self.layout.candidates)?,
            required: nodes(&self.layout.required)?,
            overlap: self.options.has("overlap") || self.options.has("external-launcher"),
            image: self.options.image()?,
            ..StepRequest::default()
        })
    }

    /// Returns a launch for each of the step's nodes, and how to run them. This opens the step's files.
    pub fn launches(self, step: &Step) -> Result<(Vec<Launch>, RunOptions<'static>)> {
        let Self { options, detail, layout, mut common, mut streams, run_options } = self;
        let of_step = environment::of_step(options, detail, &layout, step, &common);
        set_all(&mut common.environment, of_step);
        let processes = std::mem::take(&mut common.processes);
        let mut launches = vec![common; step.nodes.len()];
        let job = &detail.job;
        let names = Names {
            job: job.id,
            element: job.element,
            name: &job.name,
            user: &job.user,
            restarts: job.attempt.saturating_sub(1),
            step: step.id,
            ..Names::default()
        };
        for (mut process, &at) in processes.into_iter().zip(&layout.tasks) {
            let (node, rank, local) = (&step.nodes[at], process.rank, launches[at].processes.len() as u32);
            set_all(&mut process.variables, environment::of_task(node, rank, local, process.gpus.as_deref()));
            if run_options.mpi == Mpi::Always {
                set_all(&mut process.variables, mpi::variables(job.id, step.id, rank, layout.tasks.len()));
            }
            streams
                .connect(&mut process, &Names { node: node.node.as_str(), node_id: at as u32, task: rank, ..names })?;
            launches[at].processes.push(process);
        }
        for (at, launch) in launches.iter_mut().enumerate() {
            let ranks = Vec::from_iter(launch.processes.iter().map(|process| process.rank));
            set_all(&mut launch.environment, environment::of_node(&layout, step, at, &ranks));
        }
        Ok((launches, RunOptions { input: streams.reader(&names)?, files: streams.files, ..run_options }))
    }
}

/// Slurm looks for a bare name in the working directory, if it is not on `PATH`.
fn resolved(mut command: Vec<OsText>, launch: &Launch, directory: &Path) -> Vec<OsText> {
    let path = value_of(&launch.environment, &"PATH".into()).map(OsText::as_os_str).unwrap_or_default();
    if let Some(name) = command.first_mut().filter(|name| !name.0.contains(&b'/')) {
        let is_in = |folder: &Path| {
            let file = directory.join(folder).join(OsStr::from_bytes(&name.0));
            file.is_file() && access(&file, AccessFlags::X_OK).is_ok()
        };
        if is_in(directory) && !std::env::split_paths(path).any(|folder| is_in(&folder)) {
            name.0.splice(..0, *b"./");
        }
    }
    command
}
