//! Checks neap against real hardware. It needs `neap` and `nats-server` beside it, `nvidia-smi`, and one idle GPU.
//!
//! `gpu-check filter` checks only the device filter.

mod cuda;
mod filter;
mod image;
mod shares;

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use cuda::HELD_MIB;
use serde_json::Value;

fn main() -> Result<()> {
    let is_complete = match std::env::args().nth(1).as_deref() {
        Some("hold") => return cuda::hold(),
        Some("list") => return cuda::list(),
        Some("filter") => filter::check()?,
        _ => check_unconfined()? & filter::check()?,
    };
    println!("\ngpu-check passed{}", if is_complete { "" } else { ", but for what was NOT CHECKED" });
    Ok(())
}

/// Returns whether all of it could be checked.
fn check_unconfined() -> Result<bool> {
    let listed = smi(&["--query-gpu=index,uuid,name,memory.total"]).context("NOT CHECKED: this needs an NVIDIA GPU")?;
    let cluster = Cluster::start()?;
    println!("{}\n", cluster.neap(&["nodes", "--gpus"])?);
    let node = cluster.json(&["nodes"])?[0].take();
    let gpus = node["gpus"].as_array().context("the node has no list of GPUs")?;
    compare_discovery(gpus, &listed)?;
    for gpu in gpus.iter().filter(|gpu| gpu["state"] == "faulty") {
        println!("NOT CHECKED: GPU {}, which is faulty: {}", gpu["index"], word(&gpu["reason"]));
    }

    // Use the last idle GPU, since a mistake in numbering would not show on GPU 0.
    let chosen = gpus.iter().rfind(|gpu| is_idle(gpu)).context("NOT CHECKED: no GPU is idle")?;
    for other in gpus.iter().filter(|gpu| *gpu != chosen) {
        cluster.neap(&["drain", &format!("{}:{}", word(&node["name"]), other["index"])])?;
    }
    let uuid = word(&chosen["uuid"]);
    let idle = used_mib(uuid)?;
    let holder = occupy(&cluster, uuid, idle)?;
    // On these models the kernel keeps GPU memory that no process owns, so check the processes and not the memory.
    let is_numa = ["GH200", "GB200", "GB300"].iter().any(|model| word(&chosen["model"]).contains(model));
    preempt(&cluster, uuid, (!is_numa).then_some(idle), &holder)?;
    cluster.neap(&["cancel", "--me"])?;
    shares::check(&cluster, uuid)?;
    let has_images = image::check(&cluster, uuid)?;
    let_go(&cluster, word(&node["name"]), uuid).map(|()| has_images)
}

/// Checks that the agent closes a drained GPU, so that it would not block a reset. No GPU is reset.
fn let_go(cluster: &Cluster, node: &str, uuid: &str) -> Result<()> {
    let details = output(Command::new("nvidia-smi").args(["-q", "-i", uuid]))?;
    let minor = details.lines().find_map(|line| line.trim().strip_prefix("Minor Number")?.rsplit(' ').next());
    let device = PathBuf::from(format!("/dev/nvidia{}", minor.context("nvidia-smi gives no minor number")?));
    let await_open = |wanted| {
        eventually(|| {
            ensure!(
                is_open_in_a_prober(&device) == wanted,
                "{} is {}open",
                device.display(),
                if wanted { "not " } else { "" }
            );
            Ok(())
        })
    };
    await_open(true)?;
    let gpus = cluster.json(&["nodes"])?[0]["gpus"].take();
    for gpu in gpus.as_array().into_iter().flatten().filter(|gpu| gpu["drained"] == true) {
        cluster.neap(&["undrain", &format!("{node}:{}", gpu["index"])])?;
    }
    cluster.neap(&["drain", &format!("{node}:{uuid}")])?;
    await_open(false)?;
    println!("ok: once {uuid} is drained, the agent lets go of {}", device.display());
    Ok(())
}

fn is_open_in_a_prober(device: &Path) -> bool {
    let entries = |folder: &Path| fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path());
    let is_prober =
        |process: &PathBuf| fs::read(process.join("cmdline")).is_ok_and(|line| line == b"neap\0probe-gpus\0");
    let mut files = entries(Path::new("/proc")).filter(is_prober).flat_map(|process| entries(&process.join("fd")));
    files.any(|file| fs::read_link(file).is_ok_and(|target| target == device))
}

fn compare_discovery(all: &[Value], listed: &str) -> Result<()> {
    let (instances, gpus): (Vec<_>, Vec<_>) = all.iter().partition(|gpu| gpu["mig"].is_string());
    let tree = output(Command::new("nvidia-smi").arg("-L"))?;
    let is_listed = |each: &&Value| {
        tree.lines().any(|line| line.contains(word(&each["uuid"])) && line.contains(word(&each["mig"])))
    };
    let agrees = instances.len() == tree.matches("UUID: MIG-").count() && instances.iter().all(is_listed);
    ensure!(agrees, "neap found the MIG instances {instances:?}, and nvidia-smi lists:\n{tree}");
    ensure!(gpus.len() == listed.lines().count(), "neap found {} GPUs, and nvidia-smi lists:\n{listed}", gpus.len());
    for (gpu, line) in gpus.iter().zip(listed.lines()) {
        let (identity, memory) = line.rsplit_once(", ").context("cannot read nvidia-smi's list")?;
        let found = format!("{}, {}, {}", gpu["index"], word(&gpu["uuid"]), word(&gpu["model"]));
        let same_memory = match (gpu["memory"].as_u64(), memory.parse::<u64>()) {
            (Some(bytes), Ok(mebibytes)) => (bytes >> 20).abs_diff(mebibytes) <= 1,
            (bytes, mebibytes) => bytes.is_none() && mebibytes.is_err(),
        };
        ensure!(found == identity && same_memory, "neap found {gpu}, and nvidia-smi lists {line}");
        println!("ok: discovery agrees with nvidia-smi on {line} MiB");
    }
    Ok(())
}

fn occupy(cluster: &Cluster, uuid: &str, idle: u64) -> Result<String> {
    let program = std::env::current_exe()?.display().to_string();
    let job = cluster.neap(&["submit", "-g", "1", "--preemptible", "--", &program, "hold"])?;
    let said = cluster.first_output(&job)?;
    ensure!(said == uuid, "the job was given {uuid}, and said: {said}");
    let used = used_mib(uuid)?;
    ensure!(used >= idle + HELD_MIB, "nvidia-smi shows {used} MiB in use, and {idle} before the job");
    println!("ok: the job's CUDA context is on {uuid}, whose memory went from {idle} to {used} MiB");
    eventually(|| {
        let nodes = cluster.json(&["nodes"])?;
        let gpu =
            nodes[0]["gpus"].as_array().into_iter().flatten().find(|gpu| gpu["uuid"] == uuid).context("it is gone")?;
        let is_occupied = gpu["state"] == "busy" && gpu["memory_used"].as_u64() >= Some(HELD_MIB << 20);
        ensure!(is_occupied && gpu["processes"][0]["owner"] == "task", "neap does not show the job's process: {gpu}");
        println!("ok: neap shows it busy, with {}", gpu["processes"]);
        Ok(job.clone())
    })
}

fn preempt(cluster: &Cluster, uuid: &str, idle: Option<u64>, holder: &str) -> Result<()> {
    let ask = |query| format!("nvidia-smi --id=$NEAP_GPU_UUIDS {query} --format=csv,noheader,nounits");
    let (memory, processes) = (ask("--query-gpu=memory.used"), ask("--query-compute-apps=pid"));
    let look = format!("echo $({memory}) $({processes}); exec sleep 600");
    let said = cluster.first_output(&cluster.neap(&["submit", "-g", "1", "--", "sh", "-c", &look])?)?;
    let used: u64 = said.parse().with_context(|| format!("the preemptor found this memory, and processes: {said}"))?;
    let is_back = idle.is_none_or(|idle| used < idle + HELD_MIB / 4);
    ensure!(is_back, "the preemptor started with {used} MiB of {uuid} still in use");
    let state = cluster.json(&["show", holder])?["state"].take();
    ensure!(state == "queued", "the victim is {state}");
    println!("ok: the victim is queued again, and its preemptor started with {used} MiB in use");
    Ok(())
}

struct Cluster {
    binary: PathBuf,
    /// Declared before the folder, so that it is dropped first.
    up: Service,
    folder: tempfile::TempDir,
}

impl Cluster {
    fn start() -> Result<Self> {
        let (binary, folder) = (std::env::current_exe()?.with_file_name("neap"), tempfile::tempdir()?);
        let up = Command::new(&binary).args(["up", "--dir"]).arg(folder.path()).stdout(Stdio::piped()).spawn();
        let mut cluster = Self { up: Service(up.context("cannot start neap; run `make gpu-check`")?), binary, folder };
        let mut line = String::new();
        BufReader::new(cluster.up.0.stdout.take().context("no pipe")?).read_line(&mut line)?;
        ensure!(line.starts_with("ready"), "neap up did not start");
        Ok(cluster)
    }

    fn neap(&self, words: &[&str]) -> Result<String> {
        let url = format!("unix:{}/neap.sock", self.folder.path().display());
        output(Command::new(&self.binary).args(words).env("NEAP_URL", url))
    }

    fn json(&self, words: &[&str]) -> Result<Value> {
        Ok(serde_json::from_str(&self.neap(&[words, &["--json"]].concat())?)?)
    }

    fn first_output(&self, job: &str) -> Result<String> {
        eventually(|| match self.neap(&["logs", job])? {
            said if said.is_empty() => bail!("job {job} says nothing, and is {}", self.neap(&["why", job])?),
            said => Ok(said),
        })
    }
}

/// A child process that gets SIGTERM when it is dropped, and so stops its jobs.
struct Service(Child);

impl Drop for Service {
    fn drop(&mut self) {
        let _ = Command::new("sh").args(["-c", &format!("kill {}", self.0.id())]).status();
        let _ = self.0.wait();
    }
}

fn eventually<T>(probe: impl Fn() -> Result<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match probe() {
            Err(_) if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(100)),
            outcome => return outcome,
        }
    }
}

fn is_idle(gpu: &Value) -> bool {
    gpu["state"] == "free" && gpu["mig"].is_null()
}

fn word(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn used_mib(uuid: &str) -> Result<u64> {
    smi(&[&format!("--id={uuid}"), "--query-gpu=memory.used"])?.parse().context("nvidia-smi gives no memory in use")
}

fn smi(arguments: &[&str]) -> Result<String> {
    output(Command::new("nvidia-smi").args(arguments).arg("--format=csv,noheader,nounits"))
}

fn output(command: &mut Command) -> Result<String> {
    let output = command.output().with_context(|| format!("cannot run {}", command.get_program().display()))?;
    let text = |bytes| String::from_utf8_lossy(bytes).trim().to_owned();
    ensure!(output.status.success(), "{command:?} failed: {}{}", text(&output.stdout), text(&output.stderr));
    Ok(text(&output.stdout))
}
