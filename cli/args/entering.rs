//! The arguments of `forward` and `notebook`.

use std::ffi::OsString;
use std::num::NonZeroU16;
use std::path::PathBuf;

use clap::{Args, Command};
use neap_spec::job::JobKind;
use neap_spec::request::Purpose;

use super::job_flags::{Options, TakesOptions};
use super::not_empty;

#[derive(Args)]
pub struct ForwardOptions {
    /// An id, an element like 7_3, or the name of a model or of one of your unfinished jobs
    #[arg(value_parser = not_empty())]
    pub job: String,
    /// A port of this machine, or 0 for any that is free, and the job's port. One number is both
    #[arg(required = true, value_name = "[LOCAL:]REMOTE", value_parser = ports)]
    pub ports: Vec<Ports>,
    /// The rank or replica to reach [default: the lowest that is running]
    #[arg(long, visible_alias = "replica", value_name = "N")]
    pub rank: Option<u32>,
}

#[derive(Clone, Copy)]
pub struct Ports {
    pub local: u16,
    pub remote: u16,
}

fn ports(text: &str) -> Result<Ports, &'static str> {
    let (local, remote) = text.split_once(':').unwrap_or((text, text));
    let numbers = local.parse().ok().zip(remote.parse().ok().map(NonZeroU16::get));
    let (local, remote) = numbers.ok_or("write it like 8888 or 9000:8888, with ports up to 65535 and no host")?;
    Ok(Ports { local, remote })
}

#[derive(Args)]
pub struct NotebookFlags {
    /// The port of this machine to listen on [default: 8888, or any if that is taken]
    #[arg(long, value_name = "PORT")]
    pub port: Option<u16>,
    /// A job file: TOML whose keys are these flags, and `command`. Flags override it
    #[arg(short, long)]
    pub file: Option<PathBuf>,
    #[command(flatten)]
    pub options: Options<Self>,
    /// The Jupyter server to start, and its own arguments [default: jupyter lab]
    #[arg(last = true, value_name = "CMD")]
    pub command: Vec<OsString>,
}

impl TakesOptions for NotebookFlags {
    const PURPOSE: Purpose = Purpose::Submit(JobKind::Training);

    fn adjust(command: Command) -> Command {
        command.mut_arg("name", |flag| flag.help("The job's name, by which it is found again [default: notebook]"))
    }
}
