//! Leads Open MPI to neap's `srun` on a host that still has Slurm's.
//!
//! Called by its whole path, `mpirun` looks for `srun` in its own folder before `PATH`. Where Slurm's is there, Open MPI
//! is told to use a remote shell instead, and that shell is neap's `srun`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use nix::unistd::{User, getuid};

use super::NOT_SLURM;

const SHARED_FOLDERS: [&str; 2] = ["/usr/bin", "/usr/local/bin"];
const SHELL_VARIABLE: &str = "OMPI_MCA_plm_rsh_agent";
const LAUNCHER_VARIABLE: &str = "OMPI_MCA_plm";
/// Makes `srun` take a host and a command line, as `ssh` does.
const FLAG: &str = "--as-remote-shell";

/// The variables for a job whose commands are in `folder`. A job that `has` either one gets neither.
pub fn variables(folder: &Path, has: impl Fn(&str) -> bool) -> Vec<(&'static str, OsString)> {
    let is_in_the_way = |shared: &Path| {
        let is_neap = || shared.join("srun").read_link().is_ok_and(|target| target.ends_with("neap"));
        shared.join("srun").exists() && !is_neap() && ["orted", "prted"].iter().any(|name| shared.join(name).exists())
    };
    // Open MPI splits the value at these.
    let can_be_named = !folder.as_os_str().as_bytes().iter().any(|byte| b" :".contains(byte));
    let is_needed = SHARED_FOLDERS.iter().any(|shared| is_in_the_way(Path::new(shared)));
    if !is_needed || !can_be_named || has(SHELL_VARIABLE) || has(LAUNCHER_VARIABLE) {
        return Vec::new();
    }
    let mut shell = folder.join("srun").into_os_string();
    shell.push(format!(" {FLAG}"));
    vec![(LAUNCHER_VARIABLE, NOT_SLURM.into()), (SHELL_VARIABLE, shell)]
}

/// Whether a variable names that remote shell.
pub fn is_remote_shell(name: &str, value: &[u8]) -> bool {
    name == SHELL_VARIABLE && value.ends_with(FLAG.as_bytes())
}

/// Turns a call of the remote shell into `srun`'s own words, and leaves any other call as it is.
pub fn translate(words: Vec<OsString>) -> Vec<OsString> {
    let [flag, host, command @ ..] = &words[..] else { return words };
    if flag != FLAG {
        return words;
    }
    // Open MPI writes the command line for the user's login shell.
    let shell = User::from_uid(getuid()).ok().flatten().map(|user| user.shell).filter(|shell| shell.is_file());
    let options = ["--nodes=1", "--ntasks=1", "--input=none", "--mpi=none", "--job-name=orted", "--nodelist"];
    let rest = [host.clone(), shell.unwrap_or("/bin/sh".into()).into(), "-c".into(), command.join(OsStr::new(" "))];
    options.into_iter().map(OsString::from).chain(rest).collect()
}
