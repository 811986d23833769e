//! Host names and addresses.

use anyhow::{Context, Result};

pub fn host_name() -> Result<String> {
    Ok(nix::unistd::gethostname().context("cannot read the host's name")?.to_string_lossy().into_owned())
}

/// The host's name up to its first dot.
pub fn short_host_name() -> Result<String> {
    Ok(host_name()?.split('.').next().unwrap_or_default().to_owned())
}

/// Formats `HOST:PORT` for a URL, where an IPv6 address needs brackets.
pub fn host_and_port(address: &str, port: u16) -> String {
    if address.contains(':') { format!("[{address}]:{port}") } else { format!("{address}:{port}") }
}

#[cfg(test)]
mod tests {
    use super::host_and_port;

    #[test]
    fn only_an_ipv6_address_gets_brackets() {
        let joined = ["gpu-01", "10.0.0.1", "fd00::1"].map(|address| host_and_port(address, 80));
        assert_eq!(joined, ["gpu-01:80", "10.0.0.1:80", "[fd00::1]:80"]);
    }
}
