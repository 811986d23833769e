//! Types every command of the README and the user guide into a real shell, in order.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::Path;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::cluster::{Cluster, NEAP, nats_server, signal};
use crate::terminal::Terminal;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");
/// The first line of a block that is not for this test. `make test-torch` runs those of the second kind.
const ELSEWHERE: [&str; 2] = ["# Needs real GPUs", "# Needs PyTorch"];

fn commands(page: &str) -> Vec<String> {
    let text = fs::read_to_string(Path::new(SOURCE).join(page)).unwrap().replace("\\\n", "");
    let blocks = text.split("```sh\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let blocks = blocks.filter(|block| !ELSEWHERE.iter().any(|mark| block.starts_with(mark)));
    blocks.flat_map(str::lines).map(str::to_owned).collect()
}

/// `neap up`, in the first of two terminals.
struct Running(Terminal);

impl Drop for Running {
    fn drop(&mut self) {
        signal(self.0.child.0.id(), Signal::SIGTERM);
        let _ = self.0.child.0.wait();
    }
}

fn follow(page: &str) {
    let home = Cluster::unstarted();
    fs::create_dir_all(home.path("target/release")).unwrap();
    symlink(NEAP, home.path("target/release/neap")).unwrap();
    assert!(
        Command::new("cp")
            .current_dir(SOURCE)
            .args(["-R", "docs", "examples"])
            .arg(home.path(""))
            .status()
            .unwrap()
            .success()
    );
    let bash = |words: &[&str]| {
        let mut bash = Command::new("bash");
        bash.args(["--norc", "--noediting"]).args(words).current_dir(home.path("")).env("HOME", home.path(""));
        for name in ["NEAP_URL", "NEAP_TOKEN", "XDG_STATE_HOME", "XDG_CONFIG_HOME"] {
            bash.env_remove(name);
        }
        Terminal::open(bash.env("NEAP_NATS_SERVER", nats_server()))
    };
    let (shell, mut cluster) = (bash(&[]), None);
    shell.press("PS1='[exit''ed $?]'\n");
    shell.see("[exited 0]");
    let ci = fs::read_to_string(Path::new(SOURCE).join(".ci/run")).unwrap();
    for line in commands(page) {
        let command = line.split(" # ").next().unwrap().trim();
        if command.starts_with("make ") {
            assert!(ci.lines().any(|each| each.ends_with(command)), "CI does not run `{command}`");
        } else if command.starts_with("neap up ") {
            cluster.insert(Running(bash(&["-c", &format!("exec target/release/{command}")]))).0.see("ready: ");
        } else {
            shell.press(&format!("{line}\n{}", if line.contains("# `exit`") { "exit\n" } else { "" }));
            let is_endless = line.contains("until Ctrl-C");
            if is_endless {
                shell.see("STATE");
                shell.press("\x03");
            }
            let shown = shell.see("[exited ");
            assert_eq!(shell.see("]"), if is_endless { "130" } else { "0" }, "{shown}");
        }
    }
    assert!(cluster.is_some(), "{page} has no commands");
}

#[test]
fn every_command_of_the_readme_works() {
    follow("README.md");
}

#[test]
fn every_command_of_the_user_guide_works() {
    follow("docs/getting-started/first-jobs.md");
}
