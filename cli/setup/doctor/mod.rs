//! `neap doctor`: checks whatever this host is configured to run. It changes nothing.

mod images;
mod network;
mod node;

use std::fs;
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use neap_files::text_file;
use neap_service::bus::NatsConfig;
use neap_service::tls::{self, Tls};
use neap_spec::text::counted;
use neap_spec::units::Time;
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::layout::{CHAIN, Component, KEY, Layout};
use super::units::{self, is_booted, unit_name};
use crate::commands::exit_code;
use crate::print;

/// A certificate with fewer days left gets a warning.
const RENEW_DAYS: u64 = 60;

#[derive(Clone, Copy, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Verdict {
    Ok,
    Warning,
    Fault,
}

#[derive(Serialize)]
struct Finding {
    verdict: Verdict,
    check: String,
    message: String,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

impl Findings {
    fn add(&mut self, verdict: Verdict, check: &str, message: impl Into<String>) {
        self.0.push(Finding { verdict, check: check.to_owned(), message: message.into() });
    }

    fn add_result(&mut self, check: &str, outcome: Result<String>) {
        match outcome {
            Ok(message) => self.add(Verdict::Ok, check, message),
            Err(error) => self.add(Verdict::Fault, check, format!("{error:#}")),
        }
    }

    fn count(&self, verdict: Verdict) -> u64 {
        self.0.iter().filter(|finding| finding.verdict == verdict).count() as u64
    }
}

pub async fn run(layout: &Layout, json: bool) -> Result<ExitCode> {
    let found = &mut Findings::default();
    if layout.config(Component::Nats).exists() && found.may_check(layout, Component::Nats) {
        let [certificate_file, key_file] = [CHAIN, KEY].map(|name| layout.secret(Component::Nats, name));
        found.certificate("nats", &Tls { certificate_file, key_file });
    }
    if let Some(config) = found.configuration::<neap_coordinator::Config>(layout, Component::Coordinator) {
        config.tls.iter().for_each(|tls| found.certificate("coordinator", tls));
        config.secret_file.iter().for_each(|file| found.secret("coordinator secret", file));
        found.access_to_nats("coordinator", &config.nats).await;
        found.nats_settings(&config).await;
        found.own_api(&config).await;
    }
    if let Some(config) = found.configuration::<neap_gateway::Config>(layout, Component::Gateway) {
        config.tls.iter().for_each(|tls| found.certificate("gateway", tls));
        found.access_to_nats("gateway", &config.nats).await;
    }
    if let Some(config) = found.configuration::<neap_agent::Config>(layout, Component::Agent) {
        found.access_to_nats("agent", &config.nats).await;
        found.node(&config).await;
    }
    if let Some(config) = found.configuration::<crate::login_node::Config>(layout, Component::LoginNode) {
        found.secret("login-node key", &config.key_file);
    }
    if found.count(Verdict::Warning) == found.0.len() as u64 {
        found.own_login(layout).await;
    }
    if json {
        print::json(&found.0)?
    } else {
        found.print()?
    }
    Ok(exit_code(found.count(Verdict::Fault) == 0))
}

impl Findings {
    fn print(&self) -> Result<()> {
        let row = |Finding { verdict, check, message }: &Finding| {
            let word = match verdict {
                Verdict::Ok => "ok",
                Verdict::Warning => "warning",
                Verdict::Fault => "FAULT",
            };
            vec![word.to_owned(), check.clone(), print::joined(message.split_whitespace(), " ")]
        };
        print::table(&[], self.0.iter().map(row))?;
        let (faults, warnings) = (self.count(Verdict::Fault), self.count(Verdict::Warning));
        print::note(format!("{}, {}", counted(faults, "fault"), counted(warnings, "warning")));
        Ok(())
    }

    /// Returns whether this user can read the service's keys, and if so checks its systemd unit.
    fn may_check(&mut self, layout: &Layout, component: Component) -> bool {
        let keys = fs::read_dir(layout.root.join(component.name()));
        if keys.is_err_and(|error| error.kind() == ErrorKind::PermissionDenied) {
            self.add(Verdict::Warning, component.name(), "not checked, since its keys are closed to you; use sudo");
            return false;
        }
        if layout.is_system && is_booted() {
            self.unit(layout, component);
        }
        true
    }

    fn unit(&mut self, layout: &Layout, component: Component) {
        let (check, unit) = (format!("{} unit", component.name()), unit_name(component));
        let keys =
            fs::read_dir(layout.root.join(component.name())).into_iter().flatten().flatten().map(|key| key.path());
        let started = units::started_at(component).unwrap_or(i64::MAX);
        let is_newer = |file: &PathBuf| file.metadata().is_ok_and(|file| file.mtime() > started);
        match (check_unit(component), keys.chain([layout.config(component)]).find(is_newer)) {
            (Ok(_), Some(file)) => {
                let message = format!("{} has changed since it started; `systemctl restart {unit}`", file.display());
                self.add(Verdict::Warning, &check, message);
            }
            (outcome, _) => self.add_result(&check, outcome),
        }
    }

    fn configuration<T: DeserializeOwned>(&mut self, layout: &Layout, component: Component) -> Option<T> {
        let file = Some(layout.config(component)).filter(|file| file.exists() && self.may_check(layout, component))?;
        let check = format!("{} configuration", component.name());
        text_file::read_toml(&file).map_err(|error| self.add_result(&check, Err(error))).ok()
    }

    fn secret(&mut self, check: &str, file: &Path) {
        let shown = file.display();
        let look = || {
            let mode =
                fs::metadata(file).with_context(|| format!("cannot read {shown}; `neap join` writes it"))?.mode();
            ensure!(mode & 0o007 == 0, "every user can open {shown}; `chmod o= {shown}`, and replace the key");
            Ok(format!("{shown} is private"))
        };
        self.add_result(check, look());
    }

    fn certificate(&mut self, service: &str, tls: &Tls) {
        self.secret(&format!("{service} TLS key"), &tls.key_file);
        let check = format!("{service} certificate");
        match tls.acceptor() {
            Ok(_) => self.expiry(&check, &tls.certificate_file, "`neap init --renew` on the first server renews it"),
            Err(error) => self.add_result(&check, Err(error)),
        }
    }

    fn expiry(&mut self, check: &str, file: &Path, remedy: &str) {
        let (end, now) = match first_expiry(file) {
            Ok(end) => (end, Time::now()),
            Err(error) => return self.add_result(check, Err(error)),
        };
        let (date, days) = (end.rfc3339(), end.since(now).as_secs() / 86_400);
        match days {
            _ if end <= now => self.add(Verdict::Fault, check, format!("it expired at {date}; {remedy}")),
            ..RENEW_DAYS => self.add(Verdict::Warning, check, format!("it expires at {date}; {remedy}")),
            _ => self.add(Verdict::Ok, check, format!("valid for {}", counted(days, "more day"))),
        }
    }

    async fn access_to_nats(&mut self, service: &str, nats: &NatsConfig) {
        match nats.credentials_file.as_ref().or(nats.token_file.as_ref()) {
            Some(file) => self.secret(&format!("{service} credentials"), file),
            None => self.add(Verdict::Warning, service, "it has no NATS key; `neap init` sets up a cluster that has"),
        }
        if let Some(file) = &nats.ca_file {
            self.expiry(&format!("{service}'s authority"), file, "replace all keys, as docs/admin/operations.md says");
        }
        self.reach_nats(service, nats).await;
    }
}

fn first_expiry(file: &Path) -> Result<Time> {
    let end = |certificate: &_| {
        let (_, parsed) = x509_parser::parse_x509_certificate(certificate)
            .map_err(|_| anyhow!("{} has a damaged certificate; write it again", file.display()))?;
        anyhow::Ok(Time(u64::try_from(parsed.validity().not_after.timestamp()).unwrap_or(0) * 1000))
    };
    tls::read_certificates(file)?.iter().try_fold(Time(u64::MAX), |first, each| Ok(first.min(end(each)?)))
}

fn check_unit(component: Component) -> Result<String> {
    let (unit, is) = (unit_name(component), |state| units::is(state, component));
    ensure!(is("active"), "it is not running; `systemctl enable --now {unit}`, and see `journalctl -u {unit}`");
    ensure!(is("enabled"), "it will not start after a reboot; `systemctl enable {unit}`");
    Ok("running and enabled".to_owned())
}
