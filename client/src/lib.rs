//! The HTTP client of neap's API, for the CLI, Slurm's commands, the benchmarks and the tests.
//! It prints nothing but a step's output.
//!
//! ```no_run
//! # async fn example() -> anyhow::Result<()> {
//! let client = neap_client::Client::new(neap_client::Config::discover()?);
//! let job = client.job(7).await?.job;
//! # Ok(()) }
//! ```

mod allocation;
pub mod caller;
mod client;
pub mod config;
pub mod console;
mod credential;
mod error;
mod relay;
mod routes;
pub mod step;
mod stream;
mod tls;
mod transport;

pub use allocation::Allocation;
pub use client::{Client, Connection, parse};
pub use config::{Config, Endpoint};
pub use error::{Error, Result};
pub use hyper::{Method, StatusCode};
pub use relay::{RelayInput, RelayOutput};
pub use routes::{job_path, query, segment};
pub use stream::{Body, Items, Lines};
