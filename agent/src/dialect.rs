//! Lets the binary give jobs the variables and commands of another scheduler, whose words the agent does not know.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use neap_protocol::wire::Assignment;
use neap_spec::program::Program;

use crate::isolation::Isolation;
use crate::store::Store;

/// Where the commands go if jobs run as their users, to whom the state folder is closed.
const PUBLIC_FOLDER: &str = "/run/neap-commands";

#[derive(Clone, Copy)]
pub struct Dialect {
    /// Fills a folder with commands for jobs.
    pub install: fn(binary: &Path, folder: &Path) -> Result<()>,
    /// Changes a task's program once it has neap's own variables.
    pub adapt: fn(&mut Program, &Assignment, folder: &Path),
}

pub struct InstalledDialect {
    dialect: Dialect,
    pub folder: PathBuf,
}

impl InstalledDialect {
    pub fn new(dialect: Dialect, store: &Store, isolation: &Isolation) -> Result<Self> {
        let binary = std::env::current_exe()?;
        // A step takes `PATH` from one node to the others, so the name must not depend on the node.
        let name = format!("{:08x}", crc32fast::hash(binary.as_os_str().as_encoded_bytes()));
        let folder = match isolation.switches_user {
            true => open_folder(Path::new(PUBLIC_FOLDER))?.join(name),
            false => store.root().join("commands"),
        };
        (dialect.install)(&binary, &open_folder(&folder)?)?;
        Ok(Self { dialect, folder })
    }

    pub fn adapt(&self, mut program: Program, assignment: &Assignment) -> Program {
        (self.dialect.adapt)(&mut program, assignment, &self.folder);
        program
    }
}

/// Makes a folder that anyone may read, whatever the agent's umask.
fn open_folder(folder: &Path) -> Result<PathBuf> {
    let made = fs::create_dir_all(folder).and_then(|()| fs::set_permissions(folder, fs::Permissions::from_mode(0o755)));
    made.with_context(|| format!("cannot make {}, for the commands that jobs call", folder.display()))?;
    Ok(folder.to_owned())
}
