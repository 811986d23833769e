//! What an image says about its command and variables, and how a job's own are laid over that.

use std::path::PathBuf;

use neap_spec::environment::{self, SYSTEM_PATH, Variables};
use neap_spec::text::OsText;
use serde::{Deserialize, Serialize};

use super::own_tools;

/// It names the image and its digest, and so shows that a process's variables and paths are the image's already.
const MARKER: &str = "NEAP_IMAGE";
/// These lead to the node's own programs and folders, so an image inherits none of them.
const OF_THE_NODE: [&str; 10] = [
    "LD_LIBRARY_PATH",
    "LD_PRELOAD",
    "PYTHONHOME",
    "VIRTUAL_ENV",
    "CONDA_PREFIX",
    "TMPDIR",
    "XDG_RUNTIME_DIR",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
    "LC_ALL",
];
/// An image's values of these are for the user that it was built for.
const OF_THE_USER: [&str; 3] = ["HOME", "USER", "LOGNAME"];

/// The part of OCI's image configuration that neap uses. `User` is left out, since a job is always its own user.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "PascalCase")]
pub struct ImageConfig {
    pub env: Option<Vec<String>>,
    pub entrypoint: Option<Vec<String>>,
    pub cmd: Option<Vec<String>>,
    pub working_dir: Option<String>,
}

/// An image whose root has been built.
#[derive(Clone, Serialize, Deserialize)]
pub struct Image {
    pub reference: String,
    pub digest: String,
    /// Its variables include the driver's.
    pub config: ImageConfig,
    /// The folder that was asked for with `--image-workdir`.
    pub workdir: Option<String>,
    /// The job's working folder, by its real path.
    pub directory: OsText,
    pub shell: OsText,
    pub has_driver: bool,
    /// The folder of the dialect's commands.
    pub commands: PathBuf,
}

/// A command as it is run in an image.
pub struct Entry {
    pub command: Vec<OsText>,
    pub directory: OsText,
}

impl Image {
    fn marker(&self) -> OsText {
        format!("{}@{}", self.reference, self.digest).as_str().into()
    }

    /// Whether these are the variables of a process in this image.
    pub fn is_source_of(&self, variables: &Variables) -> bool {
        environment::value_of(variables, &MARKER.into()) == Some(&self.marker())
    }

    /// With no command, the image's own runs, in its own folder. Words that start with a flag go to its entry point.
    pub fn entry(&self, command: &[OsText], has_chosen_directory: bool) -> Result<Entry, String> {
        let words =
            |words: &Option<Vec<String>>| Vec::from_iter(words.iter().flatten().map(|word| word.as_str().into()));
        let ImageConfig { entrypoint, cmd, working_dir, .. } = &self.config;
        let (is_own, command) = match command.first() {
            None => (true, [words(entrypoint), words(cmd)].concat()),
            Some(first) if first.0.starts_with(b"-") => (true, [&words(entrypoint), command].concat()),
            Some(_) => (false, command.to_vec()),
        };
        if command.first().is_none_or(|first| first.0.starts_with(b"-")) {
            return Err("it has no command of its own; give one after `--`".to_owned());
        }
        let own_folder = working_dir.as_ref().filter(|folder| is_own && !has_chosen_directory && !folder.is_empty());
        let directory = self.workdir.as_ref().or(own_folder).map_or(self.directory.clone(), |it| it.as_str().into());
        Ok(Entry { command, directory })
    }

    /// The image's variables win over those that were merely inherited, which are the ones that are not `chosen`.
    pub fn variables(&self, mut variables: Variables, chosen: impl Fn(&OsText) -> bool, entry: &Entry) -> Variables {
        let value = |variables: &Variables, name: &str| environment::value_of(variables, &name.into()).cloned();
        let commands = self.commands.as_os_str().as_encoded_bytes();
        let has_commands = value(&variables, "PATH").is_some_and(|path| path.0.starts_with(commands));
        variables.retain(|(name, _)| chosen(name) || !OF_THE_NODE.contains(&&*name.lossy()));
        let stated = self.config.env.iter().flatten().filter_map(|each| each.split_once('='));
        let stated =
            stated.filter(|(name, value)| !OF_THE_USER.contains(name) && !name.contains('\0') && !value.contains('\0'));
        let usual = [("PATH".into(), SYSTEM_PATH.into()), ("SHELL".into(), self.shell.clone())];
        for (name, value) in usual.into_iter().chain(stated.map(|(name, value)| (name.into(), value.into()))) {
            if !chosen(&name) {
                environment::set(&mut variables, name, value);
            }
        }
        let mut surround = |name: &str, before: Option<&[u8]>, after: &str| {
            let own = value(&variables, name).unwrap_or_default();
            let folders = before.into_iter().chain([&*own.0, after.as_bytes()]).filter(|folder| !folder.is_empty());
            environment::set(&mut variables, name.into(), OsText(Vec::from_iter(folders).join(&b':')));
        };
        surround("PATH", has_commands.then_some(commands), own_tools::COMMANDS);
        if self.has_driver {
            surround("LD_LIBRARY_PATH", None, super::cdi::LIBRARIES);
        }
        environment::set(&mut variables, "PWD".into(), entry.directory.clone());
        environment::set(&mut variables, MARKER.into(), self.marker());
        variables
    }
}
