//! What a job names in the host's `/tmp` or `/dev/shm`, and so must still find there.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};

use neap_spec::program::Program;
use neap_spec::text::OsText;
use nix::sys::stat::{Mode, umask};
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

/// What may stand around a path in a shell's command, an option or a list.
const SEPARATORS: &[u8] = b" \t\n\"'=:;,()<>|&";
/// Each is a mount.
const MOST_ENTRIES: usize = 256;

#[derive(Clone, Default)]
pub struct Named {
    uid: u32,
    gid: u32,
    umask: u32,
    directories: Vec<PathBuf>,
    outputs: Vec<PathBuf>,
    /// The program, and `$TMPDIR`.
    needed: Vec<PathBuf>,
    /// In its arguments and variables. These count only if they are the user's own, or a stranger could plant one.
    mentioned: Vec<PathBuf>,
}

fn path(text: &OsText) -> &Path {
    Path::new(text.as_os_str())
}

impl Named {
    pub fn by(program: &Program, uid: u32, gid: u32) -> Self {
        let variable = |wanted: &[u8]| program.variables().find(|(name, _)| name.0 == wanted).map(|(_, value)| value);
        let directory = program.directory.as_ref().or(variable(b"HOME")).map_or(Path::new("/"), path);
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
            outputs: program.output.iter().chain(&program.error).map(from_there).collect(),
            needed: executable.into_iter().chain(variable(b"TMPDIR")).map(from_there).collect(),
            mentioned: pieces
                .map(|piece| Path::new(OsStr::from_bytes(piece)))
                .filter(is_temporary)
                .map(Into::into)
                .collect(),
        }
    }

    /// Adds where links lead. A filesystem can hang it.
    pub fn resolved(mut self) -> Self {
        let _user = ActingAs::user(self.uid, self.gid);
        let resolve = |path: &PathBuf| {
            path.ancestors().find_map(|start| Some(start.canonicalize().ok()?.join(path.strip_prefix(start).ok()?)))
        };
        for paths in [&mut self.directories, &mut self.outputs, &mut self.needed, &mut self.mentioned] {
            paths.extend(paths.iter().take(MOST_ENTRIES).filter_map(resolve).collect::<Vec<_>>());
        }
        self
    }

    /// A job that is started in `/tmp` itself has asked for the host's.
    pub(super) fn works_in(&self, top: &Path) -> bool {
        self.directories.iter().any(|directory| directory == top)
    }

    /// The names in `top`, each with the owner that it must have, if any.
    pub(super) fn entries(&self, top: &Path) -> BTreeMap<&OsStr, Option<u32>> {
        let mentioned = self.mentioned.iter().filter_map(|path| Some((entry_of(path, top)?, Some(self.uid))));
        let certain = [&self.directories, &self.outputs, &self.needed].into_iter().flatten();
        mentioned.take(MOST_ENTRIES).chain(certain.filter_map(|path| Some((entry_of(path, top)?, None)))).collect()
    }

    /// Output must outlast the task, so its file, or the first folder on its way, is made in the host's `top`.
    /// This sets the umask, so the calling thread must have its own.
    pub(super) fn create_outputs(&self, top: &Path) {
        let (_user, own_mask) =
            (ActingAs::user(self.uid, self.gid), umask(Mode::from_bits_truncate(self.umask & 0o777)));
        for output in &self.outputs {
            // It may be there already. Any other failure comes again when the task opens it, and is reported then.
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

/// While this lasts, the calling thread has only that user's rights to files, and owns its new sockets as that user.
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
    use super::*;

    #[test]
    fn only_what_the_job_must_have_is_taken_from_any_owner() {
        let variables =
            [("KRB5CCNAME", "FILE:/tmp/krb5cc_7"), ("TMPDIR", "/tmp/user/7"), ("OTHER", "/var/tmp/x:/tmpx/y")];
        let program = Program {
            command: ["/tmp/bin/run", "--data=/tmp/data/a", "cat '/tmp/quoted' /tmp/../etc /tmp/work/b"]
                .map(Into::into)
                .into(),
            directory: Some("/tmp/work/inner".into()),
            output: Some("/tmp/out.log".into()),
            environment: Some(variables.map(|(name, value)| (name.into(), value.into())).to_vec().into()),
            ..Program::default()
        };
        let named = Named::by(&program, 7, 7);
        let own = ["data", "krb5cc_7", "quoted"].map(|name| (OsStr::new(name), Some(7)));
        let anyones = ["bin", "out.log", "user", "work"].map(|name| (OsStr::new(name), None));
        assert_eq!(named.entries(Path::new("/tmp")), own.into_iter().chain(anyones).collect());
        assert!(named.entries(Path::new("/dev/shm")).is_empty() && !named.works_in(Path::new("/tmp")));
    }
}
