//! A real pseudo-terminal, with a command in it as its session's leader.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Command;
use std::sync::{Arc, Mutex};

use nix::pty::openpty;
use nix::sys::termios::{LocalFlags, tcgetattr};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::cluster::{Spawned, eventually, text};

pub struct Terminal {
    pub child: Spawned,
    keys: File,
    screen: Arc<Mutex<Vec<u8>>>,
}

impl Terminal {
    pub fn open(command: &Command) -> Self {
        let pair = openpty(None, None).unwrap();
        // The copies are closed on exec, so no other test's child keeps the terminal open.
        let [keys, inside] = [pair.master, pair.slave].map(|end| File::from(end.try_clone().unwrap()));
        resize(&keys, 30, 200);
        // Reset the signals: a suite started in the background inherits an ignored SIGINT, unlike a real terminal.
        let mut leader = Command::new("env");
        leader.args(["--default-signal", "setsid", "--ctty"]).arg(command.get_program()).args(command.get_args());
        leader.current_dir(command.get_current_dir().unwrap()).env("TERM", "xterm").env_remove("NO_COLOR");
        for (name, value) in command.get_envs() {
            _ = if let Some(value) = value { leader.env(name, value) } else { leader.env_remove(name) };
        }
        leader.stdin(inside.try_clone().unwrap()).stdout(inside.try_clone().unwrap()).stderr(inside);
        let (child, screen) = (Spawned(leader.spawn().unwrap()), Arc::new(Mutex::new(Vec::new())));
        let (mut shown, seen) = (keys.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut buffer = [0; 4096];
            while let Ok(length @ 1..) = shown.read(&mut buffer) {
                seen.lock().unwrap().extend(&buffer[..length]);
            }
        });
        Self { child, keys, screen }
    }

    pub fn press(&self, keys: &str) {
        (&self.keys).write_all(keys.as_bytes()).unwrap();
    }

    pub fn resize(&self, rows: u16, columns: u16) {
        resize(&self.keys, rows, columns);
    }

    pub fn is_raw(&self) -> bool {
        !tcgetattr(&self.keys).unwrap().local_flags.contains(LocalFlags::ICANON)
    }

    /// Waits for `wanted` to appear, and returns the output between the previous match and this one.
    #[track_caller]
    pub fn see(&self, wanted: &str) -> String {
        eventually(|| {
            let mut screen = self.screen.lock().unwrap();
            let found = screen.windows(wanted.len()).position(|piece| piece == wanted.as_bytes());
            let at = found.ok_or_else(|| format!("wanted {wanted:?} in {:?}", text(&screen)))?;
            Ok(text(&screen.drain(..at + wanted.len()).as_slice()[..at]))
        })
    }

    #[track_caller]
    pub fn exit_code(&mut self) -> Option<i32> {
        let screen = || format!("it still runs: {:?}", text(&self.screen.lock().unwrap()));
        eventually(|| self.child.0.try_wait().unwrap().ok_or_else(screen)).code()
    }
}

fn resize(terminal: &File, rows: u16, columns: u16) {
    tcsetwinsize(terminal, Winsize { ws_row: rows, ws_col: columns, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
}
