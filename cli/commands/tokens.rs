//! `token` and `login`.

use std::fs::DirBuilder;
use std::io::{self, IsTerminal};
use std::net::SocketAddr;
use std::os::unix::fs::DirBuilderExt;

use anyhow::{Context as _, Result, bail, ensure};
use neap_client::config::{ClientFile, client_file, parse_urls};
use neap_client::{Client, Config, Endpoint, Method, segment};
use neap_files::text_file::SizeLimit;
use neap_protocol::api::{NewToken, Status, TokenRequest, TokenView};
use nix::sys::termios::{LocalFlags, SetArg, tcgetattr, tcsetattr};

use super::Context;
use crate::args::TokenCommand;
use crate::files::{self, write_private};
use crate::print::{self, or_dash};
use neap_client::console::StopSignals;

const TOKEN: SizeLimit =
    SizeLimit { kind: "a token", bytes: 64 << 10, remedy: "give just what `neap token create` printed" };

pub(super) async fn run(context: &Context, command: TokenCommand) -> Result<()> {
    match command {
        TokenCommand::Create { user, name, expires, models_only, socket: _ } => {
            let request = TokenRequest { user, name, expires, models_only };
            let new: NewToken = context.client.send(Method::POST, "/v1/tokens", &request).await?;
            context.show(&new, |NewToken { token, view }| {
                let TokenView { id, user, expires_at, made_with, .. } = view;
                print::note(format!("token {id} is {user}'s until {expires_at}, and is shown only this once"));
                if let Some(parent) = made_with {
                    print::note(format!(
                        "it ends with your token {parent}; one made with --socket on a server would not"
                    ));
                }
                print::line(token)
            })
        }
        TokenCommand::List => {
            let tokens: Vec<TokenView> = context.client.get("/v1/tokens").await?;
            let headings = ["ID", "USER", "NAME", "OPENS", "MADE WITH", "CREATED", "EXPIRES"];
            context.show(&tokens, |tokens| print::table(&headings, tokens.iter().cloned().map(row)))
        }
        TokenCommand::Revoke { ids } => {
            let mut revoked: Vec<TokenView> = Vec::new();
            for given in ids {
                let hash = neap_service::token::hash(given.as_bytes());
                let id = if given.len() > hash.id().len() { hash.id() } else { &given };
                let path = format!("/v1/tokens/{}", segment(id));
                revoked.push(context.client.send(Method::DELETE, &path, &()).await.context(id.to_owned())?);
                print::note(format!("token {id} is revoked, with any that were made with it"));
            }
            context.show(&revoked, |_| Ok(()))
        }
    }
}

fn row(token: TokenView) -> Vec<String> {
    let opens = if token.models_only { "models" } else { "all" }.to_owned();
    let expires = token.expires_at + if token.expired { " (expired)" } else { "" };
    vec![token.id, token.user, or_dash(token.name), opens, or_dash(token.made_with), token.created_at, expires]
}

pub async fn login(url: String, json: bool) -> Result<()> {
    let endpoints = parse_urls(&url)?;
    let is_local = |address: &str| {
        address.starts_with("localhost:") || address.parse::<SocketAddr>().is_ok_and(|at| at.ip().is_loopback())
    };
    let is_plain = |endpoint: &Endpoint| matches!(endpoint, Endpoint::Tcp(address) if !is_local(address));
    ensure!(!endpoints.iter().any(is_plain), "http:// would show the token to the network; use https://");
    let (file, token) = (client_file()?, read_token().await?);
    let client = Client::new(Config { endpoints, token: Some(token.clone()), token_source: None });
    let status: Status = client.status().await?;
    let folder = file.parent().unwrap_or(&file);
    (DirBuilder::new().recursive(true).mode(0o700).create(folder))
        .with_context(|| format!("cannot make {}", folder.display()))?;
    write_private(&file, &toml::to_string(&ClientFile { url: Some(url), token: Some(token) })?)?;
    let role = if status.administrator { ", an administrator" } else { "" };
    print::note(format!("you are {}{role}; the token is saved in {}", status.user, file.display()));
    if std::env::var_os("NEAP_URL").is_some_and(|url| !url.is_empty()) {
        print::note("NEAP_URL is set, and comes first; unset it to use this");
    }
    if json { print::json(&status) } else { Ok(()) }
}

/// Reads the token from standard input. An argument would be visible to every user of the host.
async fn read_token() -> Result<String> {
    let token =
        if io::stdin().is_terminal() { read_without_echo().await? } else { files::read_text("-".as_ref(), &TOKEN)? };
    match token.split_whitespace().collect::<Vec<_>>()[..] {
        [token] => Ok(token.to_owned()),
        _ => bail!("give one token on standard input; `neap token create` on a server prints one"),
    }
}

async fn read_without_echo() -> Result<String> {
    let (usual, mut signals) = (tcgetattr(io::stdin())?, StopSignals::listen()?);
    let mut quiet = usual.clone();
    quiet.local_flags = (quiet.local_flags - LocalFlags::ECHO) | LocalFlags::ECHONL;
    tcsetattr(io::stdin(), SetArg::TCSANOW, &quiet)?;
    print::bytes_to(io::stderr(), b"Token: ")?;
    let (sender, line) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(io::stdin().lines().next()));
    let line = tokio::select! {
        line = line => line.ok().flatten(),
        _ = signals.next() => None,
    };
    tcsetattr(io::stdin(), SetArg::TCSANOW, &usual)?;
    Ok(line.transpose()?.unwrap_or_default())
}
