//! State that must come through the faults whole: a spent budget, a job that was put first, a reservation, what jobs
//! used, and the mail that tells of each job's end.

use std::collections::BTreeMap;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use neap_protocol::api::{Explanation, JobDetail, JobView, LimitsView, ReservationView};
use neap_spec::states::JobState;

use crate::cluster::Cluster;
use crate::job::MODEL;

/// The user whose budget is spent, and the name of that user's job.
pub const SPENDER: &str = "spender";
/// The subject goes in one write, so that two mails cannot mix.
const SENDMAIL: &str = "#!/bin/sh\nexec /bin/grep '^Subject:' >>mail\n";

pub fn install_sendmail(folder: &Path) -> Result<()> {
    fs::write(folder.join("sendmail"), SENDMAIL)?;
    Ok(fs::set_permissions(folder.join("sendmail"), fs::Permissions::from_mode(0o755))?)
}

pub fn set_up(cluster: &Cluster) -> Result<()> {
    let run = |line: &str| {
        let output = cluster.neap(line).output()?;
        ensure!(output.status.success(), "`neap {line}` failed");
        Ok(String::from_utf8(output.stdout)?)
    };
    run(&format!("reservations set all --nodes n[1-5] --user ada,bo,cy,{SPENDER},{MODEL} --until +1d"))?;
    run(&format!("run -g 4 --user {SPENDER} -- /bin/sleep 1"))?;
    cluster.await_json("limits", |limits: &LimitsView| limits.budgets.iter().any(|budget| budget.spent))?;
    let held = run(&format!("submit -g 1 --user {SPENDER} --name {SPENDER} -- /bin/true"))?;
    run(&format!("expedite {held}")).map(drop)
}

/// Checks what [`set_up`] made, and then cancels its job.
pub fn check_kept(cluster: &Cluster) -> Result<()> {
    let reservations: Vec<ReservationView> = cluster.await_json("reservations", |_| true)?;
    ensure!(matches!(&reservations[..], [all] if all.active && all.nodes.len() == 5), "{reservations:?}");
    let held: Vec<JobView> = cluster.await_json(&format!("jobs --user {SPENDER}"), |_| true)?;
    ensure!(matches!(&held[..], [job] if job.state == JobState::Held), "the spent budget does not hold: {held:?}");
    let why = format!("{:?}", cluster.await_json::<Explanation>(&format!("why {}", held[0].id), |_| true)?);
    ensure!(why.contains("total_gpu_hours") && why.contains("first"), "{why}");
    ensure!(cluster.neap(&format!("cancel {}", held[0].id)).output()?.status.success(), "cannot cancel {SPENDER}");
    Ok(())
}

pub fn check_use(JobDetail { job, efficiency, .. }: &JobDetail) -> Result<()> {
    let is_measured = efficiency.as_ref().is_some_and(|used| used.held_core_seconds > Some(0.0));
    ensure!(is_measured || job.state != JobState::Succeeded, "{}'s use is lost: {efficiency:?}", job.name);
    Ok(())
}

pub fn check_mail(cluster: &Cluster, jobs: &[JobView]) -> Result<()> {
    let deadline = Instant::now() + Duration::from_secs(120);
    loop {
        let mut counts = BTreeMap::<String, usize>::new();
        for subject in fs::read_to_string(cluster.folder.join("mail"))?.lines() {
            *counts.entry(subject.split(' ').nth(3).unwrap_or_default().to_owned()).or_default() += 1;
        }
        let mut asked = jobs.iter().filter(|job| !job.request.notify.is_empty());
        let Some(untold) = asked.find(|job| !counts.contains_key(&job.id.to_string())) else {
            let repeated = counts.values().filter(|&&count| count > 1).count();
            println!("the end of each of {} jobs was mailed, and of {repeated} more than once", counts.len());
            return Ok(());
        };
        ensure!(Instant::now() < deadline, "the end of {} was never mailed", untold.name);
        std::thread::sleep(Duration::from_millis(200));
    }
}
