//! Prometheus metrics: a page of them, and a listener that serves nothing else.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Bytes;
use http_body_util::Full;
use hyper::body::Incoming;
use hyper::server::conn::http1::Builder;
use hyper::service::service_fn;
use hyper::{Request, Response, StatusCode, header};
use hyper_util::rt::TokioIo;
use prometheus::core::Collector;
use prometheus::{CounterVec, GaugeVec, IntCounter, Opts, Registry, TextEncoder};
use tokio::net::TcpListener;
use tokio::sync::Semaphore;

pub const CONTENT_TYPE: &str = "text/plain; version=0.0.4; charset=utf-8";
const MAX_SCRAPERS: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);

/// A page of metrics. It is built anew for each scrape, so series disappear with the things that they describe.
pub struct Page(Registry);

impl Page {
    pub fn new(service: &str) -> Self {
        let page = Self(Registry::new());
        let own = [([service, env!("CARGO_PKG_VERSION")], 1.0)];
        page.gauges("neap_build_info", "The service and its version.", ["service", "version"], own);
        page
    }

    pub fn counter(&self, name: &str, help: &str, count: u64) {
        let counter = IntCounter::new(name, help).expect("neap's own names are valid");
        counter.inc_by(count);
        self.add(counter);
    }

    pub fn counters<'a>(&self, name: &str, help: &str, label: &str, series: impl Iterator<Item = (&'a str, f64)>) {
        let counters = counters(name, help, label, &[]);
        series.for_each(|(value, count)| counters.with_label_values(&[value]).inc_by(count));
        self.add(counters);
    }

    pub fn gauge(&self, name: &str, help: &str, value: f64) {
        self.gauges::<&str, 0>(name, help, [], [([], value)]);
    }

    /// Adds a gauge with labels. Values with the same labels are summed.
    pub fn gauges<T: AsRef<str> + std::fmt::Debug, const N: usize>(
        &self,
        name: &str,
        help: &str,
        labels: [&str; N],
        series: impl IntoIterator<Item = ([T; N], f64)>,
    ) {
        let gauges = GaugeVec::new(Opts::new(name, help), &labels).expect("neap's own names are valid");
        series.into_iter().for_each(|(labels, value)| gauges.with_label_values(&labels).add(value));
        self.add(gauges);
    }

    pub fn add(&self, metric: impl Collector + 'static) {
        self.0.register(Box::new(metric)).expect("each metric has a name of its own");
    }

    pub fn text(&self) -> String {
        TextEncoder::new().encode_to_string(&self.0.gather()).expect("gathered metrics always encode")
    }
}

/// Counters that start at zero, so that the first increase shows in a rate.
pub fn counters(name: &str, help: &str, label: &str, values: &[&str]) -> CounterVec {
    let counters = CounterVec::new(Opts::new(name, help), &[label]).expect("neap's own names are valid");
    values.iter().for_each(|value| drop(counters.with_label_values(&[value])));
    counters
}

/// Serves `/metrics` in the background, to anyone who can reach the address.
pub async fn listen<F: Future<Output = Page> + Send>(
    address: Option<SocketAddr>,
    page: impl Fn() -> F + Send + Sync + 'static,
) -> Result<()> {
    let Some(address) = address else { return Ok(()) };
    let listener = TcpListener::bind(address)
        .await
        .with_context(|| format!("cannot listen on {address}; check metrics_listen"))?;
    tracing::info!("serving metrics on http://{}/metrics", listener.local_addr()?);
    let (page, permits) = (Arc::new(page), Arc::new(Semaphore::new(MAX_SCRAPERS)));
    tokio::spawn(async move {
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Ok((stream, _)) = listener.accept().await else {
                tokio::time::sleep(Duration::from_millis(100)).await;
                continue;
            };
            let page = page.clone();
            let service = service_fn(move |request| answer(request, page.clone()));
            let connection = Builder::new().keep_alive(false).serve_connection(TokioIo::new(stream), service);
            tokio::spawn(async move { drop((tokio::time::timeout(SCRAPE_TIMEOUT, connection).await, permit)) });
        }
    });
    Ok(())
}

async fn answer<F: Future<Output = Page>>(
    request: Request<Incoming>,
    page: Arc<impl Fn() -> F>,
) -> Result<Response<Full<Bytes>>, Infallible> {
    let (status, text) = match request.uri().path() {
        "/metrics" => (StatusCode::OK, page().await.text()),
        _ => (StatusCode::NOT_FOUND, "this address serves only /metrics\n".to_owned()),
    };
    let reply = Response::builder().status(status).header(header::CONTENT_TYPE, CONTENT_TYPE);
    Ok(reply.body(text.into()).expect("its parts are constants"))
}
