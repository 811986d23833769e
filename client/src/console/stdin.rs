//! Reads this process's standard input, for a command that runs elsewhere.

use std::fs;
use std::io::{self, IsTerminal, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::time::Duration;

use neap_protocol::session::MAX_INPUT_LENGTH;
use nix::errno::Errno;
use nix::sys::signal::{SigSet, Signal};
use tokio::sync::{Mutex, mpsc};

/// How often a command in the background checks whether it has the terminal again.
const RETRY_INTERVAL: Duration = Duration::from_millis(200);

/// Whether standard input may have something to read, which `/dev/null` has not.
pub fn has_stdin() -> bool {
    let device =
        |path| fs::metadata(path).ok().filter(|file| file.file_type().is_char_device()).map(|file| file.rdev());
    device("/proc/self/fd/0").is_none_or(|own| Some(own) != device("/dev/null"))
}

/// Reads on one thread, which starts with the first call, so that no input is lost if a call is cancelled.
pub struct InputReader(Mutex<State>);

enum State {
    Unread(Box<dyn Read + Send>),
    Reading(mpsc::Receiver<Vec<u8>>),
}

/// Reads standard input.
impl Default for InputReader {
    fn default() -> Self {
        Self::new(Stdin)
    }
}

impl InputReader {
    pub fn new(source: impl Read + Send + 'static) -> Self {
        Self(Mutex::new(State::Unread(Box::new(source))))
    }

    /// Returns at most [`MAX_INPUT_LENGTH`] bytes, or `None` at the end of the input.
    pub async fn next(&self) -> Option<Vec<u8>> {
        let mut state = self.0.lock().await;
        if let State::Unread(_) = *state {
            let (sender, pieces) = mpsc::channel(1);
            if let State::Unread(source) = std::mem::replace(&mut *state, State::Reading(pieces)) {
                std::thread::spawn(move || read_all(source, &sender));
            }
        }
        let State::Reading(pieces) = &mut *state else { return None };
        let mut bytes = pieces.recv().await?;
        bytes.extend(pieces.try_recv().into_iter().flatten());
        Some(bytes)
    }
}

fn read_all(mut source: Box<dyn Read + Send>, pieces: &mpsc::Sender<Vec<u8>>) {
    // A read of the terminal from the background then fails, where it would stop the whole process.
    let _ = SigSet::from(Signal::SIGTTIN).thread_block();
    let mut buffer = vec![0; MAX_INPUT_LENGTH / 2];
    while let Ok(length @ 1..) = source.read(&mut buffer)
        && pieces.blocking_send(buffer[..length].to_vec()).is_ok()
    {}
}

/// Standard input, which waits where it is in the background, or was left in non-blocking mode.
struct Stdin;

impl Read for Stdin {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            match nix::unistd::read(io::stdin(), buffer) {
                Err(Errno::EINTR) => {}
                Err(Errno::EAGAIN) => std::thread::sleep(RETRY_INTERVAL),
                Err(Errno::EIO) if io::stdin().is_terminal() => std::thread::sleep(RETRY_INTERVAL),
                outcome => return Ok(outcome?),
            }
        }
    }
}
