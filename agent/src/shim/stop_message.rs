//! Writes a line that says why a task is stopped into the job's error file, for jobs that expect one.

use std::io;

use neap_spec::exit::StopReason;
use neap_spec::program::Program;

use super::exec::enter::ExecSpec;
use super::exec::{self, StdioMode};

/// Words the line, if the program is to have one. The reason is `None` if the shim was told none.
pub type StopMessage = fn(&Program, Option<StopReason>) -> Option<String>;

/// A file that the job has deleted is not made again.
const APPEND: &str = r#"[ -e "$1" ] && printf '%s\n' "$2" >>"$1""#;

/// Starts a process that appends the line, and returns its id. The shim must not open the file itself: it may be root,
/// and the filesystem may hang.
pub fn start_writing(job: ExecSpec, line: &str) -> io::Result<Option<u32>> {
    let Program { options, directory, .. } = &job.program;
    let Some(file) = options.error.as_ref().or(options.output.as_ref()) else { return Ok(None) };
    // Without a directory, a relative name starts from the home folder.
    let home = job.program.variables().filter(|(name, _)| name.0 == b"HOME");
    let program = Program {
        command: vec!["/bin/sh".into(), "-c".into(), APPEND.into(), "sh".into(), file.clone(), line.into()],
        directory: directory.clone(),
        environment: Some(Vec::from_iter(home.cloned()).into()),
        ..Program::default()
    };
    Ok(Some(exec::spawn(&mut ExecSpec { program, image: None, ..job }, StdioMode::NoInput)?.pid))
}
