//! Where a host's configuration is, and who may read each part.
//!
//! ```text
//! ca.pem, *.toml, nats.conf    for everyone: they hold no secret
//! coordinator/ gateway/ nats/  each service's keys, for root and that service's group
//! login-node/                  the same
//! agent/ operator/             for root
//! authority/                   on the first server, for root: it signs the certificates
//! ```

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use neap_files::text_file;
use neap_protocol::api::SYSTEM_SOCKET;
use nix::unistd::{Group, Uid};

use crate::args::InstallDir;
use crate::files::{self, Owner};
use crate::print;

pub const AUTHORITY: &str = "ca.pem";
pub const CREDENTIALS: &str = "nats.creds";
pub const CHAIN: &str = "tls.pem";
pub const KEY: &str = "tls.key";
pub const SECRET: &str = "cluster.secret";

/// A service or role on a host. Each has its own folder of keys.
#[derive(Clone, Copy, PartialEq)]
pub enum Component {
    Nats,
    Coordinator,
    Gateway,
    Agent,
    LoginNode,
    Operator,
    Authority,
}

impl Component {
    pub const SERVER: [Self; 3] = [Self::Nats, Self::Coordinator, Self::Gateway];

    pub fn name(self) -> &'static str {
        match self {
            Self::Nats => "nats",
            Self::Coordinator => "coordinator",
            Self::Gateway => "gateway",
            Self::Agent => "agent",
            Self::LoginNode => "login-node",
            Self::Operator => "operator",
            Self::Authority => "authority",
        }
    }

    fn group(self) -> Option<&'static str> {
        match self {
            Self::Nats => Some("neap-nats"),
            Self::Coordinator => Some("neap"),
            Self::Gateway => Some("neap-gateway"),
            Self::LoginNode => Some("neap-login"),
            Self::Agent | Self::Operator | Self::Authority => None,
        }
    }
}

pub struct Layout {
    pub root: PathBuf,
    /// True for `/etc/neap`, with accounts and systemd units. False for a self-contained `--dir`.
    pub is_system: bool,
}

impl Layout {
    pub fn to_read(InstallDir { dir }: InstallDir) -> Result<Self> {
        let is_system = dir.is_none();
        Ok(Self { root: std::path::absolute(dir.unwrap_or_else(|| "/etc/neap".into()))?, is_system })
    }

    pub fn to_write(install_dir: InstallDir) -> Result<Self> {
        let layout = Self::to_read(install_dir)?;
        ensure!(!layout.is_system || Uid::effective().is_root(), "this writes /etc/neap; run it with sudo");
        // nats-server's configuration has no way to quote these.
        let is_plain = layout.root.to_str().is_some_and(|path| !path.contains(['\'', '\n']));
        ensure!(is_plain, "choose a --dir whose path is UTF-8, with no quote or line end");
        Ok(layout)
    }

    pub fn config(&self, component: Component) -> PathBuf {
        self.root.join(component.name()).with_extension(if component == Component::Nats { "conf" } else { "toml" })
    }

    pub fn secret(&self, component: Component, name: &str) -> PathBuf {
        self.root.join(component.name()).join(name)
    }

    pub fn socket(&self) -> PathBuf {
        if self.is_system { SYSTEM_SOCKET.into() } else { self.root.join(neap_client::config::SOCKET_NAME) }
    }

    pub fn state(&self, component: Component) -> PathBuf {
        let folder = if self.is_system { Path::new("/var/lib") } else { &self.root };
        folder.join(format!("neap-{}", component.name()))
    }

    /// Fails if this host is already set up for another cluster.
    pub fn check_cluster(&self, authority: &str) -> Result<()> {
        let (file, root) = (self.root.join(AUTHORITY), self.root.display());
        let is_same = !file.exists() || text_file::read(&file)?.split_whitespace().eq(authority.split_whitespace());
        ensure!(is_same, "this host belongs to another cluster; stop its services, and move {root} away first");
        Ok(())
    }

    pub fn write_authority(&self, authority: &str) -> Result<()> {
        make_folder(&self.root, 0o755, None)?;
        files::write(&self.root.join(AUTHORITY), authority.as_bytes(), 0o644, None)
    }

    /// Writes a configuration file unless it exists, since an administrator may have edited it.
    pub fn write_config_if_absent(&self, component: Component, text: &str) -> Result<()> {
        let file = self.config(component);
        if file.exists() {
            print::note(format!("kept {} as it is", file.display()));
            return Ok(());
        }
        files::write(&file, text.as_bytes(), 0o644, None)
    }

    pub fn write_secret(&self, component: Component, name: &str, text: &str) -> Result<()> {
        let find = |name| Group::from_name(name)?.with_context(|| format!("there is no group {name}; add it"));
        let group = component.group().filter(|_| self.is_system).map(find).transpose()?.map(|group| group.gid.as_raw());
        let mode = if group.is_some() { 0o750 } else { 0o700 };
        make_folder(&self.root.join(component.name()), mode, group)?;
        files::write(&self.secret(component, name), text.as_bytes(), mode & 0o666, group.map(Owner::Group))
    }

    /// Returns a service's `[nats]` table as dotted keys, so that top-level settings can still be appended to the file.
    pub fn nats_table(&self, component: Component, url: &str) -> String {
        let [credentials, authority] = [self.secret(component, CREDENTIALS), self.root.join(AUTHORITY)].map(quoted);
        format!("nats.url = {}\nnats.credentials_file = {credentials}\nnats.ca_file = {authority}\n", quoted(url))
    }
}

/// Quotes text as a TOML string.
pub fn quoted(text: impl AsRef<Path>) -> String {
    toml::Value::from(text.as_ref().to_string_lossy().into_owned()).to_string()
}

/// Creates a folder with exactly this mode, whatever the umask.
fn make_folder(path: &Path, mode: u32, group: Option<u32>) -> Result<()> {
    let made = fs::create_dir_all(path).and_then(|()| chown(path, None, group));
    (made.and_then(|()| fs::set_permissions(path, Permissions::from_mode(mode))))
        .with_context(|| format!("cannot make {}", path.display()))
}
