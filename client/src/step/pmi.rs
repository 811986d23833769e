//! The server of PMI-1 and PMI-2, by which the processes of an MPI program find each other. It does no I/O.
//!
//! Each step daemon relays its processes' connections here, so one table of keys serves the whole step.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Write;

/// A node of the step, and a connection to that node's daemon.
pub type Caller = (usize, u32);
pub type Replies = Vec<(Caller, Vec<u8>)>;

/// The longest value that a process is told it may store.
const MAX_VALUE_LENGTH: usize = 1024;
const MAX_MESSAGE_LENGTH: usize = 64 << 10;
const MAX_KEYS: usize = 1 << 20;
/// A PMI-2 message starts with its length, in this many characters.
const LENGTH_WIDTH: usize = 6;
/// How a client of PMIx starts its greeting.
const PMIX_GREETING: u8 = 0xff;
const STORE_NAME: &str = "neap";

/// Why a step's MPI processes cannot go on.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum MpiFailure {
    #[error(
        "this program's MPI library, such as Open MPI, finds its other processes through PMIx, which neap does not \
         serve; start the program with mpirun, in the job's script"
    )]
    NeedsPmix,
    #[error("this is an MPI program, and the step was told not to connect its processes")]
    Unwanted,
    #[error("rank {rank} called MPI_Abort with code {code}")]
    Aborted { rank: u32, code: i32 },
    #[error("rank {0} ended while the other ranks of the MPI program needed it")]
    Left(u32),
    #[error("the MPI library asked for \"{0:.40}\", which neap does not serve; start the program with mpirun")]
    Unsupported(String),
}

#[derive(Default)]
struct Connection {
    unread: Vec<u8>,
    rank: Option<u32>,
    is_pmi2: bool,
}

struct Message {
    caller: Caller,
    is_pmi2: bool,
    fields: BTreeMap<String, String>,
}

impl Message {
    fn get(&self, name: &str) -> &str {
        self.fields.get(name).map_or("", String::as_str)
    }

    fn reply_in_pmi1(&self, line: &str) -> (Caller, Vec<u8>) {
        (self.caller, format!("cmd={line}\n").into_bytes())
    }

    fn reply_in_pmi2(&self, fields: &[(&str, &str)]) -> (Caller, Vec<u8>) {
        let mut body = format!("cmd={}-response;", self.get("cmd"));
        let thread = self.fields.get("thrid").map(|thread| ("thrid", thread.as_str()));
        for (name, value) in thread.iter().chain(fields).chain(&[("rc", "0")]) {
            let _ = write!(body, "{name}={};", value.replace(';', ";;"));
        }
        (self.caller, format!("{:<LENGTH_WIDTH$}{body}", body.len()).into_bytes())
    }

    fn reply_with_value(&self, value: Option<&String>) -> (Caller, Vec<u8>) {
        match (self.is_pmi2, value) {
            (true, Some(value)) => self.reply_in_pmi2(&[("found", "TRUE"), ("value", value)]),
            (true, None) => self.reply_in_pmi2(&[("found", "FALSE")]),
            (false, Some(value)) => self.reply_in_pmi1(&format!("get_result rc=0 msg=success value={value}")),
            (false, None) => self.reply_in_pmi1("get_result rc=-1 msg=key_not_found value=unknown"),
        }
    }
}

/// The processes of one step, as MPI sees them.
#[derive(Default)]
pub struct World {
    size: usize,
    is_unwanted: bool,
    connections: BTreeMap<Caller, Connection>,
    /// By node, for a value that only one node sees, and key.
    values: BTreeMap<(Option<usize>, String), String>,
    at_barrier: Vec<Message>,
    /// Requests for a node's value that nobody has stored yet.
    awaiting_value: Vec<Message>,
    /// The ranks between MPI_Init and MPI_Finalize.
    active: BTreeSet<u32>,
    first_to_end: Option<u32>,
}

impl World {
    /// `nodes` has each rank's node. If MPI `is_unwanted`, a process that asks for it fails the step.
    pub fn new(nodes: &[usize], is_unwanted: bool) -> Self {
        let known = [("PMI_process_mapping", mapping(nodes)), ("universeSize", nodes.len().to_string())];
        // Without a mapping, a library compares host names.
        let known = known.into_iter().filter(|(_, value)| value.len() < MAX_VALUE_LENGTH);
        let values = known.map(|(key, value)| ((None, key.to_owned()), value)).collect();
        Self { size: nodes.len(), is_unwanted, values, ..Self::default() }
    }

    /// Takes what a process sent. No bytes mean that it closed the connection.
    pub fn receive(&mut self, caller: Caller, bytes: &[u8]) -> Result<Replies, MpiFailure> {
        let mut replies = Replies::new();
        match bytes.first() {
            None => drop(self.connections.remove(&caller)),
            Some(&PMIX_GREETING) if !self.connections.contains_key(&caller) => return Err(MpiFailure::NeedsPmix),
            Some(_) if self.is_unwanted => return Err(MpiFailure::Unwanted),
            Some(_) => self.connections.entry(caller).or_default().unread.extend(bytes),
        }
        while let Some(message) = self.next_message(caller)? {
            self.answer(message, &mut replies)?;
        }
        Ok(replies)
    }

    /// Notes that a rank's process has ended. It fails if the others would wait for that rank for ever.
    pub fn end(&mut self, rank: u32, has_failed: bool) -> Result<(), MpiFailure> {
        self.first_to_end.get_or_insert(rank);
        if !self.at_barrier.is_empty() || self.active.remove(&rank) && has_failed && !self.active.is_empty() {
            return Err(MpiFailure::Left(rank));
        }
        Ok(())
    }

    fn next_message(&mut self, caller: Caller) -> Result<Option<Message>, MpiFailure> {
        let Some(Connection { unread, is_pmi2, .. }) = self.connections.get_mut(&caller) else { return Ok(None) };
        let too_long = || MpiFailure::Unsupported("a message of a bad length".to_owned());
        let body = match (*is_pmi2, unread.get(..LENGTH_WIDTH)) {
            (true, Some(digits)) => {
                let length: usize = String::from_utf8_lossy(digits).trim().parse().map_err(|_| too_long())?;
                Some(LENGTH_WIDTH..LENGTH_WIDTH + length).filter(|body| body.end <= unread.len())
            }
            (true, None) => None,
            (false, _) => unread.iter().position(|&byte| byte == b'\n').map(|end| 0..end + 1),
        };
        let Some(body) = body else {
            return if unread.len() > MAX_MESSAGE_LENGTH { Err(too_long()) } else { Ok(None) };
        };
        let text = String::from_utf8_lossy(&unread[body.clone()]).into_owned();
        unread.drain(..body.end);
        // PMI-2 doubles a semicolon that is part of a value.
        let pairs: Vec<String> = match is_pmi2 {
            true => text.replace(";;", "\0").split(';').map(|pair| pair.replace('\0', ";")).collect(),
            false => text.split_whitespace().map(str::to_owned).collect(),
        };
        let pairs = pairs.iter().filter_map(|pair| pair.split_once('='));
        let fields = pairs.map(|(name, value)| (name.to_owned(), value.to_owned())).collect();
        Ok(Some(Message { caller, is_pmi2: *is_pmi2, fields }))
    }

    fn answer(&mut self, message: Message, replies: &mut Replies) -> Result<(), MpiFailure> {
        let (size, node) = (self.size, Some(message.caller.0));
        let connection = self.connections.entry(message.caller).or_default();
        let named = ["pmiid", "pmirank", "srcid"].iter().find_map(|name| message.get(name).parse().ok());
        connection.rank = connection.rank.or(named);
        let rank = connection.rank.unwrap_or_default();
        let key = || message.get("key").to_owned();
        let reply = match (message.is_pmi2, message.get("cmd")) {
            (false, "initack") => {
                self.active.insert(rank);
                message.reply_in_pmi1(&format!("initack\ncmd=set size={size}\ncmd=set rank={rank}\ncmd=set debug=0"))
            }
            (false, "init") => {
                connection.is_pmi2 = message.get("pmi_version") == "2";
                let version = if connection.is_pmi2 { "2 pmi_subversion=0" } else { "1 pmi_subversion=1" };
                message.reply_in_pmi1(&format!("response_to_init pmi_version={version} rc=0"))
            }
            (true, "fullinit") => {
                self.active.insert(rank);
                message.reply_in_pmi2(&[
                    ("pmi-version", "2"),
                    ("pmi-subversion", "0"),
                    ("rank", &rank.to_string()),
                    ("size", &size.to_string()),
                    ("appnum", "0"),
                    ("debugged", "FALSE"),
                    ("pmiverbose", "FALSE"),
                ])
            }
            (false, "get_maxes") => message
                .reply_in_pmi1(&format!("maxes rc=0 kvsname_max=256 keylen_max=64 vallen_max={MAX_VALUE_LENGTH}")),
            (false, "get_appnum") => message.reply_in_pmi1("appnum rc=0 appnum=0"),
            (false, "get_universe_size") => message.reply_in_pmi1(&format!("universe_size rc=0 size={size}")),
            (false, "get_my_kvsname") => message.reply_in_pmi1(&format!("my_kvsname rc=0 kvsname={STORE_NAME}")),
            (true, "job-getid") => message.reply_in_pmi2(&[("jobid", STORE_NAME)]),
            (false, "put") => {
                self.store(None, &message).map(|()| message.reply_in_pmi1("put_result rc=0 msg=success"))?
            }
            (true, "kvs-put") => self.store(None, &message).map(|()| message.reply_in_pmi2(&[]))?,
            (false, "get") | (true, "kvs-get" | "info-getjobattr") => {
                message.reply_with_value(self.values.get(&(None, key())))
            }
            (true, "info-putnodeattr") => {
                self.store(node, &message)?;
                let values = &self.values;
                self.awaiting_value.retain(|waiting| {
                    let value = values.get(&(Some(waiting.caller.0), waiting.get("key").to_owned()));
                    replies.extend(value.map(|value| waiting.reply_with_value(Some(value))));
                    value.is_none()
                });
                message.reply_in_pmi2(&[])
            }
            (true, "info-getnodeattr") => match self.values.get(&(node, key())) {
                None if message.get("wait").eq_ignore_ascii_case("true") => {
                    self.awaiting_value.push(message);
                    return Ok(());
                }
                value => message.reply_with_value(value),
            },
            (false, "barrier_in") | (true, "kvs-fence") => return self.enter_barrier(message, replies),
            (is_pmi2, "finalize") => {
                self.active.remove(&rank);
                if is_pmi2 { message.reply_in_pmi2(&[]) } else { message.reply_in_pmi1("finalize_ack rc=0") }
            }
            (_, "abort") => {
                return Err(MpiFailure::Aborted { rank, code: message.get("exitcode").parse().unwrap_or(1) });
            }
            (_, "") => return Err(MpiFailure::Unsupported(message.get("mcmd").to_owned())),
            (_, other) => return Err(MpiFailure::Unsupported(other.to_owned())),
        };
        replies.push(reply);
        Ok(())
    }

    fn store(&mut self, node: Option<usize>, message: &Message) -> Result<(), MpiFailure> {
        if self.values.len() >= MAX_KEYS {
            return Err(MpiFailure::Unsupported(format!("more than {MAX_KEYS} keys")));
        }
        self.values.insert((node, message.get("key").to_owned()), message.get("value").to_owned());
        Ok(())
    }

    fn enter_barrier(&mut self, message: Message, replies: &mut Replies) -> Result<(), MpiFailure> {
        if let Some(rank) = self.first_to_end {
            return Err(MpiFailure::Left(rank));
        }
        self.at_barrier.push(message);
        if self.at_barrier.len() == self.size {
            replies.extend(self.at_barrier.drain(..).map(|waiting| match waiting.is_pmi2 {
                true => waiting.reply_in_pmi2(&[]),
                false => waiting.reply_in_pmi1("barrier_out rc=0"),
            }));
        }
        Ok(())
    }
}

/// Says which ranks share a node, as blocks of a first node, a count of nodes and the ranks on each.
fn mapping(nodes: &[usize]) -> String {
    let mut blocks: Vec<(usize, usize, usize)> = Vec::new();
    for run in nodes.chunk_by(usize::eq) {
        match blocks.last_mut() {
            Some((first, count, ranks)) if *first + *count == run[0] && *ranks == run.len() => *count += 1,
            _ => blocks.push((run[0], 1, run.len())),
        }
    }
    let blocks: String = blocks.iter().map(|(first, count, ranks)| format!(",({first},{count},{ranks})")).collect();
    format!("(vector{blocks})")
}

#[cfg(test)]
mod tests {
    use super::*;

    fn say(world: &mut World, caller: Caller, text: &str) -> Vec<(Caller, String)> {
        let replies = world.receive(caller, text.as_bytes()).unwrap();
        replies.into_iter().map(|(caller, bytes)| (caller, String::from_utf8(bytes).unwrap())).collect()
    }

    fn framed(body: &str) -> String {
        format!("{:<6}{body}", body.len())
    }

    #[test]
    fn the_mapping_follows_any_layout() {
        assert_eq!(mapping(&[0, 0, 1, 1, 2]), "(vector,(0,2,2),(2,1,1))");
        assert_eq!(mapping(&[0, 1, 2, 0]), "(vector,(0,3,1),(0,1,1))");
    }

    #[test]
    fn a_barrier_opens_for_the_last_rank_and_messages_may_come_in_pieces() {
        let mut world = World::new(&[0, 1], false);
        assert_eq!(say(&mut world, (0, 0), "cmd=put kvsname=neap key=a value=b=c\ncmd=barrier_in\n").len(), 1);
        assert_eq!(say(&mut world, (1, 0), "cmd=barr"), []);
        assert_eq!(say(&mut world, (1, 0), "ier_in\n").len(), 2);
        assert_eq!(say(&mut world, (1, 0), "cmd=get key=a\n")[0].1, "cmd=get_result rc=0 msg=success value=b=c\n");
    }

    #[test]
    fn a_nodes_value_wakes_only_that_nodes_waiters() {
        let mut world = World::new(&[0, 0, 1], false);
        for caller in [(0, 0), (0, 1), (1, 0)] {
            say(&mut world, caller, "cmd=init pmi_version=2 pmi_subversion=0\n");
        }
        for caller in [(0, 1), (1, 0)] {
            assert_eq!(say(&mut world, caller, &framed("cmd=info-getnodeattr;key=a;wait=TRUE;")), []);
        }
        let expected = [
            ((0, 1), framed("cmd=info-getnodeattr-response;found=TRUE;value=b;;c;rc=0;")),
            ((0, 0), framed("cmd=info-putnodeattr-response;rc=0;")),
        ];
        assert_eq!(say(&mut world, (0, 0), &framed("cmd=info-putnodeattr;key=a;value=b;;c;")), expected);
    }

    #[test]
    fn no_rank_waits_for_one_that_has_ended() {
        let mut world = World::new(&[0, 0], false);
        assert_eq!(world.end(1, true), Ok(()));
        assert_eq!(world.receive((0, 0), b"cmd=barrier_in\n"), Err(MpiFailure::Left(1)));

        let mut world = World::new(&[0, 0], false);
        say(&mut world, (0, 0), "cmd=barrier_in\n");
        assert_eq!(world.end(1, false), Err(MpiFailure::Left(1)));
    }

    #[test]
    fn what_is_not_served_fails_the_step() {
        let first_answer = |bytes: &[u8]| World::new(&[0, 0], false).receive((0, 0), bytes).unwrap_err();
        assert_eq!(first_answer(&[0xff; 8]), MpiFailure::NeedsPmix);
        assert_eq!(first_answer(b"mcmd=spawn\n"), MpiFailure::Unsupported("spawn".to_owned()));
        assert!(matches!(first_answer(b"cmd=init pmi_version=2\n-1    "), MpiFailure::Unsupported(_)));
        assert!(matches!(first_answer(&[b'a'; MAX_MESSAGE_LENGTH + 1]), MpiFailure::Unsupported(_)));
    }
}
