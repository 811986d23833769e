//! Whether a node can run images. A cluster may have no use for them, so what is missing is only a warning.

use std::fs;
use std::path::Path;

use neap_agent::Config;

use super::{Findings, Verdict};

const APPARMOR_PROFILE: &str = "/etc/apparmor.d/neap";

impl Findings {
    pub(super) fn images(&mut self, config: &Config, has_gpus: bool) {
        let is_set = |key: &str, value| {
            let text = fs::read_to_string(Path::new("/proc/sys").join(key.replace('.', "/")));
            text.is_ok_and(|text| text.trim() == value)
        };
        let mut problems = Vec::new();
        let missing = neap_agent::missing_tools();
        if !missing.is_empty() {
            problems.push(format!("no job with an image is placed here; install {}", missing.join(" and ")));
        }
        for (key, value) in [("user.max_user_namespaces", 65_536), ("kernel.unprivileged_userns_clone", 1)] {
            if is_set(key, "0") {
                problems.push(format!("jobs cannot make user namespaces; set {key}={value} in /etc/sysctl.d"));
            }
        }
        if is_set("kernel.apparmor_restrict_unprivileged_userns", "1") && !Path::new(APPARMOR_PROFILE).exists() {
            problems.push(format!(
                "AppArmor denies jobs their user namespaces; copy systemd/apparmor from neap's source to \
                 {APPARMOR_PROFILE}, and load it with `apparmor_parser -r`"
            ));
        }
        problems
            .extend(has_gpus.then(|| neap_agent::check_cdi(config).err()).flatten().map(|error| format!("{error:#}")));
        if problems.is_empty() {
            self.add(Verdict::Ok, "images", "skopeo and umoci are installed, and user namespaces are allowed");
        }
        problems.into_iter().for_each(|problem| self.add(Verdict::Warning, "images", problem));
    }
}
