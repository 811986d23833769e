//! The JSON of the `/v1/` routes, which is also what `--json` prints.

mod access;
mod accounting;
mod efficiency;
mod error;
mod explanations;
mod filter;
mod job_rows;
mod job_table;
mod node_views;
mod overview;
mod progress_views;
mod queue_views;
mod requests;
mod reservations;
mod serving_views;
mod steps;
mod views;

pub use access::*;
pub use accounting::*;
pub use efficiency::*;
pub use error::*;
pub use explanations::*;
pub use filter::*;
pub use job_rows::*;
pub use job_table::JOB_HEADINGS;
pub use node_views::*;
pub use overview::*;
pub use progress_views::*;
pub use queue_views::*;
pub use requests::*;
pub use reservations::*;
pub use serving_views::*;
pub use steps::*;
pub use views::*;

/// The coordinator's default socket.
pub const SYSTEM_SOCKET: &str = "/run/neap/neap.sock";

/// The reply headers of the output route, whose body is frames.
pub mod output_header {
    pub const NEXT_OFFSET: &str = "neap-next-offset";
    pub const DROPPED: &str = "neap-dropped";
    pub const COMPLETE: &str = "neap-complete";
}

/// The reply headers with which a standby refers a caller on its socket to the leader: the leader's URL, and a token
/// that lasts a few minutes.
pub mod referral_header {
    pub const LEADER: &str = "neap-leader";
    pub const PASS: &str = "neap-pass";
}

/// The request header that makes a change to a job safe to repeat.
pub const IDEMPOTENCY_KEY: &str = "idempotency-key";
