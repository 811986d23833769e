//! The binary on its own, copied away from the source tree.

use std::fs;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use nix::unistd::geteuid;

use crate::cluster::{Cluster, NEAP, assert_fails, current_nats_server, not_run, text};
use crate::programs::copy_program;

const NOBODY: u32 = 65534;

/// Builds a command for the copied binary. It never runs as root, since `get-nats-server` would then change this host.
fn copied_neap(cluster: &Cluster, line: &str) -> Command {
    let mut command = Command::new(cluster.path("bin/neap"));
    command.args(line.split_whitespace()).current_dir(&cluster.folder);
    command.env_clear().env("PATH", "/usr/bin:/bin").env("HOME", cluster.folder.path());
    if geteuid().is_root() {
        std::os::unix::fs::chown(&cluster.folder, Some(NOBODY), Some(NOBODY)).unwrap();
        command.uid(NOBODY).gid(NOBODY);
    }
    command
}

#[test]
fn a_copied_binary_says_how_to_get_nats_server_and_then_runs_jobs() {
    if ["/usr/bin", "/usr/sbin", "/usr/local/bin"].iter().any(|folder| Path::new(folder).join("nats-server").exists()) {
        return not_run("needs a host with no nats-server installed");
    }
    let mut cluster = Cluster::unstarted();
    copy_program(NEAP, &cluster.path("bin/neap"));
    copy_program(current_nats_server(), &cluster.path("brought"));
    let up = "up --dir state --simulate nodes=1";
    assert_fails(copied_neap(&cluster, up).output().unwrap(), 1, &["no nats-server", "run `neap get-nats-server`"]);

    let mut get = copied_neap(&cluster, "get-nats-server");
    assert_fails(get.env("NEAP_NATS_SERVER", "brougth").output().unwrap(), 1, &["brougth", "No such file"]);
    let got = get.env("NEAP_NATS_SERVER", cluster.path("brought")).output().unwrap();
    assert_eq!(Path::new(text(&got.stdout).trim()), cluster.path(".local/share/neap/nats-server"), "{got:?}");
    fs::remove_file(cluster.path("brought")).unwrap();
    cluster.start(copied_neap(&cluster, up));
    assert_eq!(cluster.script("run -g 2", "echo $CUDA_VISIBLE_DEVICES"), "0,1");
}

#[test]
fn every_command_has_a_man_page_with_its_example() {
    let cluster = Cluster::unstarted();
    cluster.neap("man-pages man");
    let help = cluster.neap("--help");
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1).take_while(|line| !line.is_empty());
    let commands = listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next());
    let commands: Vec<&str> = commands.filter(|command| *command != "help").chain(["limits-set"]).collect();
    assert!(commands.contains(&"submit"));
    for command in commands {
        assert!(cluster.read(&format!("man/neap-{command}.1")).contains(".SH EXAMPLE\n.nf\n\\&"), "{command}");
    }
    assert!(cluster.read("man/neap-drain.1").contains("\n\\&neap drain gpu\\-01:3\n"));
    assert!(!cluster.path("man/neap-shim.1").exists());
    assert_fails(cluster.attempt("man-pages policy.toml"), 1, &["cannot make policy.toml"]);
}

#[test]
fn completions_offer_the_public_commands_and_their_flags() {
    let cluster = Cluster::unstarted();
    let complete = |words: &str| {
        let call = r#"COMP_CWORD=$((${#COMP_WORDS[@]} - 1)); _neap neap "${COMP_WORDS[-1]}" "${COMP_WORDS[-2]}""#;
        let script = format!("source <('{NEAP}' completions bash); COMP_WORDS=({words}); {call}; echo $COMPREPLY");
        text(&Command::new("bash").args(["-c", &script]).output().unwrap().stdout).trim().to_owned()
    };
    assert_eq!(["neap subm", "neap run --gpu-m", "neap shi"].map(complete), ["submit", "--gpu-model", ""]);
    for shell in ["zsh", "fish"] {
        assert!(cluster.neap(&format!("completions {shell}")).contains("gpu-model"), "{shell}");
    }
}
