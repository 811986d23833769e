//! The commands that talk to a coordinator, and `restore` and `decode`.

pub mod backup;
mod control;
mod dashboard;
pub mod decode;
mod drain;
mod events;
mod follow;
mod forward;
mod input;
mod interactive;
mod jobs;
mod limits;
mod members;
mod model_usage;
mod names;
mod nodes;
mod notebook;
mod output;
pub mod policy;
mod progress;
mod queues;
mod reservations;
mod serve;
mod session;
mod shares;
mod show;
mod ssh;
mod step;
mod submit;
mod tail;
pub mod tokens;
mod usage;
mod waste;
mod why;

use std::process::ExitCode;

use anyhow::Result;
use neap_client::{Client, Config, job_path};
use neap_protocol::api::{ErrorCode, Member, Requeue, SYSTEM_SOCKET};
use serde::Serialize;

use crate::args::{
    ClientCommand, GatewaysCommand, LimitsCommand, LoginNodesCommand, NamesCommand, NodesCommand, PolicyCommand,
    ReservationsCommand, SubmitOptions, TokenCommand,
};
use crate::print;

struct Context {
    client: Client,
    json: bool,
}

pub async fn run(command: ClientCommand, json: bool) -> Result<ExitCode> {
    let config = match command {
        // An import needs no cluster, so it must not fail on a bad client configuration.
        ClientCommand::Policy(PolicyCommand::Import { .. })
        | ClientCommand::Token(TokenCommand::Create { socket: true, .. }) => Config::socket(SYSTEM_SOCKET),
        _ => Config::discover()?,
    };
    let client = Client::new(config).on_outage(|| print::note("the cluster is not answering; still trying"));
    let context = &Context { client, json };
    match command {
        ClientCommand::Run { pty: false, label, stdin, job, .. } => {
            return submit::run(context, job.request()?, label, stdin).await;
        }
        ClientCommand::Run { hang_up_after, job, .. } => {
            return interactive::run(context, job.request()?, hang_up_after).await;
        }
        ClientCommand::Exec(options) => return interactive::exec(context, options).await,
        ClientCommand::Forward(options) => return forward::run(context, options).await,
        ClientCommand::Notebook(flags) => return notebook::run(context, flags).await,
        ClientCommand::SshConfig => ssh::print_config(context).await?,
        ClientCommand::SshProxy { host, user } => ssh::proxy(context, &host, user).await?,
        ClientCommand::Step(options) => return step::run(context, options).await,
        ClientCommand::Signal(options) => step::signal(context, options).await?,
        ClientCommand::Rerun(flags) => submit::rerun(context, &flags.job.clone(), flags.into()).await?,
        ClientCommand::Dashboard { expires } => dashboard::link(context, expires).await?,
        ClientCommand::Submit(SubmitOptions { dry_run: false, job }) => submit::submit(context, job.request()?).await?,
        ClientCommand::Submit(SubmitOptions { dry_run: true, job }) => why::dry_run(context, job.request()?).await?,
        ClientCommand::Serve(flags) => serve::serve(context, flags).await?,
        ClientCommand::Update(flags) => serve::update(context, flags).await?,
        ClientCommand::Gateways { change: None } => members::list_gateways(context).await?,
        ClientCommand::Gateways { change: Some(GatewaysCommand::Add(options)) } => {
            members::add(context, Member::Gateway, options).await?;
        }
        ClientCommand::Gateways { change: Some(GatewaysCommand::Remove { name }) } => {
            members::remove_gateway(context, &name).await?;
        }
        ClientCommand::LoginNodes { change: None } => members::list_login_nodes(context).await?,
        ClientCommand::LoginNodes { change: Some(LoginNodesCommand::Add { options, administrators }) } => {
            members::add_login_node(context, options, administrators).await?;
        }
        ClientCommand::LoginNodes { change: Some(LoginNodesCommand::Remove { name }) } => {
            members::remove_login_node(context, &name).await?;
        }
        ClientCommand::Names { change: None } => names::list(context).await?,
        ClientCommand::Names { change: Some(NamesCommand::Release { name }) } => names::release(context, &name).await?,
        ClientCommand::Token(command) => tokens::run(context, command).await?,
        ClientCommand::Events(options) => events::list(context, options).await?,
        ClientCommand::Scale { job, range } => control::scale(context, &job, range).await?,
        ClientCommand::Cancel { jobs, filter, dry_run: true } => {
            return control::rehearse_cancel(context, &jobs, jobs::filter(context, filter).await?).await;
        }
        ClientCommand::Cancel { jobs, filter, .. } if jobs.is_empty() => {
            control::cancel_matching(context, jobs::filter(context, filter).await?).await?;
        }
        ClientCommand::Cancel { jobs, .. } => return control::act(context, "cancel", &jobs).await,
        ClientCommand::Pause { each, let_run } => {
            return control::act(context, if let_run { "pause-later" } else { "pause" }, &each.jobs).await;
        }
        ClientCommand::Requeue { each, paused } => {
            return control::act_with(context, "requeue", &each.jobs, &Requeue { paused }).await;
        }
        ClientCommand::Resume(each) => return control::act(context, "resume", &each.jobs).await,
        ClientCommand::Wait { each, timeout } => return control::wait(context, &each.jobs, timeout).await,
        ClientCommand::Queues => queues::list(context).await?,
        ClientCommand::Jobs(options) => jobs::list(context, options).await?,
        ClientCommand::Show(one) => show::show(context, &one.job).await?,
        ClientCommand::Why(one) => why::why(context, &one.job).await?,
        ClientCommand::Logs(options) => return follow::logs(context, options).await,
        ClientCommand::Nodes { gpus, change: None } => nodes::list(context, gpus).await?,
        ClientCommand::Nodes { change: Some(NodesCommand::Add(options)), .. } => {
            members::add(context, Member::Node, options).await?;
        }
        ClientCommand::Nodes { change: Some(NodesCommand::Remove { node, force }), .. } => {
            members::remove_node(context, &node, force).await?;
        }
        ClientCommand::Backup { file } => backup::save(context, &file).await?,
        ClientCommand::Drain { what, at, reason } => return drain::drain(context, &what.targets, at, reason).await,
        ClientCommand::Undrain(what) => return drain::undrain(context, &what.targets).await,
        ClientCommand::Expedite { one, undo } => control::expedite(context, &one.job, undo).await?,
        ClientCommand::Reservations { change: None } => reservations::list(context).await?,
        ClientCommand::Reservations { change: Some(ReservationsCommand::Set(options)) } => {
            reservations::set(context, options).await?;
        }
        ClientCommand::Reservations { change: Some(ReservationsCommand::Remove { name }) } => {
            reservations::remove(context, &name).await?;
        }
        ClientCommand::Limits { change: None } => limits::list(context).await?,
        ClientCommand::Limits { change: Some(LimitsCommand::Set { user, bank, limits }) } => {
            limits::set(context, user, bank, limits).await?;
        }
        ClientCommand::Shares => shares::list(context).await?,
        ClientCommand::Usage(options) => usage::report(context, &options).await?,
        ClientCommand::Policy(PolicyCommand::Import { files }) => policy::import(&files, json)?,
        ClientCommand::Policy(PolicyCommand::Show { previous }) => policy::show(context, previous).await?,
        ClientCommand::Policy(PolicyCommand::Apply { file, dry_run }) => policy::apply(context, &file, dry_run).await?,
    }
    Ok(ExitCode::SUCCESS)
}

impl Context {
    /// Prints `data` as JSON under `--json`, and otherwise calls `for_people`.
    fn show<T: Serialize>(&self, data: &T, for_people: impl FnOnce(&T) -> Result<()>) -> Result<()> {
        if self.json { print::json(data) } else { for_people(data) }
    }

    /// Prints `data` as JSON under `--json`, and otherwise `message` on standard error.
    fn confirm(&self, data: &impl Serialize, message: &str) -> Result<()> {
        self.show(data, |_| {
            print::note(message);
            Ok(())
        })
    }
}

/// Returns the API's error code, if that is what the error is.
fn error_code(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref().and_then(neap_client::Error::code)
}

pub fn exit_code(is_success: bool) -> ExitCode {
    if is_success { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}
