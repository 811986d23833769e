//! The process in the systemd unit that has a task's name. It lasts as long as the task, and stopping it stops the task.

use std::time::Duration;

use anyhow::Result;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::ids::TaskId;
use tokio::signal::unix::{SignalKind, signal};

use super::control::{Control, Order, StopOrder};
use crate::store::Store;

pub fn run(store: &Store, task: TaskId) -> Result<()> {
    // The record goes when the task has ended.
    let Ok(record) = store.read_task(task) else { return Ok(()) };
    // An agent of release 3afa9a4, whose binary has just been replaced, expects this process to run the task.
    if record.launcher_state.get("binary").is_some() {
        let exit = Exit::without_code(ExitCause::Returned, "not started, because neap-agent has yet to be restarted");
        return Ok(store.write_exit(&record.journal, task, exit, None)?);
    }
    tokio::runtime::Builder::new_current_thread().enable_io().build()?.block_on(wait(
        store,
        task,
        record.assignment.grace,
    ))
}

async fn wait(store: &Store, task: TaskId, grace: Duration) -> Result<()> {
    let mut terminate = signal(SignalKind::terminate())?;
    let Some(control) = Control::connect(&store.control(task))? else { return Ok(()) };
    loop {
        tokio::select! {
            () = control.closed() => return Ok(()),
            _ = terminate.recv() => control.send(Order::Stop(StopOrder { grace, is_return: true })),
        };
    }
}
