//! The model's server: a stand-in whose text depends on its version and on all the text before.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::time::Duration;
use std::{env, fs, process, thread};

use anyhow::{Result, anyhow};
use model_stand_in::{Model, Server};
use nix::sys::signal::{Signal, raise};
use serde_json::{Value, json};

use crate::job::{Event, MODEL, record};

/// The first replica that finds this file in the middle of a reply takes it, and gets SIGKILL.
pub const KILL_FILE: &str = "kill-a-replica";
const EVENT_PAUSE: Duration = Duration::from_millis(60);

pub fn model(version: u32) -> Model {
    Model { version: version.to_string(), server: if version.is_multiple_of(2) { Server::Vllm } else { Server::Llama } }
}

pub fn serve(version: u32) -> Result<()> {
    let listener = TcpListener::bind(("0.0.0.0", env::var("PORT")?.parse()?))?;
    for (number, stream) in listener.incoming().enumerate() {
        let (stream, id) = (stream?, format!("{}-{number}", process::id()));
        thread::spawn(move || answer(stream, version, &id));
    }
    Ok(())
}

fn answer(mut stream: TcpStream, version: u32, id: &str) -> Result<()> {
    let (mut reader, mut head) = (BufReader::new(&stream), String::new());
    while !head.ends_with("\r\n\r\n") && reader.read_line(&mut head)? > 0 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: ")).map_or(Ok(0), str::parse)?;
    let request: Value = serde_json::from_reader(reader.take(length)).unwrap_or_default();
    let call = request["user"].as_str();
    call.map(|call| record(call, Event::Visited(version))).transpose()?;
    let (status, pieces) = match model(version).reply(&request, id) {
        _ if head.starts_with("GET") => (200, vec![json!({"data": [{"id": MODEL}]}).to_string()]),
        Ok(pieces) => (200, pieces),
        Err(problem) => (400, vec![json!({"error": {"message": problem}}).to_string()]),
    };
    let kind = match &pieces[..] {
        [whole] => format!("application/json\r\nContent-Length: {}", whole.len()),
        _ => "text/event-stream".to_owned(),
    };
    stream.write_all(format!("HTTP/1.1 {status} -\r\nConnection: close\r\nContent-Type: {kind}\r\n\r\n").as_bytes())?;
    for (sent, piece) in pieces.iter().enumerate() {
        if let Some(call) = call {
            thread::sleep(EVENT_PAUSE);
            if sent == pieces.len() / 2 && fs::remove_file(KILL_FILE).is_ok() {
                record(call, Event::Killed(version))?;
                return Err(anyhow!("{:?}", raise(Signal::SIGKILL)));
            }
        }
        stream.write_all(piece.as_bytes())?;
    }
    Ok(())
}
