//! A webhook's receiver and a mail server, on loopback.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::{Arc, Mutex};

use serde_json::Value;

use crate::cluster::eventually;

/// Calls `serve` for each connection, on a thread of its own, and returns the port.
fn listen(serve: impl Fn(BufReader<TcpStream>) -> Option<()> + Clone + Send + 'static) -> u16 {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        for stream in listener.incoming().flatten() {
            let serve = serve.clone();
            std::thread::spawn(move || serve(BufReader::new(stream)));
        }
    });
    port
}

fn lines_until(stream: &mut BufReader<TcpStream>, last: &str) -> Vec<String> {
    stream.lines().map_while(Result::ok).take_while(|line| line != last).collect()
}

#[track_caller]
fn await_count<T: std::fmt::Debug>(count: usize, all: impl Fn() -> Vec<T>) -> Vec<T> {
    eventually(|| Some(all()).filter(|all| all.len() >= count).ok_or_else(|| format!("only {:#?} came", all())))
}

/// It never answers `/hang`, redirects `/moved`, and answers 503 while it is out of order.
pub struct Webhook {
    pub url: String,
    posts: Arc<Mutex<Vec<(String, Value)>>>,
    is_working: Arc<Mutex<bool>>,
}

impl Webhook {
    pub fn new() -> Self {
        let (posts, is_working) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Mutex::new(true)));
        let shared = (posts.clone(), is_working.clone());
        let port = listen(move |mut stream| {
            let head = lines_until(&mut stream, "");
            let path = head.first()?.split(' ').nth(1)?.to_owned();
            let mut body = vec![0; head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok())?];
            stream.read_exact(&mut body).ok()?;
            let is_working = *shared.1.lock().unwrap();
            let (path, status) = match path.as_str() {
                _ if !is_working => ("refused".to_owned(), "503 Unavailable"),
                "/moved" => (path, "307 Moved\r\nLocation: /elsewhere"),
                _ => (path, "200 OK"),
            };
            shared.0.lock().unwrap().push((path.clone(), serde_json::from_slice(&body).unwrap()));
            if path == "/hang" {
                return stream.read_exact(&mut [0]).ok();
            }
            write!(stream.get_mut(), "HTTP/1.1 {status}\r\nContent-Length: 0\r\nConnection: close\r\n\r\n").ok()
        });
        Self { url: format!("http://127.0.0.1:{port}"), posts, is_working }
    }

    pub fn set_working(&self, is_working: bool) {
        *self.is_working.lock().unwrap() = is_working;
    }

    /// Waits until at least `count` posts have come to a path, or have been `refused`.
    #[track_caller]
    pub fn posts(&self, path: &str, count: usize) -> Vec<Value> {
        let all = || self.posts.lock().unwrap().clone().into_iter();
        await_count(count, || all().filter(|(each, _)| each == path).map(|(_, body)| body).collect())
    }
}

pub struct MailServer {
    pub port: u16,
    mails: Arc<Mutex<Vec<String>>>,
}

impl MailServer {
    pub fn new() -> Self {
        let mails = Arc::new(Mutex::new(Vec::new()));
        let shared = mails.clone();
        let port = listen(move |mut stream| {
            let (mut dialogue, mut reply) = (String::new(), "220 ready");
            loop {
                write!(stream.get_mut(), "{reply}\r\n").ok()?;
                stream.read_line(&mut dialogue).ok().filter(|&length| length > 0)?;
                reply = if dialogue.ends_with("QUIT\r\n") { "221 bye" } else { "250 ok" };
                if dialogue.ends_with("DATA\r\n") {
                    write!(stream.get_mut(), "354 go on\r\n").ok()?;
                    dialogue += &lines_until(&mut stream, ".").join("\n");
                    shared.lock().unwrap().push(std::mem::take(&mut dialogue));
                }
            }
        });
        Self { port, mails }
    }

    /// Waits for `count` mails, and returns each with its envelope.
    #[track_caller]
    pub fn mails(&self, count: usize) -> Vec<String> {
        await_count(count, || self.mails.lock().unwrap().clone())
    }
}
