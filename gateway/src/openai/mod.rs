//! OpenAI's requests and streams, as far as a hand-over needs them. Nothing here does I/O.

mod ask;
mod events;
mod object;
mod tokens;
mod transcript;
mod whole;

pub use ask::{Ability, Ask, Counting, Kind};
pub use events::Events;
pub use object::Object;
pub use tokens::{TokenMeter, Tokens};
pub use transcript::{Break, Transcript};
