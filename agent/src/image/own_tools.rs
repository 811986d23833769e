//! Makes neap's commands and the node's sshd work in any image. They run on the node's C library and its loader, since
//! the image may have an older one, or none.

use std::ffi::OsString;
use std::fs::{self, Permissions};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::root::{Bind, replace_file, replace_link};
use crate::sshd;

pub const TOP: &str = "/.neap";
/// The end of `PATH` in an image. It has only `neap`.
pub const COMMANDS: &str = "/.neap/bin";
/// A script for each of the node's programs, and the dialect's other files.
pub const SCRIPTS: &str = "/.neap/scripts";
const PROGRAMS: &str = "/.neap/programs";
const LIBRARIES: &str = "/.neap/lib";
/// A process shows the loader as its program, and the shim knows neap's own processes by this name.
const LOADER: &str = "/.neap/neap";

pub struct OwnTools {
    loader: PathBuf,
    libraries: PathBuf,
    /// Each program's name and path.
    programs: Vec<(OsString, PathBuf)>,
    commands: PathBuf,
    /// The dialect's links to neap, and its files with their contents.
    dialect: Vec<(OsString, Option<Vec<u8>>)>,
}

/// The words that run one of the node's programs in an image.
pub fn command_for(name: &str) -> [String; 4] {
    [LOADER.to_owned(), "--library-path".to_owned(), LIBRARIES.to_owned(), format!("{PROGRAMS}/{name}")]
}

impl OwnTools {
    pub fn find(commands: &Path) -> Result<Self> {
        let maps = fs::read_to_string("/proc/self/maps")?;
        let mapped = |start: &str| {
            let mut files =
                maps.lines().filter_map(|line| Some(Path::new(line[line.find('/')?..].trim_end_matches(" (deleted)"))));
            let is_it = |file: &&Path| {
                file.file_name().is_some_and(|name| name.as_encoded_bytes().starts_with(start.as_bytes()))
            };
            files.find(is_it).map(Path::to_owned).with_context(|| format!("neap has not loaded {start}"))
        };
        let binary = std::env::current_exe()?.to_string_lossy().trim_end_matches(" (deleted)").into();
        let of_sshd = sshd::programs().map(|(name, path)| (name.into(), path));
        let programs =
            [("neap".into(), binary)].into_iter().chain(of_sshd).filter(|(_, path): &(_, PathBuf)| path.exists());
        let read = |file: fs::DirEntry| match file.path().is_symlink() {
            true => Some((file.file_name(), None)),
            false => Some((file.file_name(), Some(fs::read(file.path()).ok()?))),
        };
        Ok(Self {
            loader: mapped("ld-")?,
            libraries: mapped("libc.").or_else(|_| mapped("libc-"))?.parent().unwrap_or(Path::new("/")).to_owned(),
            programs: programs.collect(),
            commands: commands.to_owned(),
            dialect: fs::read_dir(commands).into_iter().flatten().flatten().filter_map(read).collect(),
        })
    }

    pub fn binds(&self) -> impl Iterator<Item = Bind> {
        let programs = self.programs.iter().map(|(name, path)| Bind::read_only(path, Path::new(PROGRAMS).join(name)));
        [Bind::read_only(&self.loader, LOADER), Bind::read_only(&self.libraries, LIBRARIES)].into_iter().chain(programs)
    }

    /// Writes the scripts in the new root.
    pub fn write(&self) -> io::Result<()> {
        for (name, contents) in
            self.programs.iter().map(|(name, _)| (name, &None)).chain(self.dialect.iter().map(|(a, b)| (a, b)))
        {
            let script = || format!("#!/bin/sh\nexec {} \"$@\"\n", command_for(&name.to_string_lossy()).join(" "));
            let mut file = replace_file(&Path::new(SCRIPTS).join(name))?;
            file.write_all(&contents.clone().unwrap_or_else(|| script().into_bytes()))?;
            file.set_permissions(Permissions::from_mode(0o755))?;
        }
        for (name, _) in self.dialect.iter().filter(|(_, contents)| contents.is_none()) {
            replace_link(&Path::new(PROGRAMS).join(name), Path::new("neap"))?;
        }
        replace_link(&Path::new(COMMANDS).join("neap"), &Path::new(SCRIPTS).join("neap"))?;
        fs::create_dir_all(&self.commands)
    }

    /// Puts the scripts where a job's variables expect the dialect's commands, over any mount that has the node's.
    pub fn cover_commands(&self) {
        // A mount that hides the folder leaves the job without them, and does no other harm.
        let _ = rustix::mount::mount_bind(SCRIPTS, &self.commands);
    }
}
