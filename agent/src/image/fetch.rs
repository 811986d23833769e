//! Finds an image's digest, and pulls it into the cache: skopeo copies it, and umoci unpacks it.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use neap_spec::environment::{SYSTEM_PATH, Variables};
use neap_spec::image::{Reference, is_digest};
use neap_spec::text::printable;
use neap_spec::units::format_size;
use serde::de::DeserializeOwned;
use serde_json::Value;

use super::ImageConfig;
use super::cache::{self, Cache, Folder, SIZE};

const TOOLS: [&str; 2] = ["skopeo", "umoci"];
const CONFIG: &str = "config.json";
const UNZIPPED: &str = "unzipped";
const NO_ROOM: &str = "the node's disk has too little room for it; use a smaller one, or tell an administrator";
const MAX_JSON_SIZE: u64 = 4 << 20;
const POLL_INTERVAL: Duration = Duration::from_millis(10);
const FIRST_MEASURE: Duration = Duration::from_millis(250);
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

pub fn missing_tools() -> Vec<&'static str> {
    TOOLS.into_iter().filter(|name| find_tool(name).is_none()).collect()
}

fn find_tool(name: &str) -> Option<PathBuf> {
    SYSTEM_PATH.split(':').map(|folder| Path::new(folder).join(name)).find(|path| path.exists())
}

pub struct Source<'a> {
    name: &'a str,
    /// Its path, if it has one, is a link in `scratch`.
    reference: Reference,
    variables: &'a Variables,
    scratch: PathBuf,
}

impl<'a> Source<'a> {
    pub fn new(
        name: &'a str,
        mut reference: Reference,
        directory: &Path,
        variables: &'a Variables,
        scratch: &Folder,
    ) -> Result<Self> {
        if let Reference::Layout { folder: path, .. } | Reference::Archive(path) = &mut reference {
            let link = scratch.path.join("source");
            symlink(directory.join(&path), &link)?;
            *path = link.display().to_string();
        }
        Ok(Self { name, reference, variables, scratch: scratch.path.clone() })
    }

    /// The digest that the reference names now.
    pub fn resolve(&self) -> Result<String> {
        let digest = match &self.reference {
            Reference::Registry { digest: Some(digest), .. } => digest.clone(),
            Reference::Layout { folder, tag } => {
                self.metadata().and_then(|_| in_layout(Path::new(folder), tag.as_deref()))?
            }
            Reference::Registry { .. } => format!("sha256:{}", self.inspect()?),
            Reference::Archive(_) => {
                let memo = self.memo()?;
                let hex = fs::read_link(&memo).map(|known| known.display().to_string()).or_else(|_| self.inspect())?;
                let _ = symlink(&hex, memo);
                format!("sha256:{hex}")
            }
        };
        ensure!(is_digest(&digest), "its index has no valid digest; make the image again");
        Ok(digest)
    }

    /// The checksum of the image's manifest.
    fn inspect(&self) -> Result<String> {
        let (address, mut skopeo) = (self.address(None)?, self.tool("skopeo")?);
        skopeo
            .args(["inspect", "--raw", "--retry-times=2"])
            .args(self.is_on_loopback().then_some("--tls-verify=false"));
        // Most of a lookup is Go's start-up, which these shorten by a seventh.
        skopeo.envs([("GOGC", "400"), ("GOMAXPROCS", "1")]);
        let ended = skopeo.arg(address).stdout(Stdio::piped()).output()?;
        ensure!(ended.status.success(), self.complaint("skopeo"));
        Ok(sha256(&ended.stdout))
    }

    /// Returns the image's folder in the cache, after pulling it if need be.
    pub fn fetch(&self, cache: &Cache, digest: &str) -> Result<(Folder, ImageConfig)> {
        let entry = cache.entry(digest)?;
        let config = entry.path.join(CONFIG);
        if !config.exists() {
            let turn = File::create(entry.path.join("pulling"))?;
            if turn.try_lock().is_err() {
                eprintln!("neap: waiting for another task's pull of {}", self.name);
                turn.lock()?;
            }
            if !config.exists() {
                Pull { source: self, entry: &entry.path, turn, limit: cache.limit, said_at: Instant::now() }
                    .run(digest)?;
            }
        }
        let _ = fs::remove_dir_all(self.scratch.join(UNZIPPED));
        Ok((entry, read_json(&config)?))
    }

    /// Of the folder or file. A task whose digest is cached does not ask, so it starts even if that is gone.
    fn metadata(&self) -> Result<fs::Metadata> {
        let source = fs::read_link(self.scratch.join("source"))?;
        source.metadata().with_context(|| format!("cannot read {}; put it where every node can", source.display()))
    }

    /// The link that remembers an archive's digest, for as long as the file is unchanged.
    fn memo(&self) -> Result<PathBuf> {
        let found = self.metadata()?;
        let path = self.name.trim_start_matches("docker-archive:");
        ensure!(!found.is_dir(), "it is a folder; if it has OCI's layout, write oci:{path}:TAG");
        let identity = (found.dev(), found.ino(), found.size(), found.ctime(), found.ctime_nsec());
        Ok(format!("archive-{}", sha256(format!("{identity:?}").as_bytes())).into())
    }

    /// Debian 12's skopeo cannot read a compressed archive.
    fn unzip(&self, file: &str) -> Result<PathBuf> {
        let plain = self.scratch.join(UNZIPPED).join(self.memo()?);
        if plain.exists() {
            return Ok(plain);
        }
        eprintln!("neap: decompressing {}", self.name);
        fs::create_dir_all(self.scratch.join(UNZIPPED))?;
        let mut gzip = self.tool("gzip")?.arg("-dcf").stdin(File::open(file)?).stdout(File::create(&plain)?).spawn()?;
        while gzip.try_wait()?.is_none() {
            if cache::is_disk_low(&plain, 1) {
                gzip.kill().and_then(|()| gzip.wait()).and_then(|_| fs::remove_file(&plain))?;
                bail!(NO_ROOM);
            }
            std::thread::sleep(POLL_INTERVAL);
        }
        ensure!(gzip.wait()?.success(), self.complaint("gzip"));
        Ok(plain)
    }

    fn address(&self, digest: Option<&str>) -> Result<String> {
        Ok(match (&self.reference, digest) {
            (Reference::Registry { repository, .. }, Some(digest)) => format!("docker://{repository}@{digest}"),
            (Reference::Registry { repository, tag, .. }, None) => {
                format!("docker://{repository}:{}", tag.as_deref().unwrap_or("latest"))
            }
            (Reference::Layout { folder, tag: Some(tag) }, _) => format!("oci:{folder}:{tag}"),
            (Reference::Layout { folder, tag: None }, _) => format!("oci:{folder}"),
            (Reference::Archive(file), _) if self.name.ends_with("gz") => {
                format!("docker-archive:{}", self.unzip(file)?.display())
            }
            (Reference::Archive(file), _) => format!("docker-archive:{file}"),
        })
    }

    /// Docker too asks for no certificate from a registry on loopback.
    fn is_on_loopback(&self) -> bool {
        let Reference::Registry { repository, .. } = &self.reference else { return false };
        let is_host = |host| repository.strip_prefix(host).is_some_and(|rest: &str| rest.starts_with([':', '/']));
        ["localhost", "127.0.0.1", "[::1]"].into_iter().any(is_host)
    }

    fn tool(&self, name: &str) -> Result<Command> {
        let mut command = Command::new(find_tool(name).with_context(|| format!("install {name} on the node"))?);
        let variables = self.variables.iter().filter(|(name, _)| !name.0.starts_with(b"LD_"));
        command.env_clear().envs(variables.map(|(name, value)| (name.as_os_str(), value.as_os_str())));
        // skopeo looks for logins here first, and fails if the folder is one that it may not read.
        let runtime = neap_spec::environment::value_of(self.variables, &"XDG_RUNTIME_DIR".into());
        if runtime.is_none_or(|folder| fs::read_dir(folder.as_os_str()).is_err()) {
            command.env("XDG_RUNTIME_DIR", std::path::absolute(&self.scratch)?);
        }
        command.args((name == "skopeo").then(|| format!("--tmpdir={}", self.scratch.display())));
        command.stdin(Stdio::null()).stdout(Stdio::null()).stderr(File::create(self.scratch.join("errors"))?);
        Ok(command)
    }

    /// The last thing that a tool which failed has said.
    fn complaint(&self, tool: &str) -> String {
        let text = String::from_utf8_lossy(&fs::read(self.scratch.join("errors")).unwrap_or_default()).into_owned();
        let Some(line) = text.lines().rfind(|line| !line.trim().is_empty()) else {
            return format!("{tool} was killed; if the job has --memory, ask for more");
        };
        let said = line.split_once("msg=\"").map_or(line, |(_, message)| message.trim_end_matches('"'));
        let said = said.replace("\\\"", "\"").replace(&*self.scratch.join("source").to_string_lossy(), "FILE");
        // skopeo calls whatever keeps it from opening an image a fault of the name.
        let cause = said.strip_prefix("Error parsing image name \"").and_then(|rest| rest.split_once("\": "));
        let said = cause.map_or(&*said, |(_, cause)| cause);
        let remedy = match self.reference {
            Reference::Registry { .. } if said.contains("pinging container registry") => {
                "check the registry's name, and that the node can reach it"
            }
            Reference::Registry { .. } if tool == "skopeo" => {
                "check its name and tag, and for a private one, run \
                 `skopeo login --authfile ~/.config/containers/auth.json REGISTRY`"
            }
            _ => "make the image again",
        };
        format!("{tool} says: {:.700}; {remedy}", printable(said.trim()))
    }
}

struct Pull<'a> {
    source: &'a Source<'a>,
    entry: &'a Path,
    /// The tools inherit this lock, so the next pull waits for any that outlive this process.
    turn: File,
    limit: u64,
    said_at: Instant,
}

impl Pull<'_> {
    /// A pull that is cut short keeps the layers that it has copied, and unpacks them afresh.
    fn run(mut self, digest: &str) -> Result<()> {
        let (source, [layout, rootfs]) = (self.source, ["layout", "rootfs"].map(|name| self.entry.join(name)));
        let (began, copy) = (Instant::now(), format!("{}:image", layout.display()));
        eprintln!("neap: pulling {}", source.name);
        cache::remove(&rootfs)?;
        for file in fs::read_dir(&layout).into_iter().flatten().flatten().filter(|file| file.file_name() != "blobs") {
            fs::remove_file(file.path())?;
        }
        let (address, mut skopeo) = (source.address(Some(digest))?, source.tool("skopeo")?);
        skopeo.args(["copy", "--quiet", "--retry-times=3", "--remove-signatures"]);
        // umoci reads only gzip. This leaves a layer that is gzip as it is.
        skopeo.args(["--dest-compress-format=gzip", "--dest-compress-level=1"]);
        skopeo.args(source.is_on_loopback().then_some("--src-tls-verify=false"));
        self.watch("skopeo", skopeo.arg(address).arg(format!("oci:{copy}")), "copied")?;
        // Only a registry can be asked for a digest.
        if !matches!(source.reference, Reference::Registry { .. }) && source.resolve()? != digest {
            self.discard()?;
            bail!("it has changed since the job first used it; submit the job again");
        }
        let mut umoci = source.tool("umoci")?;
        self.watch(
            "umoci",
            umoci.args(["raw", "unpack", "--rootless", "--image", &copy]).arg(&rootfs),
            "copied and unpacked",
        )?;
        let blob = |digest: &str| read_json::<Value>(&layout.join("blobs").join(digest.replacen(':', "/", 1)));
        let manifest = blob(&in_layout(&layout, None)?)?;
        let config =
            blob(manifest["config"]["digest"].as_str().filter(|it| is_digest(it)).context("it has no configuration")?)?;
        let config: Option<ImageConfig> =
            serde_json::from_value(config["config"].clone()).context("its configuration is not valid")?;
        cache::remove(&layout).and_then(|()| cache::open_up(&rootfs))?;
        let size = self.note_size()?;
        let draft = self.entry.join("draft");
        fs::write(&draft, serde_json::to_vec(&config.unwrap_or_default())?)?;
        // Otherwise a power cut could leave an image that looks whole, and has empty files.
        rustix::fs::syncfs(&self.turn)?;
        fs::rename(draft, self.entry.join(CONFIG))?;
        eprintln!("neap: pulled {}: {} in {:.1} s", source.name, format_size(size), began.elapsed().as_secs_f64());
        Ok(())
    }

    /// Runs a tool, and stops it if the image outgrows the cache or the disk.
    fn watch(&mut self, name: &str, command: &mut Command, doing: &str) -> Result<()> {
        let mut tool = command.stdin(self.turn.try_clone()?).spawn().with_context(|| format!("cannot run {name}"))?;
        let mut measure_at = Instant::now() + FIRST_MEASURE;
        let outcome = loop {
            let status = tool.try_wait()?;
            if cache::is_disk_low(self.entry, 1) {
                break Err(anyhow!(NO_ROOM));
            }
            if status.is_some() || Instant::now() >= measure_at {
                let began = Instant::now();
                let size = match self.note_size() {
                    Ok(size) => size,
                    Err(error) => break Err(error),
                };
                if self.said_at.elapsed() >= PROGRESS_INTERVAL {
                    eprintln!("neap: pulling {}: {} {doing}", self.source.name, format_size(size));
                    self.said_at = Instant::now();
                }
                // Measuring a large image takes a while, and must not take all the time.
                measure_at = Instant::now() + FIRST_MEASURE.max(4 * began.elapsed());
            }
            match status {
                Some(status) => break Ok(status),
                None => std::thread::sleep(POLL_INTERVAL),
            }
        };
        let status = outcome.or_else(|error| {
            tool.kill().and_then(|()| tool.wait()).map_err(Into::into).and_then(|_| self.discard()).and(Err(error))
        })?;
        ensure!(status.success(), self.source.complaint(name));
        Ok(())
    }

    fn note_size(&self) -> Result<u64> {
        let (size, draft) = (cache::measure(self.entry)?, self.entry.join("draft"));
        let limit = format_size(self.limit);
        ensure!(size <= self.limit, "it takes more than the node's image_cache_size, {limit}; use a smaller one");
        fs::write(&draft, size.to_string()).and_then(|()| fs::rename(&draft, self.entry.join(SIZE)))?;
        Ok(size)
    }

    fn discard(&self) -> Result<()> {
        Ok(["layout", "rootfs", SIZE].into_iter().try_for_each(|name| cache::remove(&self.entry.join(name)))?)
    }
}

/// The digest that a tag has in an OCI layout.
fn in_layout(folder: &Path, tag: Option<&str>) -> Result<String> {
    let index: Value = read_json(&folder.join("index.json")).context("it is no OCI layout that this node can read")?;
    let all = index["manifests"].as_array().map_or(&[][..], Vec::as_slice);
    let tag_of = |each: &Value| each["annotations"]["org.opencontainers.image.ref.name"].as_str().map(str::to_owned);
    let found = all.iter().find(|each| if tag.is_some() { tag_of(each).as_deref() == tag } else { all.len() == 1 });
    let tags = || printable(&Vec::from_iter(all.iter().filter_map(tag_of)).join(", ")).to_string();
    let found = found.with_context(|| format!("the folder has no such tag; name one of its tags: {}", tags()))?;
    Ok(found["digest"].as_str().unwrap_or_default().to_owned())
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_JSON_SIZE).read_to_end(&mut bytes)?;
    Ok(serde_json::from_slice(&bytes)?)
}

fn sha256(bytes: &[u8]) -> String {
    ring::digest::digest(&ring::digest::SHA256, bytes).as_ref().iter().map(|byte| format!("{byte:02x}")).collect()
}
