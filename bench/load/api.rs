//! Load on the coordinator's API. It is sent on open connections, so that connecting is not measured.

use std::cell::Cell;

use anyhow::Result;
use futures_util::future::try_join_all;
use neap_client::{Client, Connection, Method};
use neap_protocol::api::ErrorCode;
use neap_spec::request::JobRequest;
use serde::de::DeserializeOwned;

const CONNECTIONS: usize = 16;

pub async fn get<T: DeserializeOwned>(client: &Client, path: &str) -> Result<T> {
    Ok(serde_json::from_slice(&request(&mut client.connect().await?, Method::GET, path, Vec::new()).await?)?)
}

pub async fn submit(connection: &mut Connection<'_>, job: &JobRequest) -> Result<()> {
    request(connection, Method::POST, "/v1/jobs", serde_json::to_vec(job)?).await.map(drop)
}

/// Submits jobs as fast as the coordinator takes them.
pub async fn submit_many(client: &Client, count: usize, job: impl Fn() -> JobRequest) -> Result<()> {
    let left = Cell::new(count);
    let submit = async |_| {
        let mut connection = client.connect().await?;
        while left.replace(left.get().saturating_sub(1)) > 0 {
            submit(&mut connection, &job()).await?;
        }
        anyhow::Ok(())
    };
    try_join_all((0..CONNECTIONS).map(submit)).await.map(drop)
}

/// Repeats a rate-limited request with no pause, as a careless script would.
async fn request(connection: &mut Connection<'_>, method: Method, path: &str, body: Vec<u8>) -> Result<Vec<u8>> {
    loop {
        match connection.request(method.clone(), path, body.clone()).await {
            Err(error) if error.code() == Some(ErrorCode::RateLimited) => {}
            reply => return Ok(reply?.into_body().into()),
        }
    }
}
