//! The services' logs, on standard error.

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Args, ValueEnum};
use tracing_subscriber::filter::{LevelFilter, Targets};
use tracing_subscriber::prelude::*;

#[derive(Args, Default)]
pub struct Logging {
    /// With json, each line of the log is an object with `timestamp`, `level` and `message`
    #[arg(long, value_name = "FORMAT", default_value = "text", env = "NEAP_LOG_FORMAT")]
    log_format: Format,
}

#[derive(Clone, Copy, Default, PartialEq, ValueEnum)]
enum Format {
    #[default]
    Text,
    Json,
}

impl Logging {
    pub fn around(self, work: impl FnOnce() -> Result<()>) -> Result<ExitCode> {
        let format = tracing_subscriber::fmt::layer().with_writer(io::stderr).with_target(false);
        let format = match self.log_format {
            Format::Text => format.boxed(),
            Format::Json => format.json().flatten_event(true).boxed(),
        };
        let levels = Targets::new().with_target("neap", LevelFilter::INFO).with_default(LevelFilter::ERROR);
        tracing_subscriber::registry().with(format).with(levels).init();
        match work() {
            // Log the fatal error as JSON too, so that a log collector can parse it.
            Err(error) if self.log_format == Format::Json => {
                tracing::error!("{error:#}");
                Ok(ExitCode::FAILURE)
            }
            outcome => outcome.map(|()| ExitCode::SUCCESS),
        }
    }
}
