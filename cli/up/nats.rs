//! The nats-server of a personal cluster.

use std::fs;
use std::path::Path;

pub const CONFIG: &str = "nats.conf";

/// Returns the server's configuration. Without a port, the server picks a free one and writes it to a file.
pub fn config(token: &str, port: Option<u16>) -> String {
    let port = port.map_or("port: -1\nports_file_dir: \".\"".to_owned(), |port| format!("port: {port}"));
    format!(
        "host: \"127.0.0.1\"\n{port}\nauthorization {{ token: \"{token}\" }}\n\
         jetstream {{ store_dir: \".\", sync_interval: always }}\n"
    )
}

pub fn take_port(folder: &Path, pid: u32) -> Option<u16> {
    let mut files = fs::read_dir(folder).ok()?.flatten().map(|entry| entry.path());
    let file = files.find(|path| path.to_string_lossy().ends_with(&format!("_{pid}.ports")))?;
    let ports: serde_json::Value = serde_json::from_slice(&fs::read(&file).ok()?).ok()?;
    let port = ports["nats"][0].as_str()?.rsplit(':').next()?.parse().ok()?;
    let _ = fs::remove_file(file);
    Some(port)
}
