//! The user's own terminal.

use std::io;

use neap_spec::program::Window;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use rustix::termios::tcgetwinsize;

/// Returns the terminal's size, or 24 by 80 if there is none.
pub fn window() -> Window {
    let size = tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())).ok();
    let size = size.filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(Window { rows: 24, columns: 80 }, |size| Window { rows: size.ws_row, columns: size.ws_col })
}

/// Keeps the terminal in raw mode until dropped, so that every key, even Ctrl-C, is plain input.
pub struct RawMode(Termios);

impl RawMode {
    /// Returns `None` if standard input is not a terminal.
    pub fn enter() -> Option<Self> {
        let usual = tcgetattr(io::stdin()).ok()?;
        let mut raw = usual.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok().map(|()| Self(usual))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        // The terminal may have been closed.
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
