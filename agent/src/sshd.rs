//! The stage that serves one SSH connection inside a task, with the node's own sshd, as the job's user.
//!
//! The coordinator has checked the caller, and the connection is this process's standard streams. The key that sshd asks
//! for and the key that it shows are both the caller's own, so nothing of the node's logins is used.

use std::fs::{self, File, Permissions};
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use neap_protocol::session::{SSH_READY, SshLogin};
use neap_spec::text::OsText;
use nix::pty::openpty;
use nix::sched::{CloneFlags, unshare};
use nix::sys::stat::fstat;
use nix::unistd::{Group, Uid, User, getegid, geteuid};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};

use crate::image::{accounts, own_tools};
use crate::shim::Stage;

const LOGIN: [&str; 3] = ["NEAP_SSH_USER", "NEAP_SSH_PRIVATE_KEY", "NEAP_SSH_PUBLIC_KEY"];
const FOLDERS: [&str; 5] = ["/usr/sbin", "/usr/bin", "/usr/lib/openssh", "/usr/libexec/openssh", "/usr/lib/ssh"];
/// The programs that OpenSSH has split from sshd since 9.8, each with the setting that names it.
const HELPERS: [(&str, &str); 2] = [("sshd-session", "SshdSessionPath"), ("sshd-auth", "SshdAuthPath")];
/// sshd sets these itself, for this connection.
const OF_THE_CONNECTION: [&str; 5] = ["TERM", "PWD", "SHELL", "DISPLAY", "SHLVL"];
/// sshd refuses a thousand.
const MAX_VARIABLES: usize = 900;
const IN_PLACE_OF_ROOT: Uid = Uid::from_raw(65_533);
const SETTINGS: &str = "UsePAM no\nStrictModes no\nAuthenticationMethods publickey\nPermitRootLogin yes\nPidFile none\n\
                        PrintMotd no\nPrintLastLog no\nUseDNS no\nLogLevel ERROR\nMaxSessions 64\nAcceptEnv LANG LC_*\n\
                        Subsystem sftp internal-sftp\n";

/// The node's sshd and its helpers.
pub fn programs() -> impl Iterator<Item = (&'static str, PathBuf)> {
    let find = |name| FOLDERS.iter().map(|folder| Path::new(folder).join(name)).find(|path| path.exists());
    ["sshd"].into_iter().chain(HELPERS.map(|(name, _)| name)).filter_map(move |name| Some((name, find(name)?)))
}

pub fn has_sshd() -> bool {
    programs().any(|(name, _)| name == "sshd")
}

/// The variables that carry a login to the stage.
pub fn variables(SshLogin { user, private_key, public_key }: &SshLogin) -> impl Iterator<Item = (OsText, OsText)> {
    LOGIN.into_iter().zip([user, private_key, public_key]).map(|(name, value)| (name.into(), value.as_str().into()))
}

/// The first line of output is [`SSH_READY`], or else why sshd cannot start.
pub fn run(is_in_image: bool) -> Result<()> {
    match prepare(is_in_image) {
        Ok((mut sshd, _files)) => {
            println!("{SSH_READY}");
            Ok(sshd.arg("-i").stderr(Stdio::null()).status().map(drop)?)
        }
        Err(error) => Ok(writeln!(io::stdout(), "{}", format!("{error:#}").replace('\n', " "))?),
    }
}

fn prepare(is_in_image: bool) -> Result<(Command, Vec<File>)> {
    let [name, private_key, public_key] = LOGIN.map(|name| std::env::var(name).unwrap_or_default());
    let user = User::from_uid(geteuid())?.context("the node has no name for the job's account")?;
    ensure!(user.name == name, "the job runs as {0}, not as {name}; put `{0}@` before the host", user.name);
    // As root, sshd wants an empty folder, and a second user id, which an image does not have.
    if user.uid.is_root() && is_in_image {
        disguise(&user, &User { uid: IN_PLACE_OF_ROOT, ..user.clone() })
            .context("root has no SSH in this image; use `neap exec`")?;
    } else if user.uid.is_root() {
        fs::create_dir_all("/run/sshd").context("cannot make /run/sshd")?;
    } else if !accounts::allows_login(&user) {
        // sshd runs every command through the account's shell, and some sites give accounts none on their nodes.
        disguise(&user, &user).context("your account has no shell on the node; use `neap exec`")?;
    } else if !can_keep_terminals() {
        // If this fails, sessions without a terminal still work.
        let _ = disguise(&user, &user);
    }
    let program = |name: &str| match is_in_image {
        true => Some(Path::new(own_tools::SCRIPTS).join(name)).filter(|script| script.exists()),
        false => programs().find(|(each, _)| *each == name).map(|(_, path)| path),
    };
    let sshd =
        program("sshd").context("the node has no sshd; ask for openssh-server there, which need not be running")?;
    let mut files = Vec::new();
    // sshd closes what it inherits, so it opens this process's.
    let mut keep = |text: &str| {
        let mut file = File::from(memfd_create("sshd", MemfdFlags::CLOEXEC)?);
        file.write_all(text.as_bytes()).and_then(|()| file.set_permissions(Permissions::from_mode(0o600)))?;
        let path = format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd());
        files.push(file);
        io::Result::Ok(path)
    };
    let mut config = format!("{SETTINGS}HostKey {}\nAuthorizedKeysFile {}\n", keep(&private_key)?, keep(&public_key)?);
    config.extend(HELPERS.iter().filter_map(|(name, key)| Some(format!("{key} {}\n", program(name)?.display()))));
    let config = keep(&format!("{config}SetEnv {}\n", settings_of_environment().join(" ")))?;
    let command = || {
        let mut command = Command::new(&sshd);
        command.args(["-e", "-f", &config]).env_clear();
        command
    };
    let tried = command().arg("-t").stdin(Stdio::null()).output().context("cannot run sshd; an image needs /bin/sh")?;
    ensure!(tried.status.success(), "sshd cannot start: {}", String::from_utf8_lossy(&tried.stderr).trim());
    Ok((command(), files))
}

/// sshd gives each terminal to the group `tty`, which only root can do where the kernel has not done it already.
fn can_keep_terminals() -> bool {
    let Ok(Some(tty)) = Group::from_name("tty") else { return true };
    let given = openpty(None, None).and_then(|terminal| fstat(terminal.slave));
    given.is_ok_and(|terminal| terminal.st_gid == tty.gid.as_raw())
}

/// The job's variables, as the arguments of `SetEnv`, which has no way to write a line break.
fn settings_of_environment() -> Vec<String> {
    let all = std::env::vars_os().filter_map(|(name, value)| name.into_string().ok().zip(value.into_string().ok()));
    let is_kept = |name: &str| {
        !(LOGIN.contains(&name)
            || OF_THE_CONNECTION.contains(&name)
            || name == Stage::VARIABLE
            || name.starts_with("SSH_"))
    };
    let path = std::env::var("PATH").ok().map(|path| (accounts::SAVED_PATH.to_owned(), path));
    let settings = path.into_iter().chain(all).filter(|(name, _)| is_kept(name));
    let settings = settings.map(|(name, value)| format!("{name}={value}"));
    let quoted = |setting: String| format!("\"{}\"", setting.replace('\\', "\\\\").replace('"', "\\\""));
    settings.filter(|setting| !setting.contains(['\n', '\r'])).map(quoted).take(MAX_VARIABLES).collect()
}

/// Shows sshd another entry for the account, in namespaces of its own.
fn disguise(user: &User, shown: &User) -> Result<()> {
    let usual = if Path::new("/bin/bash").exists() { "/bin/bash" } else { "/bin/sh" };
    let line = accounts::passwd_line(shown, if accounts::allows_login(user) { &user.shell } else { Path::new(usual) });
    let passwd = [line.as_bytes(), b"\n", &fs::read("/etc/passwd")?].concat();
    let (groups, gid) = (accounts::without_tty(&fs::read("/etc/group")?), getegid());
    unshare(CloneFlags::CLONE_NEWUSER | CloneFlags::CLONE_NEWNS)?;
    fs::write("/proc/self/setgroups", "deny")?;
    fs::write("/proc/self/uid_map", format!("{} {} 1", shown.uid, user.uid))?;
    fs::write("/proc/self/gid_map", format!("{gid} {gid} 1"))?;
    for (path, text) in [("/etc/passwd", passwd), ("/etc/group", groups)] {
        let copy = Path::new("/tmp").join(format!("neap-accounts-{}", uuid::Uuid::new_v4().simple()));
        File::create_new(&copy)?.write_all(&text)?;
        let mounted = rustix::mount::mount_bind(&copy, path);
        fs::remove_file(copy)?;
        mounted?;
    }
    // sshd can open the files only of a process that has no more capabilities than it.
    let none = CapabilitySet::empty();
    Ok(set_capabilities(None, CapabilitySets { effective: none, permitted: none, inheritable: none })?)
}
