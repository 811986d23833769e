//! A stand-in server for the gateway's tests: `replica VERSION`. Like vLLM, it dies at once on SIGTERM. With a further
//! argument it also has the routes of `openai.rs`.
//!
//! Tests steer it through files in its working directory. It appends each request's path to `requests`, except for the
//! agent's and the gateway's probes: `/health`, and `/v1/models` unless `listing.VERSION` exists.
//!
//! | Path | Reply |
//! |---|---|
//! | `/health` | 503 while `loading.VERSION` or `unready.REPLICA` exists; none, once, if `slow.REPLICA` does |
//! | `/v1/models` | a list, with the status that is in the file `listing.VERSION`, if that exists |
//! | `/stream` | ten chunks, 20 ms apart |
//! | `/endless` | two chunks a second |
//! | `/hold/NAME` | one chunk, and another once the file NAME exists; it makes `left.NAME` if the client leaves |
//! | `/think/NAME` | the same, without the first chunk or the head |
//! | `/events` | one event; like llama-server, it then ignores further requests on that connection, without warning |
//! | `/zeros/MIB` | that many mebibytes; it makes `left.zeros` if the client leaves |
//! | `/socket` | a WebSocket that echoes |
//! | `/moved`, `/die` | a redirect; no reply, since the server exits |
//! | any other | the request's head, and its body's length and checksum |

mod openai;

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::Path;
use std::time::Duration;
use std::{env, thread};

use tungstenite::WebSocket;
use tungstenite::protocol::Role;

const CHUNKED: &str = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";

fn main() -> io::Result<()> {
    let listener = TcpListener::bind(format!("127.0.0.1:{}", variable("PORT")))?;
    for stream in listener.incoming() {
        let stream = stream?;
        thread::Builder::new().stack_size(256 << 10).spawn(move || serve(stream))?;
    }
    Ok(())
}

fn variable(name: &str) -> String {
    env::var(name).unwrap_or_default()
}

fn serve(mut stream: TcpStream) -> io::Result<()> {
    stream.set_nodelay(true)?;
    let mut reader = BufReader::new(stream.try_clone()?);
    let (version, replica) = (env::args().nth(1).unwrap_or_default(), variable("NEAP_REPLICA"));
    let who = format!("replica {replica} of {version}\n");
    let listing = format!("listing.{version}");
    loop {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            if reader.read_line(&mut head)? == 0 {
                return Ok(());
            }
        }
        let path = head.split(' ').nth(1).unwrap_or_default();
        if let Some(model) = openai::model().filter(|_| path.starts_with("/v1/")) {
            let mut body =
                vec![0; header(&head, "content-length").map_or(Ok(0), str::parse).map_err(io::Error::other)?];
            reader.read_exact(&mut body)?;
            openai::serve(&model, path, &body, &mut stream)?;
            continue;
        }
        if path != "/health" && (path != "/v1/models" || Path::new(&listing).exists()) {
            File::options().create(true).append(true).open("requests")?.write_all(format!("{path}\n").as_bytes())?;
        }
        let body = read_body(&head, &mut reader)?;
        let mut reply = |status: &str, body: &str| {
            stream.write_all(format!("HTTP/1.1 {status}\r\nContent-Length: {}\r\n\r\n{body}", body.len()).as_bytes())
        };
        match path[1..].split_once('/').unwrap_or((&path[1..], "")) {
            ("health", _) => {
                if fs::remove_file(format!("slow.{replica}")).is_ok() {
                    return reader.fill_buf().map(drop).and(fs::write(format!("left.slow.{replica}"), "left"));
                }
                let is_unready = [format!("loading.{version}"), format!("unready.{replica}")]
                    .iter()
                    .any(|file| Path::new(file).exists());
                reply(if is_unready { "503 Loading" } else { "200 OK" }, "")?;
            }
            ("v1", "models") if Path::new(&listing).exists() => {
                reply(&fs::read_to_string(&listing)?, r#"{"object": "list", "data": [{"id": "m"}]}"#)?;
            }
            ("moved", _) => reply("307 Moved\r\nLocation: /docs", "")?,
            ("events", _) => {
                reply("200 OK\r\nContent-Type: text/event-stream", "data: 1\n\n")?;
                return reader.fill_buf().map(drop);
            }
            ("die", _) => std::process::exit(3),
            ("stream", _) => {
                stream.write_all(CHUNKED.as_bytes())?;
                for _ in 0..10 {
                    chunk(&mut stream, who.as_bytes())?;
                    thread::sleep(Duration::from_millis(20));
                }
                chunk(&mut stream, b"")?;
            }
            ("endless", _) => {
                stream.write_all(CHUNKED.as_bytes())?;
                loop {
                    chunk(&mut stream, &[b'x'; 256])?;
                    thread::sleep(Duration::from_millis(500));
                }
            }
            (kind @ ("hold" | "think"), name) => {
                if kind == "hold" {
                    stream.write_all(CHUNKED.as_bytes()).and_then(|()| chunk(&mut stream, who.as_bytes()))?;
                }
                hold(&mut stream, name)?;
                if kind == "think" {
                    stream.write_all(CHUNKED.as_bytes())?;
                }
                chunk(&mut stream, b"done\n").and_then(|()| chunk(&mut stream, b""))?;
            }
            ("zeros", size) => {
                let size = size.parse::<u64>().unwrap_or_default() << 20;
                stream.write_all(format!("HTTP/1.1 200 OK\r\nContent-Length: {size}\r\n\r\n").as_bytes())?;
                io::copy(&mut io::repeat(0).take(size), &mut stream)
                    .inspect_err(|_| drop(fs::write("left.zeros", "left")))?;
            }
            ("socket", _) => return echo_messages(&head, stream).map_err(io::Error::other),
            _ => reply("200 OK", &format!("{who}{head}{body}\n"))?,
        }
    }
}

fn header<'a>(head: &'a str, name: &str) -> Option<&'a str> {
    head.lines()
        .filter_map(|line| line.split_once(": "))
        .find(|(key, _)| key.eq_ignore_ascii_case(name))
        .map(|(_, value)| value)
}

fn read_body(head: &str, reader: &mut impl BufRead) -> io::Result<String> {
    let (mut length, mut checksum, mut buffer) = (0, crc32fast::Hasher::new(), vec![0; 16 << 10]);
    let is_chunked = header(head, "transfer-encoding").is_some();
    loop {
        let mut line = String::new();
        let size = match is_chunked {
            true => reader
                .read_line(&mut line)
                .and_then(|_| usize::from_str_radix(line.trim(), 16).map_err(io::Error::other))?,
            false => header(head, "content-length").map_or(Ok(0), str::parse).map_err(io::Error::other)?,
        };
        for start in (0..size).step_by(buffer.len()) {
            let part = &mut buffer[..(size - start).min(16 << 10)];
            reader.read_exact(part)?;
            checksum.update(part);
        }
        length += size;
        if is_chunked {
            reader.read_line(&mut line)?;
        }
        if !is_chunked || size == 0 {
            return Ok(format!("{length} bytes, checksum {}", checksum.finalize()));
        }
    }
}

fn chunk(stream: &mut TcpStream, bytes: &[u8]) -> io::Result<()> {
    stream.write_all(&[format!("{:x}\r\n", bytes.len()).as_bytes(), bytes, b"\r\n"].concat())
}

fn hold(stream: &mut TcpStream, name: &str) -> io::Result<()> {
    stream.set_read_timeout(Some(Duration::from_millis(10)))?;
    while !Path::new(name).exists() {
        if !stream.peek(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock) {
            fs::write(format!("left.{name}"), "left")?;
            return Err(io::ErrorKind::ConnectionAborted.into());
        }
    }
    stream.set_read_timeout(None)
}

fn echo_messages(head: &str, mut stream: TcpStream) -> tungstenite::Result<()> {
    let key =
        tungstenite::handshake::derive_accept_key(header(head, "sec-websocket-key").unwrap_or_default().as_bytes());
    write!(
        stream,
        "HTTP/1.1 101 Switching\r\nConnection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Accept: {key}\r\n\r\n"
    )?;
    let mut socket = WebSocket::from_raw_socket(stream, Role::Server, None);
    loop {
        let message = socket.read()?;
        socket.send(message)?;
    }
}
