//! Whether a node can find its GPUs, and confine its tasks.

use std::fs;

use neap_agent::Config;
use neap_common::text::counted;

use super::{Findings, Verdict, is_booted};

impl Findings {
    pub(super) async fn node(&mut self, config: &Config) {
        let (verdict, message) = match config.simulate {
            Some(_) => (Verdict::Warning, "not checked, since this node's GPUs are simulated".to_owned()),
            None => check_driver().await,
        };
        self.add(verdict, "driver", message);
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
    }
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
