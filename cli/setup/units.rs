//! Installs the accounts and systemd units that a host needs, unless a package has done so.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

use super::layout::{Component, Layout};
use crate::{files, nats_server, print};

const ACCOUNTS: &str = include_str!("../../systemd/neap.sysusers");
/// Installed even without needrestart, which may be added later.
pub const NEEDRESTART_FILE: &str = "/etc/needrestart/conf.d/neap.conf";
const NEEDRESTART: &str = include_str!("../../systemd/needrestart.conf");
const UNITS: [(Component, &str, &str); 7] = [
    (Component::Nats, "neap-nats.service", include_str!("../../systemd/neap-nats.service")),
    (Component::Coordinator, "neap-coordinator.service", include_str!("../../systemd/neap-coordinator.service")),
    (Component::Coordinator, "neap-mail.socket", include_str!("../../systemd/neap-mail.socket")),
    (Component::Coordinator, "neap-mail@.service", include_str!("../../systemd/neap-mail@.service")),
    (Component::Gateway, "neap-gateway.service", include_str!("../../systemd/neap-gateway.service")),
    (Component::Agent, "neap-agent.service", include_str!("../../systemd/neap-agent.service")),
    (Component::LoginNode, "neap-login-node.service", include_str!("../../systemd/neap-login-node.service")),
];

pub fn unit_name(component: Component) -> String {
    format!("neap-{}", component.name())
}

pub fn is_booted() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// `state` is `active` or `enabled`.
pub fn is(state: &str, component: Component) -> bool {
    run(Command::new("systemctl").args([&format!("is-{state}"), "--quiet", &unit_name(component)])).is_ok()
}

/// Returns when the service started, in seconds since 1970. systemd before version 251 cannot report this.
pub fn started_at(component: Component) -> Option<i64> {
    let question = ["show", "--property=ExecMainStartTimestamp", "--value", "--timestamp=unix", &unit_name(component)];
    let answer = Command::new("systemctl").args(question).output().ok()?.stdout;
    String::from_utf8(answer).ok()?.trim().strip_prefix('@')?.parse().ok()
}

pub fn install(layout: &Layout, components: &[Component]) -> Result<()> {
    if !layout.is_system {
        return Ok(());
    }
    ensure!(Path::new("/etc/systemd/system").is_dir(), "this host has no systemd; install it, or give --dir");
    for (component, file, text) in UNITS.into_iter().filter(|(component, ..)| components.contains(component)) {
        let is_packaged =
            ["/lib", "/usr/lib"].iter().any(|top| Path::new(top).join("systemd/system").join(file).exists());
        let (usual, found) = match component {
            _ if is_packaged => continue,
            Component::Nats => ("/usr/sbin/nats-server", nats_server::find()?),
            _ => ("/usr/bin/neap", std::env::current_exe()?),
        };
        let text = match text.contains(usual) {
            true => text.replace(usual, &copy_for_service(found, usual)?.to_string_lossy()),
            false => text.to_owned(),
        };
        files::write(&Path::new("/etc/systemd/system").join(file), text.as_bytes(), 0o644, None)?;
    }
    let exemption = Path::new(NEEDRESTART_FILE);
    if components.contains(&Component::Agent) && !exemption.exists() {
        exemption.parent().map_or(Ok(()), fs::create_dir_all).context("cannot make needrestart's folder in /etc")?;
        files::write(exemption, NEEDRESTART.as_bytes(), 0o644, None)?;
    }
    let accounts = ACCOUNTS.lines().filter(|line| !line.trim().is_empty() && !line.starts_with('#'));
    run(Command::new("systemd-sysusers").arg("--inline").args(accounts))?;
    if is_booted() { run(Command::new("systemctl").arg("daemon-reload")) } else { Ok(()) }
}

/// Copies a program to /usr/local/bin unless it is under /usr. A service cannot see into home folders, and must not run
/// a program that a user can replace.
fn copy_for_service(program: PathBuf, usual: &str) -> Result<PathBuf> {
    if program.canonicalize()?.starts_with("/usr") {
        return Ok(program);
    }
    let copy = Path::new("/usr/local/bin").join(Path::new(usual).file_name().unwrap_or_default());
    files::write(&copy, &fs::read(&program)?, 0o755, None)?;
    print::note(format!("copied {} to {}, for the service", program.display(), copy.display()));
    Ok(copy)
}

fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let output = command.output().with_context(|| format!("cannot run {program}; it comes with systemd"))?;
    ensure!(output.status.success(), "{program} failed: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}

pub fn say_how_to_start(layout: &Layout, components: &[Component], was_set_up: bool) {
    let by_hand = |&component: &Component| {
        let program =
            if component == Component::Nats { "nats-server".to_owned() } else { format!("neap {}", component.name()) };
        format!("\n  {program} --config {}", print::shell_word(&layout.config(component).to_string_lossy()))
    };
    let units = print::joined(components.iter().map(|&component| unit_name(component)), " ");
    let needs_restart = was_set_up || layout.is_system && components.iter().any(|&component| is("active", component));
    print::note(match (layout.is_system, needs_restart) {
        (true, false) => format!("next: sudo systemctl enable --now {units}"),
        (true, true) => format!("next: sudo systemctl restart {units}"),
        (false, _) => format!("next, start or restart:{}", print::joined(components.iter().map(by_hand), "")),
    });
}
