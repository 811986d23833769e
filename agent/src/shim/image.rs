//! Has a task's image built before its command starts. A pull may take long, so orders are obeyed meanwhile.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use neap_protocol::output::Stream;
use neap_service::frames;
use neap_spec::exit::{Exit, ExitCause};
use neap_spec::image::ImageOptions;
use neap_spec::text::OsText;
use nix::sys::signal::Signal;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use super::exec::enter::ExecSpec;
use super::exec::{self, PendingExec, Spawned, StdioMode};
use super::start_orders::StartOrders;
use super::task::{ShimTask, cannot_start};
use super::{Stage, environment};
use crate::image::namespaces::ImageUse;
use crate::image::{self, Container, Image, Order, Report};
use crate::output::Writer;
use crate::processes;

/// The longest that a lease goes unchecked.
const CHECK_INTERVAL: Duration = Duration::from_millis(250);
/// The builder is the user's process, and must not be able to fill the shim's memory.
const MAX_REPORT_LENGTH: u64 = 8 << 20;

/// Builds the task's image, and changes `spec` to run in it.
pub fn build(
    task: ShimTask,
    options: ImageOptions,
    spec: &mut ExecSpec,
    orders: &mut StartOrders,
    log: &mut Writer,
) -> Result<(Container, Image), Exit> {
    let reference = options.reference.clone();
    // No image may count against the node, since anyone can name one.
    let failed = |problem: &str| Exit::without_code(ExitCause::LaunchFailed, image::failure(&reference, problem));
    let (record, program) = (task.record, &spec.program);
    let settings = record.images.as_ref().ok_or_else(|| failed("the node does not run images"))?;
    let settings = settings.for_user(&record.assignment.user, spec.account.as_ref());
    let order = Order {
        settings: settings.map_err(|error| failed(&format!("cannot make the node's image_cache: {error}")))?,
        options,
        digest: record.assignment.image_digest.clone(),
        directory: program.directory.clone(),
        variables: program.variables().cloned().collect(),
    };
    let stage = Stage::program(Stage::IMAGE, environment::own_variables(program));
    let mut builder =
        Builder::start(ExecSpec { program: stage, image: Some(ImageUse::InheritNew), ..spec.clone() }, &order)
            .map_err(cannot_start)?;
    let built = builder.follow(task, orders, log);
    builder.end(built.is_ok());
    let (container, image) = built?.map_err(|problem| failed(&problem))?;

    let entry = image.entry(&program.command, program.chosen.directory).map_err(|problem| failed(&problem))?;
    let is_chosen = |name: &OsText| {
        program.chosen.set.contains(name) || program.chosen.kept.contains(name) || environment::is_own(program, name)
    };
    let variables = image.variables(order.variables, is_chosen, &entry);
    (spec.program.command, spec.program.environment) = (entry.command, Some(Arc::new(variables)));
    spec.image = Some(ImageUse::Enter { namespaces: container.namespaces(), directory: Some(entry.directory) });
    Ok((container, image))
}

struct Builder {
    pid: u32,
    input: File,
    pipes: Vec<(Stream, File)>,
    pending_exec: PendingExec,
}

impl Builder {
    fn start(mut spec: ExecSpec, order: &Order) -> io::Result<Self> {
        let Spawned { pid, pipes, input, pending_exec } = exec::spawn(&mut spec, StdioMode::Pipes)?;
        let mut input = input.expect("it was given pipes");
        exec::write_at_once(&mut input, &frames::encode(order)).map(|()| Self { pid, input, pipes, pending_exec })
    }

    /// The outer error is an order not to start, and the inner one a fault of the image.
    fn follow(
        &mut self,
        task: ShimTask,
        orders: &mut StartOrders,
        log: &mut Writer,
    ) -> Result<Result<(Container, Image), String>, Exit> {
        let (id, mut unread, mut awaits_digest) = (task.record.assignment.task, Vec::new(), false);
        loop {
            let pipes = self.pipes.iter().map(|(_, pipe)| pipe.as_fd());
            let waited = task.signals.wait(pipes.chain([task.control.as_fd()]), Some(Instant::now() + CHECK_INTERVAL));
            waited.map_err(cannot_start)?;
            orders.take(task)?;
            if orders.time_limit.is_some_and(|limit| orders.began.elapsed() >= limit) {
                log.write(Stream::Stderr, b"neap: the time limit passed before the image was ready; raise --time\n");
                return Err(Exit::without_code(ExitCause::TimeLimit, "its image was not ready within its time limit"));
            }
            let (mut progress, room) = (Vec::new(), MAX_REPORT_LENGTH.saturating_sub(unread.len() as u64));
            let has_ended = (&self.pipes[0].1).take(room).read_to_end(&mut unread).is_ok();
            let _ = (&self.pipes[1].1).take(4096).read_to_end(&mut progress);
            if !progress.is_empty() {
                log.write(Stream::Stderr, &progress);
            }
            match frames::take(&mut unread) {
                Ok(Some(Report::Found(digest))) => {
                    task.store.write_found_digest(id, &digest).map_err(cannot_start)?;
                    awaits_digest = true;
                }
                Ok(Some(Report::Ready { image, locked })) => {
                    return Ok(Container::take_from(self.pid, locked)
                        .map(|it| (it, *image))
                        .map_err(|it| it.to_string()));
                }
                Ok(Some(Report::Failed(problem))) => return Ok(Err(problem)),
                Ok(None) if !has_ended => {}
                _ => {
                    let failure = self.pending_exec.outcome().and_then(Result::err).and_then(|exit| exit.message);
                    return Ok(Err(failure.unwrap_or(image::BUILDER_DIED.to_owned())));
                }
            }
            if awaits_digest && let Some(digest) = task.store.read_pinned_digest(id) {
                // If the builder has died, the next read shows that.
                let _ = self.input.write_all(&frames::encode(&digest));
                awaits_digest = false;
            }
        }
    }

    /// Leaves no process behind. A pull is safe to kill.
    fn end(self, has_finished: bool) {
        let mut all = if has_finished { [].into() } else { processes::descendants(&[self.pid]) };
        all.insert(self.pid);
        processes::signal(&all, Signal::SIGKILL);
        all.into_iter().for_each(|pid| _ = waitpid(Pid::from_raw(pid.cast_signed()), None));
    }
}
