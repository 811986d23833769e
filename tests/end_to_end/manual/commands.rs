//! Types every command of the README and the first guide into a real shell, in order.
//!
//! Each command must exit 0, and must print every phrase that its comment puts in double quotes.

use std::fs;
use std::os::unix::fs::symlink;
use std::process::Command;

use nix::sys::signal::Signal;

use super::{SOURCE, code_blocks, read};
use crate::cluster::{Cluster, NEAP, eventually, nats_server, signal, succeed};
use crate::terminal::Terminal;

/// Commands that change nothing, and so can be repeated until the cluster has caught up with the page.
const READ_ONLY: [&str; 3] = ["neap jobs", "neap logs", "neap why"];

/// `neap up`, in the first of two terminals.
struct RunningCluster(Terminal);

impl Drop for RunningCluster {
    fn drop(&mut self) {
        signal(self.0.child.0.id(), Signal::SIGTERM);
        let _ = self.0.child.0.wait();
    }
}

/// A home folder that looks like the source folder after `make build`.
fn built_checkout() -> Cluster {
    let home = Cluster::unstarted();
    fs::create_dir_all(home.path("target/release")).unwrap();
    symlink(NEAP, home.path("target/release/neap")).unwrap();
    let mut copy = Command::new("cp");
    copy.current_dir(SOURCE).args(["-R", "docs", "examples"]).arg(home.path(""));
    succeed(copy);
    home
}

fn open_bash(home: &Cluster, arguments: &[&str]) -> Terminal {
    let mut bash = Command::new("bash");
    bash.args(["--norc", "--noediting"]).args(arguments).current_dir(home.path("")).env("HOME", home.path(""));
    for name in ["NEAP_URL", "NEAP_TOKEN", "XDG_STATE_HOME", "XDG_CONFIG_HOME"] {
        bash.env_remove(name);
    }
    Terminal::open(bash.env("NEAP_NATS_SERVER", nats_server()))
}

/// Types one command, and compares its output with its comment.
fn type_and_check(shell: &Terminal, command: &str, comment: &str) -> Result<(), String> {
    shell.press(&format!("{command}\n"));
    if comment.contains("`exit`") {
        shell.press("exit\n");
    }
    // The terminal's echo of the command must not pass for its output.
    shell.see(command);
    let output = shell.see("[exited ");
    assert_eq!(shell.see("]"), "0", "`{command}` failed: {output}");
    match comment.split('"').skip(1).step_by(2).find(|phrase| !output.contains(phrase)) {
        Some(phrase) => Err(format!("`{command}` did not print {phrase:?}: {output}")),
        None => Ok(()),
    }
}

fn follow(page: &str) {
    let home = built_checkout();
    let (shell, mut cluster) = (open_bash(&home, &[]), None);
    // The quotes keep the echo of this line from looking like a prompt.
    shell.press("PS1='[exit''ed $?]'\n");
    shell.see("[exited 0]");
    for line in code_blocks(page, "sh").concat().replace("\\\n", "").lines() {
        let (command, comment) = line.split_once(" # ").unwrap_or((line, ""));
        let command = command.trim();
        if command.starts_with("make ") {
            assert!(read(".ci/run").lines().any(|each| each.ends_with(command)), "CI does not run `{command}`");
        } else if command.starts_with("neap up ") {
            let terminal = open_bash(&home, &["-c", &format!("exec target/release/{command}")]);
            cluster.insert(RunningCluster(terminal)).0.see("ready: ");
        } else if READ_ONLY.iter().any(|start| command.starts_with(start)) {
            eventually(|| type_and_check(&shell, command, comment));
        } else {
            type_and_check(&shell, command, comment).unwrap();
        }
    }
    assert!(cluster.is_some(), "{page} has no commands");
}

#[test]
fn every_command_of_the_readme_does_what_it_says() {
    follow("README.md");
}

#[test]
fn every_command_of_the_first_guide_does_what_it_says() {
    follow("docs/getting-started/first-jobs.md");
}
