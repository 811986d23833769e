//! One connection to the coordinator's API.

use std::cell::Cell;

use anyhow::{Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use http_body_util::{BodyExt, Full};
use hyper::client::conn::http1::{self, SendRequest};
use hyper::{Request, StatusCode};
use hyper_util::rt::TokioIo;
use neap_protocol::api::{IDEMPOTENCY_KEY, Submission};
use serde::de::DeserializeOwned;
use tokio::net::TcpStream;

const CONNECTIONS: usize = 16;

#[derive(Clone)]
pub struct Caller {
    pub address: String,
    pub token: String,
}

pub struct Api {
    sender: SendRequest<Full<Bytes>>,
    token: String,
}

impl Caller {
    pub async fn connect(&self) -> Result<Api> {
        let stream = TcpStream::connect(&self.address).await?;
        stream.set_nodelay(true)?;
        let (sender, connection) = http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        Ok(Api { sender, token: self.token.clone() })
    }

    pub async fn get<T: DeserializeOwned>(&self, path: &str) -> Result<T> {
        Ok(serde_json::from_slice(&self.connect().await?.send("GET", path, Bytes::new()).await?)?)
    }

    /// Submits `count` jobs as fast as the coordinator accepts them.
    pub async fn submit_many(&self, count: usize, job: impl Fn() -> Submission) -> Result<()> {
        let left = Cell::new(count);
        let submit = async |_| {
            let mut api = self.connect().await?;
            while left.replace(left.get().saturating_sub(1)) > 0 {
                api.submit(&job()).await?;
            }
            anyhow::Ok(())
        };
        try_join_all((0..CONNECTIONS).map(submit)).await.map(drop)
    }
}

impl Api {
    pub async fn submit(&mut self, job: &Submission) -> Result<()> {
        self.send("POST", "/v1/jobs", serde_json::to_vec(job)?.into()).await.map(drop)
    }

    /// Sends a request. If it is rate-limited, it is repeated with no pause, as a careless script would do.
    async fn send(&mut self, method: &str, path: &str, body: Bytes) -> Result<Bytes> {
        let request = Request::builder().method(method).uri(path).header("host", "neap");
        let request = request.header("authorization", format!("Bearer {}", self.token));
        let request =
            request.header(IDEMPOTENCY_KEY, uuid::Uuid::new_v4().simple().to_string()).body(Full::new(body))?;
        loop {
            self.sender.ready().await?;
            let (head, body) = self.sender.send_request(request.clone()).await?.into_parts();
            let body = body.collect().await?.to_bytes();
            if head.status != StatusCode::TOO_MANY_REQUESTS {
                ensure!(head.status.is_success(), "{path}: {}", String::from_utf8_lossy(&body));
                return Ok(body);
            }
        }
    }
}
