//! A command line is refused, or makes a job's request and a step that fits its job.
//!
//! Each line is a word. After a form feed comes a file for `--multi-prog`.
#![no_main]

#[expect(dead_code, reason = "the modules are included whole, and only their parsers are called")]
#[path = "../../slurm/src/srun"]
mod srun {
    pub mod binding;
    pub mod distribution;
    pub mod layout;
    pub mod multi_prog;
}

use anyhow::Result;
use neap_slurm::options::{Command, Options, Source};
use neap_slurm::{hostlist, options, print, units, variables};
use neap_spec::array::Array;
use srun::binding::Binding;
use srun::layout::{Layout, Node, Site};
use srun::multi_prog::Programs;

fn read(command: Command, words: &str) -> Result<Options> {
    let (flags, mut options) = (command.flags(), Options::new(command));
    for given in command.syntax(&flags).parse(words.split('\n').map(Into::into).collect())?.options {
        options.add(Source::CommandLine, given)?;
    }
    anyhow::ensure!(!neap_fuzz::names_something_on_the_host(&options));
    options.check().map(|_| options)
}

fn job(options: &Options) -> Result<()> {
    let request = options.request()?;
    assert!(request.nodes > Some(0) && request.max_nodes.is_none_or(|most| Some(most) > request.nodes));
    assert!(request.array.is_none_or(|array| array.parse::<Array>().is_ok()));
    assert!(options.image()?.is_none_or(|image| image.check().is_ok()));
    variables::of_options(options).map(drop)
}

fn step(options: &Options, file: Option<&str>, is_own: bool) -> Result<()> {
    let node = |(name, cores, gpus): (&str, _, _)| Node { name: name.to_owned(), cores, gpus };
    let site =
        Site { nodes: [("n1", 8, 4), ("n2", 8, 4), ("n3", 2, 0)].map(node).into(), has_unasked_gpus: false, is_own };
    let programs = file.map(Programs::parse).transpose()?;
    let Layout { shares, tasks, .. } = Layout::new(options, &site, programs.as_ref().and_then(Programs::tasks))?;
    assert!((1..=3).contains(&shares.len()));
    assert_eq!(shares.iter().map(|share| share.processes as usize).sum::<usize>(), tasks.len());
    if let Some(programs) = programs {
        assert!(programs.commands(tasks.len() as u32)?.iter().all(|command| !command.is_empty()));
    }
    let binding = Binding::of(options)?;
    for share in shares {
        assert!(share.processes > 0 && share.cores <= 8 && share.gpus <= 4);
        assert!(binding.gpus_of(share.processes - 1, share.gpus)?.iter().flatten().all(|&gpu| gpu < share.gpus));
    }
    Ok(())
}

libfuzzer_sys::fuzz_target!(|text: &str| {
    print::set_quiet(true);
    let (words, file) = text.split_once('\x0c').map_or((text, None), |(words, file)| (words, Some(file)));
    let _ = [Command::Sbatch, Command::Salloc].map(|command| job(&read(command, words)?));
    if let Ok(options) = read(Command::Srun, words) {
        let _ = [false, true].map(|is_own| step(&options, file, is_own));
    }
});
