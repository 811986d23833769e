//! Whether a node can find its GPUs, and confine its tasks.

use std::fs;
use std::time::Duration;

use neap_agent::Config;
use neap_common::text::counted;
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

use super::{Findings, Verdict, is_booted};

const DRIVER_PATIENCE: Duration = Duration::from_secs(20);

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

/// On a thread that is left behind if the driver hangs.
async fn check_driver() -> (Verdict, String) {
    let (sender, answer) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(Nvml::init().and_then(|nvml| nvml.device_count())));
    match tokio::time::timeout(DRIVER_PATIENCE, answer).await {
        Ok(Ok(Ok(count))) => (Verdict::Ok, format!("NVML finds {}", counted(count, "GPU"))),
        Ok(Ok(Err(NvmlError::LibloadingError(_) | NvmlError::LibraryNotFound | NvmlError::DriverNotLoaded))) => (
            Verdict::Warning,
            "there is no NVIDIA driver, so this is a CPU node; if it has GPUs, install it".to_owned(),
        ),
        Ok(Ok(Err(error))) => (Verdict::Fault, format!("NVML fails ({error}); try `nvidia-smi`, or reboot")),
        _ => (Verdict::Fault, "the driver does not answer; see `dmesg`, and reboot".to_owned()),
    }
}
