//! What runs beside the soak's short jobs: steps, images, and replies that are handed over as their model is updated.

use std::fs;
use std::process::Command;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use model_stand_in::{Model, Reading, Server};
use serde_json::json;

use crate::cluster::{Cluster, beside_this_program};

const MODEL: &str = "companion";
const CALLERS: usize = 4;

/// Does each thing in turn until `end`, and fails if one goes wrong. Returns how many jobs that took.
pub fn run(cluster: &Cluster, end: Instant) -> Result<usize> {
    let (image, neap) = (make_image(cluster)?, beside_this_program("neap")?.display().to_string());
    let (replica, folder) = (beside_this_program("examples/replica")?.display().to_string(), cluster.path("model"));
    fs::create_dir(&folder)?;
    let flags = ["--min-replicas", "2", "--max-replicas", "2", "--chdir", &folder.to_string_lossy()];
    cluster.neap(&[&["serve", MODEL, "--wait"], &flags[..], &["--", &replica, "1", "vllm", MODEL]].concat())?;
    let (mut rounds, replies) = (0, AtomicUsize::new(0));
    while Instant::now() < end {
        let stepped = cluster.neap(&["run", "-c", "2", "--", &neap, "step", "-p", "2", "--", "echo", "step"])?;
        ensure!(stepped == "step\nstep", "a step printed {stepped:?}");
        let imaged = cluster.neap(&["run", "--image", &image, "--", "/bin/busybox", "echo", "image"])?;
        ensure!(imaged == "image", "a job in an image printed {imaged:?}");
        rounds += 1;
        // The first replica to be replaced hands its replies over to the second, where they drain.
        let (variable, is_updated) = (format!("ROUND={rounds}"), AtomicBool::new(false));
        let keep_asking = || {
            while !is_updated.load(Relaxed) {
                ask(cluster)?;
                replies.fetch_add(1, Relaxed);
            }
            anyhow::Ok(())
        };
        std::thread::scope(|scope| {
            let callers = [(); CALLERS].map(|()| scope.spawn(keep_asking));
            let updated = cluster.neap(&["update", MODEL, "--env", &variable, "--wait"]);
            is_updated.store(true, Relaxed);
            updated?;
            callers.into_iter().try_for_each(|caller| caller.join().ok().context("a caller has panicked")?)
        })?;
        std::thread::sleep(Duration::from_secs(1));
    }
    // A replica writes a line for each reply that it begins or continues.
    let replies = replies.into_inner();
    let hand_overs = cluster.read("model/generations")?.lines().count() - replies;
    println!("{rounds} steps, jobs in an image and updates; {replies} whole replies, with {hand_overs} hand-overs");
    ensure!(hand_overs > 0, "no reply was handed over");
    cluster.neap(&["cancel", MODEL])?;
    Ok(2 * rounds)
}

fn make_image(cluster: &Cluster) -> Result<String> {
    let script = "mkdir -p root/bin && cp \"$(command -v busybox)\" root/bin && tar -C root -cf layer.tar . && \
                  umoci init --layout oci && umoci new --image oci:1 && umoci raw add-layer --image oci:1 layer.tar";
    let made = Command::new("sh").args(["-c", script]).current_dir(cluster.path("")).status()?;
    ensure!(made.success(), "cannot make an image; install umoci and a static busybox");
    Ok(format!("oci:{}:1", cluster.path("oci").display()))
}

/// Checks that a reply equals an undisturbed one.
fn ask(cluster: &Cluster) -> Result<()> {
    let request = json!({"model": MODEL, "prompt": "a soak", "stream": true, "max_tokens": 100, "user": "slow"});
    let read = Reading::of(&post(cluster, &request.to_string())?);
    let wanted = Model { version: "1".to_owned(), server: Server::Vllm }.reading(&request, "");
    ensure!(read.is_done && read.errors.is_empty() && read.text == wanted.text, "a reply was changed: {read:?}");
    Ok(())
}

fn post(cluster: &Cluster, request: &str) -> Result<String> {
    let (url, token) =
        (cluster.read("gateway.url")?, format!("Authorization: Bearer {}", cluster.read("gateway.token")?));
    let mut command = Command::new("curl");
    let ended = command
        .args(["-sS", "-m", "60", "-H", &token, "--json", request, &format!("{url}/v1/completions")])
        .output()?;
    let body = String::from_utf8(ended.stdout)?;
    ensure!(ended.status.success(), "{}after this: {body}", String::from_utf8_lossy(&ended.stderr));
    Ok(body)
}
