//! Sets up a command's standard streams, in the [`super::enter`] stage.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::AsFd;
use std::os::unix::fs::{OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::process::Stdio;

use neap_spec::program::Program;
use neap_spec::text::{OsText, printable};
use nix::libc::O_TRUNC;
use serde::{Deserialize, Serialize};

#[derive(Clone, Serialize, Deserialize)]
pub enum Input {
    None,
    /// Standard output is a terminal, which also becomes the input and the controlling terminal.
    Terminal,
    /// A pipe in the shim, by its path under `/proc`, since standard input is the socket to the shim.
    Pipe(PathBuf),
    /// A file. Only a step daemon asks for one, since it is the job's user already.
    File(PathBuf),
}

impl Input {
    /// Opens the input. This must be called before privileges are dropped.
    pub fn open(&self, owner: Option<u32>) -> io::Result<Stdio> {
        match self {
            Self::None => Ok(Stdio::null()),
            // Without the change of owner, the command could not open `/dev/stdin`.
            Self::Pipe(path) => File::open(path).and_then(|pipe| fchown(&pipe, owner, None).map(|()| pipe.into())),
            Self::File(path) => File::open(path).map(Into::into),
            Self::Terminal => {
                rustix::process::setsid()?;
                rustix::process::ioctl_tiocsctty(io::stdout())?;
                io::stdout().as_fd().try_clone_to_owned().map(Into::into)
            }
        }
    }
}

/// Opens `--output` and `--error`. Call this as the job's user, in its folder. An error includes the file's name.
pub fn open_outputs(program: &Program) -> Result<[Stdio; 2], (&OsText, io::Error)> {
    let truncates = program.options.truncate == Some(true);
    let open = |file| match file {
        Some(file) => {
            append_to(Path::new(OsText::as_os_str(file)), truncates).map(Stdio::from).map_err(|error| (file, error))
        }
        None => Ok(Stdio::inherit()),
    };
    let output = open(program.options.output.as_ref())?;
    if let Some(file) = &program.options.output {
        // This line shows in `neap logs`.
        let _ = writeln!(io::stderr(), "neap: the output goes to {}", printable(&file.lossy()));
    }
    Ok([output, open(program.options.error.as_ref().or(program.options.output.as_ref()))?])
}

/// Opens a file for appending, since ranks and attempts may share it.
fn append_to(path: &Path, truncates: bool) -> io::Result<File> {
    path.parent().map_or(Ok(()), fs::create_dir_all)?;
    // `truncate` refuses to go with `append`.
    File::options().create(true).append(true).custom_flags(if truncates { O_TRUNC } else { 0 }).open(path)
}
