//! The arguments of `token` and `events`.

use clap::Subcommand;

use super::job_flags::duration;
use super::not_empty;

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Print a new token. It is shown only this once
    #[command(after_help = "Example:\n  neap token create --name laptop --expires 30d\n  \
                            neap token create --models-only --name chat-app")]
    Create {
        /// Whose it is; for administrators [default: yours]
        #[arg(long)]
        user: Option<String>,
        /// What it is for, to tell it by in the list
        #[arg(long)]
        name: Option<String>,
        /// How long it lasts. One made with a token lasts no longer than that does [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        expires: Option<String>,
        /// It opens the user's models at the gateways, and can do nothing else
        #[arg(long)]
        models_only: bool,
        /// Ask this server's socket, as your account, whatever login is saved
        #[arg(long)]
        socket: bool,
    },
    /// List your tokens, or for an administrator, everyone's
    #[command(after_help = "Example:\n  neap token list")]
    List,
    /// End tokens at once, and those that were made with them
    #[command(after_help = "Example:\n  neap token revoke 3f9a6c01d2e4")]
    Revoke {
        /// Ids from `neap token list`, or the tokens themselves
        #[arg(required = true, value_name = "ID", value_parser = not_empty())]
        ids: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct EventsOptions {
    /// Only what was done to this job
    #[arg(long, value_name = "ID")]
    pub job: Option<u64>,
    /// Only what this user did
    #[arg(long)]
    pub user: Option<String>,
    /// How far back to look [default: 30d]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub since: Option<String>,
    /// The most to show, of the newest
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    pub limit: usize,
}
