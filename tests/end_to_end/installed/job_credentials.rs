//! A job's own credential: what it opens, for whom, and for how long.

use std::fs;
use std::io::Read;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixStream};

use neap_protocol::credential::Answer;
use serde_json::{Value, json};

use super::Installed;
use crate::cluster::{Cluster, NEAP, eventually, succeed};
use crate::site::holds;

/// Prints what the socket that `NEAP_TASK_SOCKET` names has to say.
const ASK: &str =
    r#"perl -MIO::Socket::UNIX -e '$s = IO::Socket::UNIX->new("\0$ENV{NEAP_TASK_SOCKET}") or die $!; print <$s>'"#;

/// A running job that carries out lines of shell, one after another.
struct Job<'a> {
    folder: &'a std::path::Path,
    id: String,
}

impl<'a> Job<'a> {
    fn start(cluster: &Cluster, folder: &'a std::path::Path, flags: &str) -> Self {
        // SIGTERM goes to every process of the job, so the lines run where it is ignored.
        let script = format!(
            "neap() {{ '{NEAP}' \"$@\"; }}; own=$NEAP_JOB_ID; trap ': > $own.told' TERM
            (trap '' TERM; until [ -e $own.end ]; do
                if [ -e $own.do ]; then
                    mv $own.do $own.doing; (. ./$own.doing) > $own.said 2>&1; mv $own.said $own.done
                fi
                sleep 0.02
            done) &
            wait; wait"
        );
        Self { folder, id: cluster.script(&format!("submit --clean-env --grace 5m {flags}"), &script) }
    }

    fn file(&self, extension: &str) -> std::path::PathBuf {
        self.folder.join(format!("{}.{extension}", self.id))
    }

    /// Returns both of the line's streams.
    fn run(&self, line: &str) -> String {
        fs::write(self.file("draft"), line).unwrap();
        fs::rename(self.file("draft"), self.file("do")).unwrap();
        let said = eventually(|| fs::read_to_string(self.file("done")).map_err(|error| format!("{line}: {error}")));
        fs::remove_file(self.file("done")).unwrap();
        said.trim_end().to_owned()
    }

    /// Ends the job once it has been told to stop. Any sooner, it would count as having finished by itself.
    fn obey(&self) {
        eventually(|| fs::remove_file(self.file("told")).map_err(|error| format!("no SIGTERM yet: {error}")));
        fs::write(self.file("end"), "").unwrap();
    }

    #[track_caller]
    fn says(&self, line: &str, phrase: &str) {
        let said = self.run(line);
        assert!(said.contains(phrase), "{line}: {said}");
    }

    /// Submits a job in this way, and returns its owner.
    #[track_caller]
    fn submits_as(&self, cluster: &Cluster, neap: &str) -> Value {
        let said = self.run(&format!("{neap} submit -- true"));
        assert!(said.parse::<u64>().is_ok(), "{neap}: {said}");
        cluster.json(&format!("show {said}"))["user"].clone()
    }

    fn token(&self) -> String {
        serde_json::from_str::<Answer>(&self.run(ASK)).unwrap().unwrap().token.unwrap()
    }
}

#[test]
fn a_job_acts_as_its_user_through_restarts_until_it_is_over() {
    let mut site = Installed::running(1);
    let folder = site.folder.path().to_owned();
    let job = Job::start(&site, &folder, "--user alice");
    let token = job.token();
    job.says("echo found $(env | grep -c 'neap_job\\|NEAP_TOKEN\\|NEAP_URL')", "found 0");
    fs::create_dir_all(site.path("home/neap")).unwrap();
    fs::write(site.path("home/neap/client.toml"), "url = 'unix:/another/cluster'").unwrap();
    for neap in [
        "neap".to_owned(),
        format!("env -i '{NEAP}'"),
        format!("env -i /usr/bin/setsid -w sh -c '\"$@\"; :' - '{NEAP}'"),
        format!("XDG_CONFIG_HOME='{}' '{NEAP}'", site.path("home").display()),
        format!("NEAP_URL={} '{NEAP}'", site.urls()),
    ] {
        assert_eq!(job.submits_as(&site, &neap), "alice");
    }
    job.says(&format!("NEAP_URL=unix:/another/cluster '{NEAP}' jobs"), "no coordinator at unix:/another/cluster");
    job.says("neap token create", "a job cannot make a token");
    job.says("neap submit --user bob -- true", "only an administrator");
    assert_eq!(site.json("events --job 2")[0]["token"], "job-1");

    site.start("s1/coordinator");
    site.kill("n1/agent");
    site.await_success("backup saved");
    assert_eq!(job.submits_as(&site, "neap"), "alice");
    site.start("n1/agent");
    let signature = token.split('_').nth(1).unwrap().rsplit('.').next().unwrap();
    assert!(!holds(&fs::read(site.path("saved")).unwrap(), signature));
    assert!(!(site.neap("show 1 --json") + &site.neap("events") + &site.all_logs()).contains(signature));

    assert_eq!(site.api(&token, "GET /v1/status", "").1["user"], "alice");
    assert_eq!(site.api(&token.replacen(".1.", ".2.", 1), "GET /v1/status", "").0, 401);
    let other = job.run("neap submit -- sleep 600");
    site.neap("cancel 1");
    job.says("neap submit -- true", "job 1 is cancelled");
    job.run(&format!("neap cancel {other}"));
    site.expect(&other, json!({"state": "cancelled"}));
    job.obey();
    site.expect("1", json!({"state": "cancelled"}));
    let (status, reply) = site.api(&token, "GET /v1/jobs", "");
    assert_eq!((status, &reply["code"]), (401, &json!("token-expired")));
}

#[test]
fn only_its_own_processes_get_a_jobs_credential_and_it_is_no_administrators() {
    let cluster = Cluster::simulated("nodes=1");
    let own = Job::start(&cluster, cluster.folder.path(), "");
    let other = Job::start(&cluster, cluster.folder.path(), "--user bob");
    own.says("neap drain sim-1", "a job's credential never makes one");

    // Both jobs, and this test, run as one Unix user.
    let name = own.run("echo $NEAP_TASK_SOCKET");
    other.says(&format!("NEAP_TASK_SOCKET={name} {ASK}"), "only a job's own processes");
    assert_eq!(other.submits_as(&cluster, &format!("NEAP_TASK_SOCKET={name} '{NEAP}'")), "bob");
    other.says("neap cancel 1", "job 1 is");
    let mut answer = String::new();
    let address = SocketAddr::from_abstract_name(&name).unwrap();
    UnixStream::connect_addr(&address).unwrap().read_to_string(&mut answer).unwrap();
    assert!(serde_json::from_str::<Answer>(&answer).unwrap().is_err());

    let mut enter = cluster.command("exec 2 --");
    enter.args([NEAP, "submit", "--", "true"]);
    assert_eq!(cluster.json(&format!("show {}", succeed(enter)))["user"], "bob");

    let first = other.token();
    cluster.crash("coordinator");
    assert_eq!(cluster.http_with_token(&first, "GET /v1/status", "").1["user"], "bob");
    other.run("neap pause 2");
    other.obey();
    cluster.expect("2", json!({"state": "paused"}));
    fs::remove_file(cluster.path("2.end")).unwrap();
    cluster.neap("resume 2");
    assert_eq!([other.token(), first].map(|token| cluster.http_with_token(&token, "GET /v1/status", "").0), [200, 401]);
    ["1.end", "2.end"].into_iter().for_each(|file| cluster.touch(file));
}

#[test]
fn a_job_finds_the_next_leader() {
    let mut site = Installed::set_up(3);
    site.start_servers();
    site.add_node("n1");
    let folder = site.folder.path().to_owned();
    let job = Job::start(&site, &folder, "--user alice");
    job.says("neap jobs", "alice");
    let leads = |at: &usize| site.read(&format!("s{at}/coordinator.log")).contains("leading");
    let leader = (1..=3).find(leads).unwrap();
    site.kill(&format!("s{leader}/coordinator"));
    assert_eq!(job.run("neap submit -- true 2>/dev/null"), "2");
    site.touch("1.end");
}
