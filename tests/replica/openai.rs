//! OpenAI's routes, for `replica VERSION SERVER [NAME...]`. SERVER is `vllm`, `llama` or `deaf`.
//!
//! It lists the NAMEs and the lines of the file `adapters.REPLICA`. For each request that has a `user`,
//! it appends `USER REPLICA VERSION PID` to `generations`.
//!
//! | If | Then |
//! |---|---|
//! | `hold.USER` exists | it takes that file, sends six events, makes `held.USER` with its pid, and waits for `go.USER` |
//! | the user is `bad`, or `poison` | it answers 500, or exits |
//! | the user begins with `slow` | its events are 20 ms apart |
//! | `fault.PID` or `fault.VERSION` has `error`, `hang` or `die` | it does so on every generation |
//! | that word follows `real-` | it does so only if there is a user, which the gateway's probes lack |

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;
use std::{env, process, thread};

use model_stand_in::{Model, Server};
use serde_json::{Value, json};

use crate::{chunk, hold, variable};

static REPLIES: AtomicU64 = AtomicU64::new(0);
static RESPONSES: Mutex<BTreeSet<String>> = Mutex::new(BTreeSet::new());

pub fn model() -> Option<Model> {
    let server = match &*env::args().nth(2)? {
        "llama" => Server::Llama,
        "deaf" => Server::Deaf,
        _ => Server::Vllm,
    };
    Some(Model { version: env::args().nth(1)?, server })
}

fn reply(stream: &mut TcpStream, status: &str, body: impl ToString) -> io::Result<()> {
    let body = body.to_string();
    let head = format!("HTTP/1.1 {status}\r\nContent-Type: application/json\r\nContent-Length: {}\r\n\r\n", body.len());
    stream.write_all((head + &body).as_bytes())
}

fn refuse(stream: &mut TcpStream, status: &str, message: &str) -> io::Result<()> {
    reply(stream, status, json!({"error": {"message": message}}))
}

pub fn serve(model: &Model, path: &str, body: &[u8], stream: &mut TcpStream) -> io::Result<()> {
    let (request, pid): (Value, _) = (serde_json::from_slice(body).unwrap_or_default(), process::id());
    let (replica, id) = (variable("NEAP_REPLICA"), format!("{pid}x{}", REPLIES.fetch_add(1, Ordering::Relaxed)));
    let adapters = fs::read_to_string(format!("adapters.{replica}")).unwrap_or_default();
    let names = env::args().skip(3).chain(adapters.lines().map(Into::into));
    let names: Vec<String> = names.collect();
    if path == "/v1/models" {
        return reply(stream, "200 OK", json!({"data": names.iter().map(|id| json!({"id": id})).collect::<Vec<_>>()}));
    }
    if let Some(rest) = path.strip_prefix("/v1/responses") {
        let (mut known, previous) = (RESPONSES.lock().unwrap(), &request["previous_response_id"]);
        let wanted = rest.split('/').nth(1);
        if wanted.or(previous.as_str()).is_some_and(|id| !known.contains(id)) {
            return refuse(stream, "404 Not Found", "no such response");
        }
        let id = wanted.map_or(format!("resp_{id}"), str::to_owned);
        known.insert(id.clone());
        return reply(stream, "200 OK", json!({"id": id, "previous_response_id": previous}));
    }
    let user = request["user"].as_str();
    if let Some(user) = user {
        let line = format!("{user} {replica} {} {pid}\n", model.version);
        File::options().create(true).append(true).open("generations")?.write_all(line.as_bytes())?;
    }
    let fault = fs::read_to_string(format!("fault.{pid}")).or(fs::read_to_string(format!("fault.{}", model.version)));
    let fault = fault.unwrap_or_default();
    match (fault.strip_prefix("real-").filter(|_| user.is_some()).unwrap_or(&fault), user) {
        ("error", _) | (_, Some("bad")) => return refuse(stream, "500 Internal Server Error", "the engine is dead"),
        ("die", _) | (_, Some("poison")) => process::exit(3),
        ("hang", _) => return hold(stream, "never"),
        _ if !names.iter().any(|name| request["model"] == **name) => {
            return refuse(stream, "404 Not Found", "no such model");
        }
        _ => {}
    }
    match model.reply(&request, &id) {
        Ok(pieces) => send(stream, &pieces, user.unwrap_or_default()),
        Err(problem) => refuse(stream, "400 Bad Request", problem),
    }
}

fn send(stream: &mut TcpStream, pieces: &[String], user: &str) -> io::Result<()> {
    let is_held = fs::remove_file(format!("hold.{user}")).is_ok();
    let pause = |stream: &mut TcpStream| {
        fs::write(format!("held.{user}"), format!("{}\n", process::id()))
            .and_then(|()| hold(stream, &format!("go.{user}")))
    };
    if let [whole] = pieces {
        is_held.then(|| pause(stream)).transpose()?;
        return reply(stream, "200 OK", whole);
    }
    stream.write_all(b"HTTP/1.1 200 OK\r\nContent-Type: text/event-stream\r\nTransfer-Encoding: chunked\r\n\r\n")?;
    for (sent, event) in pieces.iter().enumerate() {
        (is_held && sent == 6).then(|| pause(stream)).transpose()?;
        chunk(stream, event.as_bytes())?;
        if user.starts_with("slow") {
            thread::sleep(Duration::from_millis(20));
        }
    }
    chunk(stream, b"")
}
