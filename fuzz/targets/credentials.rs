//! A job's token is accepted only as it was signed, and only for its own journal.
#![no_main]
#![expect(dead_code, reason = "the modules are included whole, and only their parsers are called")]

#[path = "../../coordinator/src/job_credentials.rs"]
mod job_credentials;

/// Stands in for the coordinator's, with the secret that signed the seed.
mod config {
    use anyhow::Result;

    pub struct Config {
        pub secret_file: Option<()>,
        pub socket: &'static str,
    }

    impl Config {
        pub fn file_token(&self) -> Result<Option<&str>> {
            Ok(Some("fuzz"))
        }

        pub fn urls(&self) -> Result<Vec<String>> {
            Ok(Vec::new())
        }

        pub fn pin(&self) -> Result<Option<String>> {
            Ok(None)
        }
    }
}

mod keys {
    pub struct Keys;

    impl Keys {
        pub fn read(_: &()) -> anyhow::Result<Self> {
            Ok(Self)
        }

        pub fn derive(&self, _: &str) -> [u8; 0] {
            []
        }
    }
}

use job_credentials::JobCredentials;
use neap_service::login_node::Key;
use neap_service::token::without_pin;

const SIGNED: &str = include_str!("../seeds/credentials/job");

libfuzzer_sys::fuzz_target!(|text: &str| {
    let credentials = JobCredentials::new(&config::Config { secret_file: None, socket: "/socket" }).unwrap();
    assert_eq!(credentials.verify("journal", text).is_some(), without_pin(text) == SIGNED);
    assert_eq!(credentials.verify("another", text), None);
    assert!(Key::parse(text).is_none_or(|key| key.public().len() == 64));
});
