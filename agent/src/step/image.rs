//! Runs a step's processes in its job's image, or in one of its own.

use std::io;
use std::os::fd::OwnedFd;

use neap_protocol::output::Stream;
use neap_protocol::step::stream::{Event, Launch, Order, Process};
use neap_service::frames;
use neap_spec::image::ImageOptions;
use neap_spec::program::Program;
use nix::sys::signal::Signal;
use serde::{Deserialize, Serialize};
use tokio::net::unix::pipe;
use tokio::sync::{mpsc, watch};

use super::streams;
use crate::image::namespaces::{ImageUse, Namespaces};
use crate::image::{self, Container, Image, Report, Settings};
use crate::processes;
use crate::shim::Stage;
use crate::shim::exec::enter::ExecSpec;
use crate::shim::exec::{self, Spawned, StdioMode};

/// The daemon has inherited a user namespace if it has either, and with the job's image its mount namespace too.
#[derive(Default, Serialize, Deserialize)]
pub struct ImagePlan {
    pub of_job: Option<Image>,
    pub own: Option<(ImageOptions, Settings)>,
}

pub struct StepImage {
    image: Image,
    namespaces: Namespaces,
    container: Option<Container>,
}

impl ImagePlan {
    /// Builds the step's own image, if it has one. The error is why its processes cannot start.
    pub async fn prepare(
        self,
        launch: &Launch,
        orders: &mut mpsc::Receiver<Order>,
        early_orders: &mut Vec<Order>,
        events: &mpsc::Sender<Event>,
    ) -> Result<Option<StepImage>, String> {
        let Some((options, settings)) = self.own else {
            return Ok(self.of_job.map(|image| StepImage {
                image,
                namespaces: Namespaces::inherited(true),
                container: None,
            }));
        };
        let reference = options.reference.clone();
        let digest = self.of_job.filter(|image| image.reference == reference).map(|image| image.digest);
        let (directory, variables) = (launch.directory.clone(), launch.environment.clone());
        let (order, rank) = (
            image::Order { settings, options, digest, directory, variables },
            launch.processes.first().map_or(0, |it| it.rank),
        );
        let (pinned, digests) = mpsc::channel(1);
        let obey = async {
            loop {
                match orders.recv().await {
                    Some(Order::PinImage(digest)) => _ = pinned.try_send(digest),
                    Some(Order::Signal(name)) if !["SIGINT", "SIGKILL", "SIGTERM"].contains(&&*name) => {}
                    Some(Order::Stop | Order::Signal(_)) | None => break,
                    Some(order) => early_orders.push(order),
                }
            }
        };
        let built = tokio::select! {
            built = build(order, rank, digests, events) => built.unwrap_or_else(|_| Err(image::BUILDER_DIED.to_owned())),
            () = obey => Err("the step was stopped first".to_owned()),
        };
        // The builder has done its work, and a pull is safe to kill.
        processes::signal(&processes::own_descendants(), Signal::SIGKILL);
        built.map(Some).map_err(|problem| image::failure(&reference, &problem))
    }
}

async fn build(
    order: image::Order,
    rank: u32,
    mut digests: mpsc::Receiver<String>,
    events: &mpsc::Sender<Event>,
) -> io::Result<Result<StepImage, String>> {
    let program = Stage::program(Stage::IMAGE, super::own_variables());
    let mut spec = ExecSpec { image: Some(ImageUse::Inherit(Namespaces::inherited(false))), ..ExecSpec::of(program) };
    let Spawned { pid, mut pipes, input, pending_exec: _pending_exec } = exec::spawn(&mut spec, StdioMode::Pipes)?;
    let mut input = pipe::Sender::from_file_unchecked(input.expect("it was given pipes"))?;
    let (progress, (_running, is_gone)) = (pipes.pop().map(|(_, pipe)| (Stream::Stderr, pipe)), watch::channel(()));
    progress
        .into_iter()
        .for_each(|pipe| drop(tokio::spawn(streams::copy_output(rank, pipe, events.clone(), is_gone.clone()))));
    let mut reports = pipe::Receiver::from_owned_fd_unchecked(OwnedFd::from(pipes.remove(0).1))?;
    frames::write(&mut input, &order).await?;
    loop {
        match frames::read(&mut reports).await? {
            Report::Found(digest) => {
                let _ = events.send(Event::ImageFound(digest)).await;
                frames::write(&mut input, &digests.recv().await.unwrap_or_default()).await?;
            }
            Report::Ready { image, locked } => {
                let container = Container::take_from(pid, locked)?;
                return Ok(Ok(StepImage {
                    image: *image,
                    namespaces: container.namespaces(),
                    container: Some(container),
                }));
            }
            Report::Failed(problem) => return Ok(Err(problem)),
        }
    }
}

impl StepImage {
    /// Changes a process to run in the image. A client that is in it already has its variables, and names its paths.
    pub fn enter(&self, launch: &Launch, process: &Process, spec: &mut ExecSpec) -> io::Result<()> {
        let namespaces = self.namespaces.clone();
        if self.container.is_none() && self.image.is_source_of(&launch.environment) {
            spec.image = Some(ImageUse::Enter { namespaces, directory: None });
            return Ok(());
        }
        let Program { command, environment, .. } = &mut spec.program;
        let entry = self.image.entry(command, false).map_err(io::Error::other)?;
        let own = super::own_variables();
        let is_chosen = |name: &_| {
            own.iter().chain(&process.variables).any(|(each, _)| each == name) || launch.chosen.contains(name)
        };
        let variables = self.image.variables(environment.as_deref().cloned().unwrap_or_default(), is_chosen, &entry);
        (*command, *environment) = (entry.command, Some(variables.into()));
        spec.image = Some(ImageUse::Enter { namespaces, directory: Some(entry.directory) });
        Ok(())
    }
}
