//! Gives an image the job's user and groups by name, and the node's way of finding hosts.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};

use nix::unistd::{Group, User, getegid, geteuid, getgroups};

use super::root::replace_file;

const COPIED: [&str; 2] = ["/etc/resolv.conf", "/etc/hosts"];
const SHELLS: [&str; 2] = ["/bin/bash", "/bin/sh"];
/// Debian's `/etc/profile` resets `PATH`, so an SSH login has a copy in this variable.
pub const SAVED_PATH: &str = "NEAP_SSH_PATH";
const MAX_FILE_SIZE: u64 = 1 << 20;

/// What is read on the node, to be written in the image.
pub struct Accounts {
    user: Option<User>,
    groups: Vec<Group>,
    copies: Vec<(&'static str, Vec<u8>)>,
}

impl Accounts {
    pub fn of_this_process(home: Option<&Path>) -> Self {
        let mut gids = getgroups().unwrap_or_default();
        gids.retain(|&gid| gid != getegid());
        let user = User::from_uid(geteuid()).ok().flatten();
        Self {
            user: user.map(|user| User { dir: home.map_or(user.dir, Into::into), ..user }),
            groups: [getegid()].into_iter().chain(gids).filter_map(|gid| Group::from_gid(gid).ok().flatten()).collect(),
            copies: COPIED.into_iter().filter_map(|path| Some((path, fs::read(path).ok()?))).collect(),
        }
    }

    /// Writes the files in the new root, and returns the user's shell there.
    pub fn write(self) -> io::Result<PathBuf> {
        self.copies.iter().try_for_each(|(path, bytes)| replace_file(Path::new(path))?.write_all(bytes))?;
        if Path::new("/etc/profile.d").is_dir() {
            writeln!(replace_file(Path::new("/etc/profile.d/00-neap.sh"))?, "PATH=${{{SAVED_PATH}:-$PATH}}")?;
        }
        let own = self.user.as_ref().filter(|user| allows_login(user)).map(|user| user.shell.clone());
        let shell =
            own.into_iter().chain(SHELLS.map(Into::into)).find(|shell| shell.is_file()).unwrap_or(SHELLS[1].into());
        let Some(user) = &self.user else { return Ok(shell) };
        put_first("/etc/passwd", &[passwd_line(user, &shell)])?;
        // An account of the image's that has the same name may be locked.
        if Path::new("/etc/shadow").exists() {
            put_first("/etc/shadow", &[format!("{}:*:::::::", user.name)])?;
        }
        let line = |group: &Group| format!("{}:x:{}:{}", group.name, group.gid, user.name);
        put_first("/etc/group", &Vec::from_iter(self.groups.iter().map(line))).map(|()| shell)
    }
}

pub fn allows_login(user: &User) -> bool {
    user.shell.is_file() && !["nologin", "false", "true"].iter().any(|name| user.shell.ends_with(name))
}

pub fn passwd_line(User { name, uid, gid, dir, .. }: &User, shell: &Path) -> String {
    format!("{name}:x:{uid}:{gid}::{}:{}", dir.display(), shell.display())
}

/// Puts lines before the image's own, since a lookup takes the first that matches.
fn put_first(path: &str, lines: &[String]) -> io::Result<()> {
    let (path, mut text) = (Path::new(path), (lines.join("\n") + "\n").into_bytes());
    if path.is_file() {
        File::open(path)?.take(MAX_FILE_SIZE).read_to_end(&mut text)?;
    }
    replace_file(path)?.write_all(&without_tty(&text))
}

/// sshd gives each terminal to the group `tty` if there is one, which a user namespace cannot do.
pub fn without_tty(accounts: &[u8]) -> Vec<u8> {
    let lines = accounts.split_inclusive(|&byte| byte == b'\n');
    Vec::from_iter(lines.filter(|line| !line.starts_with(b"tty:"))).concat()
}
