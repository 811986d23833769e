//! What a process is given in place of a login: by its task's shim, or by a login node's service.
//!
//! Both listen on a Unix socket, learn from the kernel who has connected, write one [`Answer`] as JSON, and close.

use std::fmt;

use serde::{Deserialize, Serialize};

/// The variable that names a task's socket, in Linux's abstract namespace.
pub const TASK_SOCKET_VARIABLE: &str = "NEAP_TASK_SOCKET";
pub const LOGIN_NODE_SOCKET: &str = "/run/neap-login-node/neap.sock";
pub const LOGIN_NODE_CONFIG: &str = "/etc/neap/login-node.toml";

/// A shim's second abstract socket, which a process can find from its ancestors when it has no environment.
pub fn socket_of_shim(pid: u32) -> String {
    format!("neap-shim/{pid}")
}

/// A credential, or why the caller gets none.
pub type Answer = Result<Credential, String>;

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub struct Credential {
    /// The coordinators, in the order to try them.
    pub urls: Vec<String>,
    /// The path of a coordinator's socket on its own host. A job may inherit a `NEAP_URL` that names it.
    #[serde(default)]
    pub socket: Option<String>,
    /// It carries the pin of the cluster's certificate authority. Without one, a coordinator's socket knows the caller.
    pub token: Option<String>,
}

/// Leaves out the token, so that no log can have it.
impl fmt::Debug for Credential {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Credential").field("urls", &self.urls).finish_non_exhaustive()
    }
}
