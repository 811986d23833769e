//! The user's own terminal.

use std::io;

use neap_spec::program::Window;
use nix::sys::termios::{SetArg, Termios, cfmakeraw, tcgetattr, tcsetattr};
use rustix::termios::tcgetwinsize;

/// The usual size, if there is no terminal to ask.
pub fn window() -> Window {
    let size = tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())).ok();
    let size = size.filter(|size| size.ws_row > 0 && size.ws_col > 0);
    size.map_or(Window { rows: 24, columns: 80 }, |size| Window { rows: size.ws_row, columns: size.ws_col })
}

/// While it lasts, every key is input, Ctrl-C too.
pub struct RawKeys(Termios);

impl RawKeys {
    /// `None` if standard input is no terminal.
    pub fn take() -> Option<Self> {
        let usual = tcgetattr(io::stdin()).ok()?;
        let mut raw = usual.clone();
        cfmakeraw(&mut raw);
        tcsetattr(io::stdin(), SetArg::TCSANOW, &raw).ok().map(|()| Self(usual))
    }
}

impl Drop for RawKeys {
    fn drop(&mut self) {
        // It may have been closed.
        let _ = tcsetattr(io::stdin(), SetArg::TCSANOW, &self.0);
    }
}
