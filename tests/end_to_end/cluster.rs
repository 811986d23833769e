//! A `neap up` in a scratch folder, and ways to drive and watch it.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;
use tempfile::TempDir;

pub const NEAP: &str = env!("CARGO_BIN_EXE_neap");

pub fn nats_server() -> PathBuf {
    let fetched = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools/nats-server");
    let path = std::env::var_os("NEAP_NATS_SERVER").map_or(fetched, PathBuf::from);
    assert!(path.exists(), "these tests need a nats-server; run them with `make test`, which fetches one");
    path
}

/// The path of a nats-server newer than 2.10, which a cluster of several NATS servers needs.
pub fn current_nats_server() -> PathBuf {
    let path = Path::new(env!("CARGO_MANIFEST_DIR")).join("target/tools/nats-server-current");
    assert!(path.exists(), "this test needs a current nats-server; run it with `make test`, which fetches one");
    path
}

/// Reports that the test is skipped. Writes straight to standard error, since the harness would capture `eprintln!`.
pub fn not_run(reason: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    std::io::stderr().write_all(format!("\nNOT RUN: {test} {reason}\n").as_bytes()).unwrap();
}

/// Waits for `probe` to return `Ok`, and fails with its last `Err`.
#[track_caller]
pub fn eventually<T>(mut probe: impl FnMut() -> Result<T, String>) -> T {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match probe() {
            Ok(found) => return found,
            Err(problem) if Instant::now() > deadline => panic!("gave up waiting: {problem}"),
            Err(_) => std::thread::sleep(Duration::from_millis(15)),
        }
    }
}

#[track_caller]
fn await_phrase(phrase: &str, read: impl Fn() -> String) {
    eventually(|| {
        let text = read();
        if text.contains(phrase) { Ok(()) } else { Err(format!("wanted {phrase:?} in: {text}")) }
    });
}

pub fn signal(pid: u32, signal: Signal) {
    kill(Pid::from_raw(pid as i32), signal).unwrap();
}

pub fn is_alive(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/stat")).is_ok_and(|stat| !stat.contains(") Z "))
}

pub fn peak_memory_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    status.split("VmHWM:").nth(1).unwrap().split_whitespace().next().unwrap().parse().unwrap()
}

#[track_caller]
pub fn await_death(pid: u32) {
    eventually(|| if is_alive(pid) { Err(format!("process {pid} is alive")) } else { Ok(()) });
}

pub fn text(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes).into_owned()
}

pub fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<&str> = text.lines().collect();
    lines.sort_unstable();
    lines
}

pub fn ids(jobs: &Value) -> Vec<u64> {
    jobs.as_array().unwrap().iter().map(|job| job["id"].as_u64().unwrap()).collect()
}

pub fn noise(length: u32) -> Vec<u8> {
    (0..length).map(|at| (at.wrapping_mul(2_654_435_761) >> 24) as u8).collect()
}

/// Checks the exit code, and that standard error has each of the phrases.
#[track_caller]
pub fn assert_fails(output: Output, code: i32, phrases: &[&str]) {
    let said = text(&output.stderr);
    assert_eq!(output.status.code(), Some(code), "{said}");
    assert!(phrases.iter().all(|phrase| said.contains(phrase)), "wanted {phrases:?} in: {said}");
}

/// A child process that is killed on drop, so that it does not outlive a failing test.
pub struct Spawned(pub Child);

impl Drop for Spawned {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

pub struct Cluster {
    pub folder: TempDir,
    pub url: String,
    up: Option<Child>,
}

impl Cluster {
    pub fn unstarted() -> Self {
        let folder = tempfile::Builder::new().prefix("neap-").tempdir().unwrap();
        fs::write(folder.path().join("policy.toml"), "[scheduling]\ngrow_delay = \"0s\"\n").unwrap();
        let url = format!("unix:{}", folder.path().join("state/neap.sock").display());
        Self { folder, url, up: None }
    }

    pub fn simulated(spec: &str) -> Self {
        let mut cluster = Self::unstarted();
        cluster.start(cluster.up_command(&format!("--simulate {spec}")));
        cluster
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    pub fn configure(&self, service: &str, line: &str) {
        let file = format!("{service}.toml");
        fs::write(self.path(&file), format!("{}{line}\n", self.read(&file))).unwrap();
    }

    /// Replaces text that the file must have.
    #[track_caller]
    pub fn edit(&self, file: &str, old: &str, new: &str) {
        let text = self.read(file);
        assert!(text.contains(old), "{file} has no {old:?}: {text}");
        fs::write(self.path(file), text.replace(old, new)).unwrap();
    }

    pub fn touch(&self, file: &str) {
        fs::write(self.path(file), "").unwrap();
    }

    pub fn up_command(&self, flags: &str) -> Command {
        let mut command = self.command(&format!("up --dir state --policy policy.toml {flags}"));
        command.env("NEAP_NATS_SERVER", nats_server());
        command
    }

    pub fn start(&mut self, mut up: Command) {
        up.stdout(File::create(self.path("up.out")).unwrap()).stderr(File::create(self.path("up.err")).unwrap());
        let mut child = up.spawn().unwrap();
        eventually(|| {
            assert!(child.try_wait().unwrap().is_none(), "neap up exited: {}", self.read("up.err"));
            self.read("up.out").starts_with("ready").then_some(()).ok_or("neap up is not ready".to_owned())
        });
        self.up = Some(child);
    }

    pub fn stop(&mut self, how: Signal) -> Option<i32> {
        let mut up = self.up.take()?;
        signal(up.id(), how);
        up.wait().unwrap().code()
    }

    /// Builds a `neap` command for this cluster. `line` is split at spaces into its arguments.
    pub fn command(&self, line: &str) -> Command {
        let mut command = Command::new(NEAP);
        command.args(line.split_whitespace()).current_dir(self.folder.path()).stdin(Stdio::null());
        command.env("NEAP_URL", &self.url).env_remove("NEAP_TOKEN");
        command
    }

    /// Builds the command `neap LINE -- sh -c SCRIPT`.
    pub fn with_script(&self, line: &str, script: impl AsRef<OsStr>) -> Command {
        let mut command = self.command(line);
        command.args(["--", "sh", "-c"]).arg(script);
        command
    }

    pub fn attempt(&self, line: &str) -> Output {
        self.command(line).output().unwrap()
    }

    #[track_caller]
    pub fn neap(&self, line: &str) -> String {
        succeed(self.command(line))
    }

    /// Runs `neap LINE -- sh -c SCRIPT` and returns what it prints, which for `submit` and `serve` is the job's id.
    #[track_caller]
    pub fn script(&self, line: &str, script: &str) -> String {
        succeed(self.with_script(line, script))
    }

    #[track_caller]
    pub fn json(&self, line: &str) -> Value {
        serde_json::from_str(&self.neap(&format!("{line} --json"))).unwrap()
    }

    #[track_caller]
    pub fn apply_policy(&self, policy: &str) {
        fs::write(self.path("applied.toml"), policy).unwrap();
        self.neap("policy apply applied.toml");
    }

    /// Repeats a command, which must succeed, until it prints the phrase.
    #[track_caller]
    pub fn await_output(&self, line: &str, phrase: &str) {
        await_phrase(phrase, || self.neap(line));
    }

    /// Repeats a command until its standard error has the phrase.
    #[track_caller]
    pub fn await_error(&self, line: &str, phrase: &str) {
        await_phrase(phrase, || text(&self.attempt(line).stderr));
    }

    /// Waits until a finished job has left the coordinator's memory.
    #[track_caller]
    pub fn await_archived(&self, job: &str) {
        self.await_error(&format!("cancel {job}"), &format!("job {job} finished long ago"));
    }

    /// Waits until the job has every field of `wanted`, and returns it.
    #[track_caller]
    pub fn expect(&self, job: &str, wanted: Value) -> Value {
        eventually(|| {
            let shown = self.attempt(&format!("show {job} --json"));
            let job: Value = serde_json::from_slice(&shown.stdout).map_err(|_| text(&shown.stderr))?;
            let is_right = wanted.as_object().unwrap().iter().all(|(key, value)| job[key] == *value);
            if is_right { Ok(job) } else { Err(format!("wanted {wanted}, and the job is {job}")) }
        })
    }

    /// Waits until the node is in this state, and its note has this text.
    #[track_caller]
    pub fn expect_node(&self, name: &str, state: &str, note: &str) -> Value {
        eventually(|| {
            let listed = self.attempt("nodes --json");
            let nodes: Vec<Value> = serde_json::from_slice(&listed.stdout).map_err(|_| text(&listed.stderr))?;
            let node = nodes.into_iter().find(|node| node["name"] == name).ok_or(format!("there is no {name}"))?;
            let is_right = node["state"] == state && node["note"].as_str().unwrap_or_default().contains(note);
            if is_right { Ok(node) } else { Err(format!("wanted {state} and {note:?}, and the node is {node}")) }
        })
    }

    #[track_caller]
    pub fn await_text(&self, file: &str, wanted: &str) {
        await_phrase(wanted, || self.read(file));
    }

    /// Waits until jobs have written `count` lines to a file in the cluster's folder.
    #[track_caller]
    pub fn lines(&self, name: &str, count: usize) -> Vec<String> {
        eventually(|| {
            let text = self.read(name);
            let is_whole = text.matches('\n').count() == count;
            is_whole.then(|| text.lines().map(str::to_owned).collect()).ok_or(format!("{name} has {text:?}"))
        })
    }

    #[track_caller]
    pub fn pids(&self, name: &str, count: usize) -> Vec<u32> {
        self.lines(name, count).iter().map(|line| line.parse().unwrap()).collect()
    }

    pub fn service(&self, name: &str) -> u32 {
        self.pids(&format!("state/{name}.pid"), 1)[0]
    }

    /// Kills a service, and waits until `neap up` has started it again and the API answers.
    pub fn crash(&self, name: &str) {
        let old = self.service(name);
        signal(old, Signal::SIGKILL);
        eventually(|| {
            let is_back = self.service(name) != old && self.attempt("jobs").status.success();
            is_back.then_some(()).ok_or(format!("{name} is not back"))
        });
    }

    /// Restarts a running node's agent with a further line of configuration.
    pub fn reconfigure(&self, node: &str, line: &str) {
        let (file, key) = (format!("state/{node}.toml"), line.split(' ').next().unwrap());
        let old = self.read(&file);
        let kept = Vec::from_iter(old.lines().filter(|line| !line.starts_with(&format!("{key} ="))));
        fs::write(self.path(&file), format!("{line}\n{}\n", kept.join("\n"))).unwrap();
        self.crash(node);
    }

    /// If the test is failing, prints the end of each service's log, without NATS's lines about its peers.
    pub fn print_logs_on_failure<'a>(&self, services: impl Iterator<Item = &'a String>) {
        for service in services.filter(|_| std::thread::panicking()) {
            let log = self.read(&format!("{service}.log"));
            let lines: Vec<&str> =
                log.lines().filter(|line| !line.contains("rid:") && !line.contains("to route")).collect();
            eprintln!("{service}'s log ends:\n{}", lines[lines.len().saturating_sub(15)..].join("\n"));
        }
    }

    pub fn tcp_address(&self) -> String {
        self.read("state/api.url").trim().trim_start_matches("http://").to_owned()
    }

    /// Calls the API with the cluster's token. `request` is a method and a path.
    pub fn http(&self, request: &str, body: &str) -> (u16, Value) {
        self.http_with_token(&self.read("state/api.token"), request, body)
    }

    pub fn http_with_token(&self, token: &str, request: &str, body: &str) -> (u16, Value) {
        let mut stream = TcpStream::connect(self.tcp_address()).unwrap();
        let head = format!(
            "Host: neap\r\nAuthorization: Bearer {token}\r\nConnection: close\r\nContent-Length: {}",
            body.len()
        );
        stream.write_all(format!("{request} HTTP/1.1\r\n{head}\r\n\r\n{body}").as_bytes()).unwrap();
        let mut reply = String::new();
        stream.read_to_string(&mut reply).unwrap();
        let (head, body) = reply.split_once("\r\n\r\n").unwrap();
        (head[9..12].parse().unwrap(), serde_json::from_str(body).unwrap_or_else(|_| panic!("not JSON: {reply}")))
    }
}

#[track_caller]
pub fn succeed(mut command: Command) -> String {
    let output = command.output().unwrap();
    assert!(output.status.success(), "{:?}: {}", command.get_args(), text(&output.stderr));
    text(&output.stdout).trim_end().to_owned()
}

impl Drop for Cluster {
    fn drop(&mut self) {
        self.stop(Signal::SIGTERM);
    }
}

/// A script that records its process id in `file`, and runs until it is stopped.
pub fn idle(file: &str) -> String {
    format!("echo $$ >> {file}; exec sleep 600")
}

/// A piece of script that waits for the test to create `file`.
pub fn until_exists(file: &str) -> String {
    format!("until [ -e {file} ]; do sleep 0.02; done")
}
