//! Brings the node's NVIDIA driver into an image, from the CDI specification that NVIDIA's toolkit writes.
//!
//! The specification's hooks are not run: they take several times as long as all the rest of a start. What they would do
//! for the libraries is done here, with links. The devices are those of the node's `/dev`, behind the task's filter.

use std::ffi::OsString;
use std::fs;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;

use super::root::{Bind, replace_link};

/// A link to each of the driver's libraries. It ends `LD_LIBRARY_PATH`, for images that keep libraries elsewhere than
/// the node does.
pub const LIBRARIES: &str = "/.neap/driver";
const KIND: &str = "nvidia.com/gpu";
const REMEDY: &str = "on the node, run `nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml`";

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Specification {
    kind: String,
    container_edits: Edits,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Edits {
    env: Vec<String>,
    mounts: Vec<Mount>,
    hooks: Vec<Hook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Mount {
    host_path: PathBuf,
    container_path: PathBuf,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Hook {
    args: Vec<String>,
}

pub struct Driver {
    edits: Edits,
    /// Each link, and what it points at.
    links: Vec<(PathBuf, PathBuf)>,
}

impl Driver {
    /// Reads the last of the folders that has a specification, as CDI ranks them. `None` if there are no folders.
    pub fn find(folders: &[PathBuf]) -> Result<Option<Self>> {
        let is_specification = |file: &PathBuf| file.extension().is_some_and(|it| it == "yaml" || it == "json");
        let files = folders.iter().rev().flat_map(fs::read_dir).flatten().flatten().map(|file| file.path());
        for file in files.filter(is_specification) {
            let text = fs::read_to_string(&file).with_context(|| format!("cannot read {}", file.display()))?;
            if !text.contains(KIND) {
                continue;
            }
            let invalid = || format!("{} is no CDI specification; {REMEDY}", file.display());
            let Specification { kind, container_edits: edits } = serde_norway::from_str(&text).with_context(invalid)?;
            if kind == KIND {
                return Self::new(edits).with_context(|| format!("{} is out of date", file.display())).map(Some);
            }
        }
        if !folders.is_empty() {
            bail!("the node has no CDI specification for its GPUs; {REMEDY}");
        }
        Ok(None)
    }

    fn new(mut edits: Edits) -> Result<Self> {
        let mut links = Vec::new();
        for Mount { host_path, .. } in edits.mounts.iter().filter(|mount| library_name(&mount.host_path).is_some()) {
            ensure!(host_path.exists(), "the driver has no {}; {REMEDY}", host_path.display());
        }
        // The socket of a daemon that is not running is no loss.
        edits.mounts.retain(|mount| mount.host_path.exists());
        for Mount { host_path, container_path } in &edits.mounts {
            for name in library_name(host_path).into_iter().flat_map(|stem| other_names(host_path, stem)) {
                links.push((container_path.with_file_name(&name), container_path.clone()));
                links.push((Path::new(LIBRARIES).join(name), container_path.clone()));
            }
            let name = container_path.file_name().filter(|_| library_name(host_path).is_some());
            links.extend(name.map(|name| (Path::new(LIBRARIES).join(name), container_path.clone())));
        }
        let hooks = edits.hooks.iter().filter(|hook| hook.args.iter().any(|word| word == "create-symlinks"));
        let asked =
            hooks.flat_map(|hook| &hook.args).filter_map(|word| word.trim_start_matches("--link=").split_once("::"));
        links.extend(asked.map(|(target, link)| (link.into(), target.into())));
        Ok(Self { edits, links })
    }

    pub fn binds(&self) -> impl Iterator<Item = Bind> {
        self.edits.mounts.iter().map(|mount| Bind::read_only(&mount.host_path, &mount.container_path))
    }

    pub fn variables(&self) -> Vec<String> {
        self.edits.env.clone()
    }

    /// Makes the links in the new root.
    pub fn write(&self) -> io::Result<()> {
        let is_mounted = |link: &PathBuf| self.edits.mounts.iter().any(|mount| mount.container_path == *link);
        self.links
            .iter()
            .filter(|(link, _)| !is_mounted(link))
            .try_for_each(|(link, target)| replace_link(link, target))
    }
}

/// `libcuda.so`, of `libcuda.so.550.54`.
fn library_name(path: &Path) -> Option<&str> {
    let name = path.file_name()?.to_str()?;
    Some(&name[..name.find(".so")? + 3]).filter(|_| name.starts_with("lib"))
}

/// The names by which the node's programs load a library: its links, such as `libcuda.so.1`.
fn other_names(library: &Path, stem: &str) -> Vec<OsString> {
    let names = [stem.to_owned()].into_iter().chain((0..10).map(|major| format!("{stem}.{major}")));
    let is_its_link = |name: &String| {
        let link = library.with_file_name(name);
        link.is_symlink() && link.canonicalize().ok() == library.canonicalize().ok()
    };
    names.filter(is_its_link).map(Into::into).collect()
}
