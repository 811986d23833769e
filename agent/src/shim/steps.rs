//! A task's steps: which of its cores and GPUs each one has, and the daemon that runs it.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read, Write};
use std::sync::{Arc, Mutex, OnceLock};
use std::time::Duration;

use neap_protocol::codec;
use neap_protocol::output::Stream;
use neap_protocol::step::stream::Order;
use neap_protocol::step::{Daemon, Room, Start};
use neap_service::frames;
use nix::fcntl::{FcntlArg, OFlag, fcntl};

use super::exec::enter::ExecSpec;
use super::exec::{self, PendingExec, Spawned, StdioMode};
use super::{Stage, environment};
use crate::image::namespaces::ImageUse;
use crate::image::{self, Image};
use crate::step::{self, ImagePlan, Plan};
use crate::store::TaskRecord;

/// Each step costs the shim a descriptor, of which it may have only 1,024.
const MAX_STEPS: usize = 512;

pub struct Steps {
    cores: u32,
    gpus: u32,
    grace: Duration,
    user: Arc<str>,
    image: Option<Image>,
    image_settings: Option<image::Settings>,
    running: BTreeMap<u32, Step>,
}

struct Step {
    /// The daemon's process id.
    pid: u32,
    orders: File,
    /// What it keeps from other steps, which is nothing if it overlaps. The GPUs are positions among the task's.
    cores: u32,
    gpus: Vec<u32>,
    announcement: Arc<Announcement>,
}

/// Where a daemon listens, which it writes to its standard output once it has started.
pub struct Announcement {
    unread: Mutex<Option<Startup>>,
    read: OnceLock<Result<Daemon, String>>,
}

struct Startup {
    pipes: Vec<(Stream, File)>,
    pending_exec: PendingExec,
}

impl Steps {
    pub fn new(TaskRecord { assignment, images, .. }: &TaskRecord, image: Option<Image>) -> Self {
        let (cores, gpus) = (assignment.cores, assignment.gpus.len() as u32);
        let (user, image_settings) = (assignment.user.clone(), images.clone());
        Self { cores, gpus, grace: assignment.grace, user, image, image_settings, running: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.running.is_empty()
    }

    pub fn daemons(&self) -> Vec<u32> {
        self.running.values().map(|step| step.pid).collect()
    }

    pub fn room(&self) -> Room {
        Room {
            cores: self.cores,
            gpus: self.gpus,
            free_cores: self.cores - self.running.values().map(|step| step.cores).sum::<u32>(),
            free_gpus: (0..self.gpus).filter(|&gpu| !self.is_taken(gpu)).count() as u32,
            is_full: self.running.len() >= MAX_STEPS,
            runs_images: self.image_settings.is_some(),
            steps: self.running.keys().copied().collect(),
        }
    }

    fn is_taken(&self, gpu: u32) -> bool {
        self.running.values().any(|step| step.gpus.contains(&gpu))
    }

    /// Starts the step's daemon, unless it has one. `task` is the job's own command, whose user and sandbox it gets.
    pub fn start(&mut self, start: Start, task: &ExecSpec) -> Result<Arc<Announcement>, String> {
        let Start { step: id, share, overlap, client, address, image } = start;
        if let Some(step) = self.running.get(&id) {
            return Ok(step.announcement.clone());
        }
        if !self.room().can_hold(share, overlap) {
            return Err("another step has taken the room meanwhile; start this one again".to_owned());
        }
        let mut gpus: Vec<u32> = (0..self.gpus).collect();
        gpus.sort_by_key(|&gpu| self.is_taken(gpu));
        gpus.truncate(share.gpus as usize);
        gpus.sort_unstable();
        let mut variables = environment::own_variables(&task.program);
        step::keep_gpus(&mut variables, &gpus);
        let cannot_start = |error: io::Error| format!("the step cannot start: {error}");
        let settings = image.as_ref().and(self.image_settings.as_ref());
        let settings = settings.map(|all| all.for_user(&self.user, task.account.as_ref())).transpose();
        let images = ImagePlan { of_job: self.image.clone(), own: image.zip(settings.map_err(cannot_start)?) };
        let image = match &task.image {
            Some(ImageUse::Enter { namespaces, .. }) => Some(ImageUse::Inherit(namespaces.clone())),
            _ => images.own.as_ref().map(|_| ImageUse::InheritNew),
        };
        let spec = &mut ExecSpec { program: Stage::program(Stage::STEP, variables), image, ..task.clone() };
        let Spawned { pid, pipes, input, pending_exec } = exec::spawn(spec, StdioMode::Pipes).map_err(cannot_start)?;
        let mut orders = input.expect("it was given pipes");
        exec::write_at_once(&mut orders, &frames::encode(&Plan { client, address, grace: self.grace, images }))
            .map_err(cannot_start)?;
        let announcement =
            Arc::new(Announcement { unread: Mutex::new(Some(Startup { pipes, pending_exec })), read: OnceLock::new() });
        let (cores, gpus) = if overlap { (0, Vec::new()) } else { (share.cores, gpus) };
        self.running.insert(id, Step { pid, orders, cores, gpus, announcement: announcement.clone() });
        Ok(announcement)
    }

    /// Sends an order to one step's daemon, or to all. Returns whether any took it.
    pub fn order(&self, only: Option<u32>, order: &Order) -> bool {
        let steps = self.running.iter().filter(|&(&id, _)| only.is_none_or(|only| only == id));
        // An order is so short that the pipe takes it whole or not at all.
        steps.filter(|(_, step)| (&step.orders).write_all(&frames::encode(order)).is_ok()).count() > 0
    }

    /// Frees a step's room once its daemon has exited, which it does after its processes.
    pub fn note_exit(&mut self, pid: u32) {
        self.running.retain(|_, step| step.pid != pid);
    }
}

impl Announcement {
    /// Waits until the daemon listens, or has exited.
    pub fn wait(&self) -> Result<Daemon, String> {
        let read = || self.unread.lock().expect("a panic ends the process").take().expect("it is read once").read();
        self.read.get_or_init(read).clone()
    }
}

impl Startup {
    fn read(mut self) -> Result<Daemon, String> {
        // The job's user can write to these pipes too.
        let read = |(_, pipe): &(Stream, File)| {
            let mut bytes = Vec::new();
            let _ = fcntl(pipe, FcntlArg::F_SETFL(OFlag::empty()));
            let _ = pipe.take(4096).read_to_end(&mut bytes);
            bytes
        };
        codec::decode(&read(&self.pipes[0])).map_err(|_| {
            let failure = self.pending_exec.outcome().and_then(Result::err).and_then(|exit| exit.message);
            let problem = failure.unwrap_or_else(|| String::from_utf8_lossy(&read(&self.pipes[1])).trim().to_owned());
            format!("the step cannot start: {}", if problem.is_empty() { "its daemon was killed" } else { &problem })
        })
    }
}
