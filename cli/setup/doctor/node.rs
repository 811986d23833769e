//! Whether a node can find its GPUs and scripts, and confine its tasks.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use neap_agent::Config;
use neap_spec::environment::SYSTEM_PATH;
use neap_spec::text::counted;

use super::{Findings, Verdict, is_booted};
use crate::setup::units::NEEDRESTART_FILE;

impl Findings {
    pub(super) async fn node(&mut self, config: &Config) {
        if let Err(error) = config.check() {
            self.add_result("agent configuration", Err(error));
        }
        for (key, script) in config.scripts() {
            self.add_result(&format!("{key} script"), check_script(script));
        }
        let (verdict, message) = match config.simulate {
            Some(_) => (Verdict::Warning, "not checked, since this node's GPUs are simulated".to_owned()),
            None => check_driver().await,
        };
        self.add(verdict, "driver", message);
        self.images(config, verdict == Verdict::Ok);
        if !neap_agent::has_sshd() {
            self.add(Verdict::Warning, "ssh", "ssh cannot enter jobs here; install openssh-server, which need not run");
        }
        let controllers = fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").unwrap_or_default();
        let has = |wanted| controllers.split_whitespace().any(|each| each == wanted);
        let (verdict, message) = if !is_booted() {
            (Verdict::Warning, "systemd is not running, so jobs are not confined")
        } else if has("memory") && has("cpuset") {
            (Verdict::Ok, "version 2, with the memory and cpuset controllers")
        } else {
            (Verdict::Warning, "memory or cores may not be confined; boot with systemd.unified_cgroup_hierarchy=1")
        };
        self.add(verdict, "cgroups", message);
        if is_booted() && !is_installed("nft") {
            self.add(
                Verdict::Warning,
                "ports",
                "other users can reach jobs' ports; install nftables, and restart the agent",
            );
        }
        if is_booted() && is_installed("needrestart") && !Path::new(NEEDRESTART_FILE).exists() {
            let remedy = format!("copy systemd/needrestart.conf from neap's source to {NEEDRESTART_FILE}");
            self.add(Verdict::Warning, "needrestart", format!("an upgrade of a library may end jobs; {remedy}"));
        }
    }
}

fn is_installed(program: &str) -> bool {
    SYSTEM_PATH.split(':').any(|folder| Path::new(folder).join(program).exists())
}

fn check_script(script: &Path) -> Result<String> {
    let shown = script.display();
    let remedy = "it would drain the node, so put it there, or take it out of agent.toml";
    let file = fs::metadata(script).map_err(|error| anyhow!("cannot find {shown} ({error}); {remedy}"))?;
    ensure!(file.is_file() && file.mode() & 0o111 != 0, "{shown} cannot be run; make it a file, and `chmod +x` it");
    Ok(format!("{shown} can be run"))
}

async fn check_driver() -> (Verdict, String) {
    match neap_agent::count_gpus().await {
        Ok(Some(count)) => (Verdict::Ok, format!("NVML finds {}", counted(count, "GPU"))),
        Ok(None) => (
            Verdict::Warning,
            "there is no NVIDIA driver, so this is a CPU node; if it has GPUs, install it".to_owned(),
        ),
        Err(error) => (Verdict::Fault, error.to_string()),
    }
}
