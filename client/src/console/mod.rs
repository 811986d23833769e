//! What a foreground command has of its own: a terminal, standard input, and the signals that ask it to stop.

mod signals;
mod stdin;
pub mod terminal;

pub use signals::StopSignals;
pub use stdin::{InputReader, has_stdin};
