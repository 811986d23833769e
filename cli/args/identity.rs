//! The arguments of `token` and `events`.

use clap::Subcommand;

use super::{duration, not_empty};

#[derive(Subcommand)]
pub enum TokenCommand {
    /// Create a token and print it. It cannot be shown again
    #[command(after_help = "Example:\n  neap token create --name laptop --expires 30d\n  \
                            neap token create --models-only --name chat-app")]
    Create {
        /// The token's user. Only administrators may name another [default: you]
        #[arg(long)]
        user: Option<String>,
        /// A name to recognise the token by in `neap token list`
        #[arg(long)]
        name: Option<String>,
        /// How long the token lasts. If you are logged in with a token, the new one expires no later than that
        /// [default: 90d]
        #[arg(long, value_name = "DURATION", value_parser = duration)]
        expires: Option<String>,
        /// Make a token that works only for the user's models at the gateways
        #[arg(long)]
        models_only: bool,
        /// Use this server's socket and your Unix account, and ignore any saved login
        #[arg(long)]
        socket: bool,
    },
    /// List your tokens. Administrators see everyone's
    #[command(after_help = "Example:\n  neap token list")]
    List,
    /// Revoke tokens at once, together with any that were created with them
    #[command(after_help = "Example:\n  neap token revoke 3f9a6c01d2e4")]
    Revoke {
        /// Ids from `neap token list`, or the tokens themselves
        #[arg(required = true, value_name = "ID", value_parser = not_empty())]
        ids: Vec<String>,
    },
}

#[derive(clap::Args)]
pub struct EventsOptions {
    /// Only events about this job
    #[arg(long, value_name = "ID")]
    pub job: Option<u64>,
    /// Only this user's actions
    #[arg(long)]
    pub user: Option<String>,
    /// How far back to look [default: 30d]
    #[arg(long, value_name = "DURATION", value_parser = duration)]
    pub since: Option<String>,
    /// Show at most this many of the newest events
    #[arg(short = 'n', long, value_name = "N", default_value = "100")]
    pub limit: usize,
}
