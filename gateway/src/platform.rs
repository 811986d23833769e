//! The gateway's interface to the coordinator and to replicas. NATS and TCP implement it, and so does the simulation.

use std::io;

use anyhow::Result;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use neap_protocol::routes::GatewayReport;
use tokio::io::{AsyncRead, AsyncWrite};

pub trait Bus {
    /// Loses nothing if it is cancelled.
    fn next(&mut self) -> impl Future<Output = Arrival>;
    /// Publishes a report, which may be lost.
    fn publish(&self, report: &GatewayReport) -> impl Future<Output = ()>;
    /// Starts or stops the arrival of the agents' reports.
    fn follow_nodes(&mut self, is_wanted: bool) -> impl Future<Output = Result<()>>;
}

#[derive(Clone)]
pub enum Arrival {
    Routes(Bytes),
    NodeReport(Bytes),
    /// The coordinator may have missed the last report.
    RollCall,
}

pub trait Network: Send + Sync {
    fn connect<'a>(&'a self, address: &'a str, port: u16) -> BoxFuture<'a, io::Result<Box<dyn Stream>>>;
}

pub trait Stream: AsyncRead + AsyncWrite + Unpin + Send {}

impl<T: AsyncRead + AsyncWrite + Unpin + Send> Stream for T {}
