//! The arguments of `reservations`.

use clap::Subcommand;
use jiff::Timestamp;
use neap_spec::request::flags;

use super::not_empty;
use super::times::{parse_end, parse_moment};

#[derive(Subcommand)]
pub enum ReservationsCommand {
    /// Set nodes aside between two times, or replace the reservation with this name
    #[command(after_help = "Example:\n  \
        neap reservations set deadline --nodes 'gpu-[01-04]' --bank ml --from '2026-03-01 08:00' --until 2026-03-04\n  \
        neap reservations set firmware --nodes gpu-07 --maintenance --from 18:00 --until 20:00")]
    Set(ReservationOptions),
    /// End a reservation, or call it off
    #[command(after_help = "Example:\n  neap reservations remove deadline")]
    Remove {
        /// The reservation's name
        #[arg(value_parser = not_empty())]
        name: String,
    },
}

#[derive(clap::Args)]
#[command(group(clap::ArgGroup::new("holders").args(["user", "bank", "maintenance"]).required(true).multiple(true)))]
pub struct ReservationOptions {
    /// A name to show
    #[arg(value_parser = not_empty())]
    pub name: String,
    /// The nodes: gpu-01,gpu-02 or 'gpu-[01-08]'
    #[arg(long, value_name = "NODES", required = true, value_parser = not_empty())]
    pub nodes: Vec<String>,
    /// The start: 18:00, a date and time, or +2h from now [default: now]
    #[arg(long, value_name = "TIME", value_parser = parse_moment)]
    pub from: Option<Timestamp>,
    /// The end: the next 20:00 after the start, +1d from the start, or a date and time. A date alone is its first second
    #[arg(long, value_name = "TIME", value_parser = flags::checked(parse_moment))]
    until: String,
    /// For these users
    #[arg(long, value_name = "USER,...", value_delimiter = ',', value_parser = not_empty())]
    pub user: Vec<String>,
    /// For these banks, and those below them
    #[arg(long, value_name = "BANK,...", value_delimiter = ',', value_parser = not_empty())]
    pub bank: Vec<String>,
    /// For nobody: preemptible training is stopped, and replicas move away
    #[arg(long, conflicts_with_all = ["user", "bank"])]
    pub maintenance: bool,
    /// A line that everyone can read
    #[arg(long, value_name = "TEXT")]
    pub reason: Option<String>,
}

impl ReservationOptions {
    pub fn until(&self) -> Result<Timestamp, String> {
        parse_end(&self.until, self.from.unwrap_or_else(Timestamp::now))
    }
}
