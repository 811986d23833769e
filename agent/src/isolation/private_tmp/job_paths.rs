//! The paths in the host's `/tmp` or `/dev/shm` that a job refers to, and must still find in its private ones.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use neap_spec::program::Program;
use neap_spec::text::OsText;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

/// The bytes that may delimit a path in a shell command, an option or a list.
const SEPARATORS: &[u8] = b" \t\n\"'=:;,()<>|&";
/// Each entry costs a mount.
const MAX_ENTRIES: usize = 256;

#[derive(Clone, Default)]
pub struct JobPaths {
    uid: u32,
    gid: u32,
    umask: u32,
    directories: Vec<PathBuf>,
    outputs: Vec<PathBuf>,
    /// The program, its input, and `$TMPDIR`.
    needed: Vec<PathBuf>,
    /// Paths in the job's arguments and variables. They count only if the user owns them, or another user could plant
    /// one.
    mentioned: Vec<PathBuf>,
}

fn path(text: &OsText) -> &Path {
    Path::new(text.as_os_str())
}

impl JobPaths {
    pub fn of(program: &Program, uid: u32, gid: u32) -> Self {
        let directory = program.directory.as_ref().or(program.variable("HOME")).map_or(Path::new("/"), path);
        let from_there = |text: &OsText| directory.join(path(text));
        let words = program.command.iter().chain(program.variables().map(|(_, value)| value));
        let pieces = words.flat_map(|word| word.0.split(|byte| SEPARATORS.contains(byte)).chain([&word.0[..]]));
        let is_temporary = |piece: &&Path| [super::TMP, super::SHM].iter().any(|top| piece.starts_with(top));
        let executable = program.command.first().filter(|_| program.script.is_none());
        Self {
            uid,
            gid,
            umask: program.umask.unwrap_or(0o022),
            directories: vec![directory.to_owned()],
            outputs: program.options.output.iter().chain(&program.options.error).map(from_there).collect(),
            needed: executable
                .into_iter()
                .chain(&program.options.input)
                .chain(program.variable("TMPDIR"))
                .map(from_there)
                .collect(),
            mentioned: pieces
                .map(|piece| Path::new(OsStr::from_bytes(piece)))
                .filter(is_temporary)
                .map(Into::into)
                .collect(),
        }
    }

    /// Adds the targets of symbolic links. This can hang on a broken filesystem.
    pub fn resolved(mut self) -> Self {
        let _user = ActingAs::user(self.uid, self.gid);
        let resolve = |path: &PathBuf| {
            path.ancestors().find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)))
        };
        for paths in [&mut self.directories, &mut self.outputs, &mut self.needed, &mut self.mentioned] {
            paths.extend(paths.iter().take(MAX_ENTRIES).filter_map(resolve).collect::<Vec<_>>());
        }
        self
    }

    /// Whether `top` is the job's working directory. The job then keeps the host's.
    pub(super) fn works_in(&self, top: &Path) -> bool {
        self.directories.iter().any(|directory| directory == top)
    }

    /// The names in `top`, each with the owner that it must have, if any.
    pub(super) fn entries(&self, top: &Path) -> BTreeMap<&OsStr, Option<u32>> {
        let mentioned = self.mentioned.iter().filter_map(|path| Some((entry_of(path, top)?, Some(self.uid))));
        let certain = [&self.directories, &self.outputs, &self.needed].into_iter().flatten();
        mentioned.take(MAX_ENTRIES).chain(certain.filter_map(|path| Some((entry_of(path, top)?, None)))).collect()
    }

    /// Creates each output file, or its first folder, in the host's `top`, so that it outlasts the task. This sets the
    /// umask, so the calling thread must have its own.
    pub(super) fn create_outputs(&self, top: &Path) {
        let (_user, own_mask) =
            (ActingAs::user(self.uid, self.gid), umask(Mode::from_bits_truncate(self.umask & 0o777)));
        for output in &self.outputs {
            // The entry may exist. Any other failure recurs when the task opens the file, and is reported then.
            let _ = match entry_of(output, top).map(|name| top.join(name)) {
                Some(entry) if entry == *output => File::create_new(entry).map(drop),
                Some(entry) => fs::create_dir(entry),
                None => continue,
            };
        }
        umask(own_mask);
    }
}

fn entry_of<'a>(path: &'a Path, top: &Path) -> Option<&'a OsStr> {
    match path.strip_prefix(top).ok()?.components().next()? {
        Component::Normal(name) => Some(name),
        _ => None,
    }
}

/// A guard under which the calling thread accesses files, and creates sockets, as another user.
pub struct ActingAs(Uid, Gid);

impl ActingAs {
    pub fn user(uid: u32, gid: u32) -> Self {
        Self(setfsuid(Uid::from_raw(uid)), setfsgid(Gid::from_raw(gid)))
    }
}

impl Drop for ActingAs {
    fn drop(&mut self) {
        setfsuid(self.0);
        setfsgid(self.1);
    }
}

#[cfg(test)]
mod tests {
    use neap_spec::request::TaskOptions;

    use super::*;

    #[test]
    fn a_path_that_is_only_mentioned_must_belong_to_the_user() {
        let variables =
            [("KRB5CCNAME", "FILE:/tmp/krb5cc_7"), ("TMPDIR", "/tmp/user/7"), ("OTHER", "/var/tmp/x:/tmpx/y")];
        let program = Program {
            command: ["/tmp/bin/run", "--data=/tmp/data/a", "cat '/tmp/quoted' /tmp/../etc /tmp/work/b"]
                .map(Into::into)
                .into(),
            directory: Some("/tmp/work/inner".into()),
            options: TaskOptions { output: Some("/tmp/out.log".into()), ..TaskOptions::default() }.into(),
            environment: Some(variables.map(|(name, value)| (name.into(), value.into())).to_vec().into()),
            ..Program::default()
        };
        let job_paths = JobPaths::of(&program, 7, 7);
        let own = ["data", "krb5cc_7", "quoted"].map(|name| (OsStr::new(name), Some(7)));
        let anyones = ["bin", "out.log", "user", "work"].map(|name| (OsStr::new(name), None));
        assert_eq!(job_paths.entries(Path::new("/tmp")), own.into_iter().chain(anyones).collect());
        assert!(job_paths.entries(Path::new("/dev/shm")).is_empty() && !job_paths.works_in(Path::new("/tmp")));
    }
}
