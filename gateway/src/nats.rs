//! The gateway's subjects on NATS.

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use async_nats::{Client, Subscriber};
use futures_util::StreamExt;
use neap_protocol::routes::{GatewayName, GatewayReport};
use neap_protocol::wire::subject;
use neap_service::bus::{self, NatsConfig};
use tokio::sync::Notify;
use tokio::time::timeout;

use crate::platform::{Arrival, Bus};

pub struct Nats {
    client: Client,
    name: GatewayName,
    connected: Arc<Notify>,
    routes: Subscriber,
    roll_calls: Subscriber,
    node_reports: Option<Subscriber>,
}

impl Nats {
    /// Tries until a server answers.
    pub async fn connect(config: &NatsConfig, name: GatewayName) -> Result<Self> {
        let (client, connected) = bus::connect(config, &format!("neap gateway {name}")).await?;
        let routes = client.subscribe(subject::routes(&name)).await?;
        let roll_calls = client.subscribe(subject::ROLL_CALL).await?;
        tokio::spawn(bus::reconnect_without_heartbeat(client.clone()));
        Ok(Self { client, name, connected, routes, roll_calls, node_reports: None })
    }

    pub async fn close(self) {
        let _ = timeout(Duration::from_millis(500), self.client.flush()).await;
    }
}

impl Bus for Nats {
    async fn next(&mut self) -> Arrival {
        tokio::select! {
            Some(message) = self.routes.next() => Arrival::Routes(message.payload),
            Some(message) = async { self.node_reports.as_mut()?.next().await } => Arrival::NodeReport(message.payload),
            Some(_) = self.roll_calls.next() => Arrival::RollCall,
            () = self.connected.notified() => Arrival::RollCall,
        }
    }

    async fn publish(&self, report: &GatewayReport) {
        bus::publish_report(&self.client, subject::gateway(&self.name), report).await;
    }

    async fn follow_nodes(&mut self, is_wanted: bool) -> Result<()> {
        self.node_reports = if is_wanted { Some(self.client.subscribe(subject::ALL_REPORTS).await?) } else { None };
        Ok(())
    }
}
