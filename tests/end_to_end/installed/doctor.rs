//! `neap doctor`, on hosts with one thing wrong at a time.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;

use serde_json::Value;

use super::Installed;
use crate::cluster::eventually;

impl Installed {
    /// Waits for a finding, and checks that the command fails exactly when some finding is a fault.
    #[track_caller]
    fn expect_finding(&self, host: &str, verdict: &str, check: &str, words: &str) {
        eventually(|| {
            let done = self.attempt(&format!("doctor --dir {host} --json"));
            let findings: Vec<Value> = serde_json::from_slice(&done.stdout).unwrap();
            assert_eq!(done.status.success(), findings.iter().all(|finding| finding["verdict"] != "fault"));
            let has = |finding: &Value, key: &str, text: &str| finding[key].as_str().unwrap().contains(text);
            let is_it = |each: &Value| {
                has(each, "verdict", verdict) && has(each, "check", check) && has(each, "message", words)
            };
            findings.iter().any(is_it).then_some(()).ok_or(format!("{findings:#?}"))
        });
    }

    fn give_certificate_ending_in(&self, part: &str, days: i64) {
        let (key, mut params) = (rcgen::KeyPair::generate().unwrap(), rcgen::CertificateParams::default());
        let end = neap_spec::units::Time::now().0 as i64 / 1000 + days * 86_400;
        params.not_after = rcgen::date_time_ymd(1970, 1, 1) + std::time::Duration::from_secs(end as u64);
        fs::write(self.path(&format!("s1/{part}/tls.pem")), params.self_signed(&key).unwrap().pem()).unwrap();
        fs::write(self.path(&format!("s1/{part}/tls.key")), key.serialize_pem()).unwrap();
    }
}

#[test]
fn doctor_names_each_fault_and_its_remedy() {
    let mut site = Installed::running(1);
    ["s1", "n1"].iter().for_each(|host| drop(site.neap(&format!("doctor --dir {host}"))));
    site.expect_finding("nowhere", "ok", "client", "knows you as");
    site.expect_finding("n1", "warning", "driver", "simulated");
    site.expect_finding("s1", "ok", "nodes", "1 node in service");
    site.neap("drain n1");
    site.expect_finding("s1", "warning", "nodes", "n1 is drained");
    site.configure("n1/agent", &format!("prolog = '/no/such/script'\nhealth = {:?}", site.path("policy.toml")));
    site.expect_finding("n1", "fault", "prolog script", "cannot find /no/such/script");
    site.expect_finding("n1", "fault", "health script", "chmod +x");

    site.give_certificate_ending_in("gateway", 10);
    site.expect_finding("s1", "warning", "gateway certificate", "--renew");
    site.give_certificate_ending_in("gateway", -1);
    site.expect_finding("s1", "fault", "gateway certificate", "expired");
    fs::set_permissions(site.path("n1/agent/nats.creds"), Permissions::from_mode(0o644)).unwrap();
    site.expect_finding("n1", "fault", "agent credentials", "chmod");
    site.neap("nodes remove n1");
    site.expect_finding("n1", "fault", "agent to", "revoked");
    site.configure("s1/gateway", "lisen = 1");
    site.expect_finding("s1", "fault", "gateway configuration", "lisen");

    site.edit("s1/nats.conf", ", sync_interval: always", "");
    site.start("s1/nats");
    site.expect_finding("s1", "fault", "NATS on", "sync_interval: always");
    site.kill("s1/coordinator");
    site.expect_finding("s1", "fault", "coordinator API", "journalctl");
    site.give_certificate_ending_in("nats", 100);
    site.start("s1/nats");
    site.expect_finding("n1", "fault", "agent to", "check its certificate");
    site.kill("s1/nats");
    site.expect_finding("n1", "fault", "agent to", "firewall");
}
