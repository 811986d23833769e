//! A raw HTTP client that shows exactly what the gateway sends, and a group of such clients to make load.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use serde_json::Value;

use crate::cluster::{eventually, text};

#[derive(Clone)]
pub struct GatewayClient {
    pub address: String,
    token: String,
}

/// A request whose reply has not been read to its end.
pub struct Pending {
    pub stream: TcpStream,
    received: Vec<u8>,
}

#[derive(Debug)]
pub struct Reply {
    /// The HTTP status, or 0 if no reply came.
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl GatewayClient {
    pub fn at(url: &str, token: &str) -> Self {
        Self { address: url.split_once("://").unwrap().1.to_owned(), token: token.to_owned() }
    }

    pub fn with_token(&self, token: &str) -> Self {
        Self { token: token.to_owned(), ..self.clone() }
    }

    pub fn send_raw(&self, bytes: &[u8]) -> Pending {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        // Errors are ignored: the gateway may refuse and close the connection before everything is sent.
        let _ = stream.write_all(bytes);
        Pending { stream, received: Vec::new() }
    }

    /// Sends a request's head. `request` is a method and a path, and each line of `headers` must end in CRLF.
    pub fn send_head(&self, request: &str, headers: &str) -> Pending {
        let token =
            if self.token.is_empty() { String::new() } else { format!("Authorization: Bearer {}\r\n", self.token) };
        self.send_raw(
            format!("{request} HTTP/1.1\r\nHost: front\r\nConnection: close\r\n{token}{headers}\r\n").as_bytes(),
        )
    }

    pub fn begin(&self, path: &str) -> Pending {
        self.send_head(&format!("GET {path}"), "")
    }

    pub fn get(&self, path: &str) -> Reply {
        self.begin(path).finish()
    }

    pub fn post(&self, path: &str, body: &str) -> Reply {
        self.begin_post(path, body).finish()
    }

    pub fn begin_post(&self, path: &str, body: &str) -> Pending {
        let mut pending = self.send_head(&format!("POST {path}"), &format!("Content-Length: {}\r\n", body.len()));
        let _ = pending.stream.write_all(body.as_bytes());
        pending
    }

    /// Requests `/hold/FILE` and waits for the first chunk. Returns the open request and the replica's number.
    #[track_caller]
    pub fn hold(&self, model: &str, file: &str) -> (Pending, String) {
        let mut pending = self.begin(&format!("/{model}/hold/{file}"));
        pending.read_until(|received| received.contains(" of ") && received.ends_with("\r\n"));
        let replica = text(&pending.received).split("replica ").nth(1).unwrap().split(' ').next().unwrap().to_owned();
        (pending, replica)
    }

    /// Repeats a GET until it has this status. The coordinator answers a command and updates the gateway at the same
    /// time, so a test's first request may arrive before the update.
    #[track_caller]
    pub fn await_status(&self, path: &str, status: u16) -> Reply {
        eventually(|| {
            let reply = self.get(path);
            if reply.status == status { Ok(reply) } else { Err(format!("{reply:?}")) }
        })
    }

    #[track_caller]
    pub fn await_replicas(&self, model: &str, wanted: &[&str]) {
        eventually(|| {
            let ask = |_| self.get(&format!("/{model}/who")).body.split(' ').nth(1).unwrap_or_default().to_owned();
            let answered: std::collections::BTreeSet<String> = (0..4 * wanted.len()).map(ask).collect();
            answered.iter().eq(wanted).then_some(()).ok_or(format!("{answered:?} answered"))
        });
    }
}

impl Pending {
    #[track_caller]
    pub fn read_until(&mut self, is_enough: impl Fn(&str) -> bool) {
        while !is_enough(&text(&self.received)) {
            let mut buffer = [0; 1024];
            let length = self.stream.read(&mut buffer).unwrap();
            assert!(length > 0, "{}", text(&self.received));
            self.received.extend(&buffer[..length]);
        }
    }

    pub fn finish(mut self) -> Reply {
        // Errors are ignored: the bytes received before a connection reset are still the reply.
        let _ = self.stream.read_to_end(&mut self.received);
        let whole = text(&self.received);
        let (head, body) = whole.split_once("\r\n\r\n").unwrap_or((&whole, ""));
        let status = head.get(9..12).and_then(|status| status.parse().ok()).unwrap_or(0);
        Reply { status, head: head.to_lowercase(), body: body.to_owned() }
    }
}

impl Reply {
    pub fn is_whole_stream(&self) -> bool {
        self.status == 200 && self.body.ends_with("\r\n0\r\n\r\n")
    }

    /// The body, without the sizes of its chunks.
    pub fn content(&self) -> String {
        match self.head.contains("transfer-encoding: chunked") {
            true => self.body.split("\r\n").skip(1).step_by(2).collect(),
            false => self.body.clone(),
        }
    }

    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("not JSON: {self:?}"))
    }

    /// Checks that this is an error in OpenAI's shape.
    #[track_caller]
    pub fn assert_refused(&self, status: u16, code: &str) {
        let error = &self.json()["error"];
        assert!(self.status == status && error["code"] == code && error["message"].is_string(), "{self:?}");
        assert_eq!(self.head.contains("retry-after: "), matches!(status, 429 | 503));
    }
}

/// Clients that each send one streaming request after another, with no pause.
pub struct ClientLoad {
    replies: Arc<Mutex<Vec<Reply>>>,
    is_over: Arc<AtomicBool>,
    clients: Vec<JoinHandle<()>>,
}

impl ClientLoad {
    pub fn start(front: &GatewayClient, model: &str, clients: usize) -> Self {
        let (replies, is_over): (Arc<Mutex<Vec<Reply>>>, Arc<AtomicBool>) = Default::default();
        let client = |_| {
            let (front, path, replies, is_over) =
                (front.clone(), format!("/{model}/stream"), replies.clone(), is_over.clone());
            std::thread::spawn(move || {
                while !is_over.load(Ordering::Relaxed) {
                    let reply = front.get(&path);
                    replies.lock().unwrap().push(reply);
                }
            })
        };
        let clients = (0..clients).map(client).collect();
        let load = Self { replies, is_over, clients };
        load.await_more();
        load
    }

    #[track_caller]
    pub fn await_more(&self) {
        let wanted = self.replies.lock().unwrap().len() + 2 * self.clients.len();
        eventually(|| (self.replies.lock().unwrap().len() >= wanted).then_some(()).ok_or("no reply comes".to_owned()));
    }

    /// Stops the clients, checks that every stream was complete, and returns the replies.
    #[track_caller]
    pub fn assert_none_failed(mut self) -> Vec<Reply> {
        self.await_more();
        self.is_over.store(true, Ordering::Relaxed);
        self.clients.drain(..).for_each(|client| client.join().unwrap());
        let replies = std::mem::take(&mut *self.replies.lock().unwrap());
        let failed =
            replies.iter().filter(|reply| !reply.is_whole_stream() || reply.body.matches("replica").count() != 10);
        let failed: Vec<_> = failed.collect();
        assert!(failed.is_empty(), "{} of {} requests failed: {:?}", failed.len(), replies.len(), failed[0]);
        replies
    }
}

impl Drop for ClientLoad {
    fn drop(&mut self) {
        self.is_over.store(true, Ordering::Relaxed);
    }
}
