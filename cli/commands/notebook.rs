//! `notebook`: starts Jupyter in a job or finds the one that runs, and forwards its port.

use std::process::ExitCode;
use std::time::{Duration, Instant};

use anyhow::{Context as _, Result, bail};
use neap_client::console::StopSignals;
use neap_protocol::api::{ErrorCode, JobView};
use neap_protocol::session::Action;
use neap_spec::ids::TaskId;
use neap_spec::program::RunOn;
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use serde::Deserialize;
use serde_json::json;
use uuid::Uuid;

use super::control::describe_end;
use super::session::Session;
use super::submit::{self, as_if_killed_by};
use super::{Context, error_code, exit_code, forward, jobs};
use crate::args::{NotebookFlags, given_command};
use crate::{job_request, print};

const USUAL_PORT: u16 = 8888;
/// Jupyter tries further ports if one is taken, but two that start at once could both choose the first.
const FIRST_PORTS: std::ops::Range<u16> = 9000..19_000;
/// Jupyter describes itself a moment before it listens.
const LISTEN_TIMEOUT: Duration = Duration::from_secs(60);
const NOT_A_NOTEBOOK: i32 = 3;
/// Waits for the file in which this task's Jupyter describes itself. The folder has other servers' files too.
const FIND_SERVER: &str = r#"[ -n "$NEAP_NOTEBOOK" ] || exit 3
folder=${JUPYTER_RUNTIME_DIR:-${JUPYTER_DATA_DIR:-${XDG_DATA_HOME:-$HOME/.local/share}/jupyter}/runtime}
while sleep 0.2; do
  for file in "$folder"/*server-*.json; do
    pid=${file##*-}
    [ -s "$file" ] && grep -qs "NEAP_NOTEBOOK=$NEAP_NOTEBOOK" "/proc/${pid%.json}/environ" && exec cat "$file"
  done
done"#;

#[derive(Deserialize)]
struct Server {
    port: u16,
    base_url: String,
    token: String,
    password: bool,
}

pub async fn run(context: &Context, NotebookFlags { port, file, options, command }: NotebookFlags) -> Result<ExitCode> {
    let asked = job_request::merge_file(JobRequest { command: given_command(command), ..options.0 }, file.as_deref())?;
    let listener = match (port, forward::listen(port.unwrap_or(USUAL_PORT)).await) {
        (None, Err(_)) => forward::listen(0).await?,
        (_, listener) => listener?,
    };
    let (address, mut signals) = (listener.local_addr()?, StopSignals::listen()?);
    let job = find_or_submit(context, asked).await?;
    let mut shown = None;
    let ports_of = async |task| {
        let Some(server) = find_server(context, &job, task).await? else { return Ok(None) };
        let token = if server.token.is_empty() {
            String::new()
        } else {
            format!("?token={}", neap_client::segment(&server.token))
        };
        let link = neap_spec::text::printable(&format!("http://{address}{}{token}", server.base_url));
        if shown.replace(link.clone()).is_none_or(|last| last != link) {
            print::note(format!(
                "Ctrl-C leaves the notebook running, and `neap cancel {}` ends it. Its link is:",
                job.id
            ));
            context.show(&json!({ "job": job.id, "url": link }), |_| print::line(&link))?;
        }
        Ok(Some(vec![server.port]))
    };
    let (detail, listeners) = (context.client.job(job.id).await?, [listener]);
    let ended = tokio::select! {
        ended = forward::until_finished(context, detail, Some(0), &listeners, ports_of) => ended?,
        signal = signals.next() => {
            print::note(format!("job {0} goes on; `neap notebook` reconnects, and `neap cancel {0}` ends it", job.id));
            return Ok(as_if_killed_by(signal));
        }
    };
    print::note(describe_end(&ended));
    if shown.is_none() && ended.state == JobState::Failed {
        let remedy = "it needs `pip install jupyterlab`, or an --image that has it";
        print::note(format!("Jupyter did not start, and `neap logs {}` may say why; {remedy}", job.id));
    }
    Ok(exit_code(ended.state == JobState::Succeeded))
}

async fn find_or_submit(context: &Context, mut request: JobRequest) -> Result<JobView> {
    if request.array.is_some() || request.user.is_some() || request.run_on.is_some() {
        bail!("a notebook is one server, for yourself; leave out --array, --user and --run-on");
    }
    let name = request.name.get_or_insert_with(|| "notebook".to_owned()).clone();
    if let Some(job) = jobs::own_named(context, &name).await?.into_iter().max_by_key(|job| job.id) {
        print::note(format!("reconnecting to job {}, with the options that it has; --name starts another", job.id));
        return Ok(job);
    }
    let (marker, token) = (Uuid::new_v4(), Uuid::new_v4().simple().to_string());
    let port = FIRST_PORTS.start + (marker.as_u128() % FIRST_PORTS.len() as u128) as u16;
    let command = request.command.get_or_insert_with(|| vec!["jupyter".into(), "lab".into()]);
    // Jupyter refuses a flag that is given twice.
    for (flag, value) in [
        ("--no-browser", String::new()),
        ("--allow-root", String::new()),
        ("--ip", "=127.0.0.1".to_owned()),
        ("--port", format!("={port}")),
    ] {
        if !command.iter().any(|word| word.lossy().split('=').next() == Some(flag)) {
            command.push(format!("{flag}{value}").as_str().into());
        }
    }
    // A token that Jupyter made would be in its output, and would change at each restart.
    let variables = [("NEAP_NOTEBOOK", marker.to_string()), ("JUPYTER_TOKEN", token)];
    request.env.splice(..0, variables.map(|(name, value)| (name.into(), Some(value.as_str().into()))));
    request.run_on = Some(RunOn::First);
    let job = submit::send(context, &job_request::training(request, None, true)?).await?;
    print::note(format!("starting Jupyter in job {}", job.id));
    Ok(job)
}

/// Waits until Jupyter listens. Returns `None` if the task ends first.
async fn find_server(context: &Context, job: &JobView, task: TaskId) -> Result<Option<Server>> {
    let (id, is_refusal) = (job.id, |error: &anyhow::Error| error_code(error) == Some(ErrorCode::Conflict));
    let (text, exit) = match Session::new(context, task).output_of(&["sh", "-c", FIND_SERVER]).await {
        Err(error) if is_refusal(&error) => return Ok(None),
        found => found?,
    };
    match exit.code {
        Some(0) => {}
        Some(NOT_A_NOTEBOOK) => bail!("job {id} is named {}, and is not a notebook; give another --name", job.name),
        Some(126 | 127) => bail!("job {id} has no `sh` to look for Jupyter with; reach it with `neap forward`"),
        _ => return Ok(None),
    }
    let server: Server =
        serde_json::from_slice(&text).context("cannot read Jupyter's description of itself; try again")?;
    if server.token.is_empty() && !server.password {
        submit::cancel(context, job).await?;
        bail!(
            "Jupyter is configured to ask for no token, so every user of the node could run commands as you. Job {id} is \
             cancelled; take the empty `token` out of Jupyter's configuration or arguments"
        );
    }
    let began = Instant::now();
    loop {
        let session = Session::new(context, task);
        match session.send(&Action::Connect { port: server.port }).await {
            Ok(_) => {
                session.close().await;
                return Ok(Some(server));
            }
            Err(error) if !is_refusal(&error) || began.elapsed() > LISTEN_TIMEOUT => return Err(error),
            Err(_) if context.client.job(id).await?.tasks.iter().any(|own| own.id == task && own.exit.is_some()) => {
                return Ok(None);
            }
            Err(_) => tokio::time::sleep(Duration::from_millis(100)).await,
        }
    }
}
