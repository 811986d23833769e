//! The requests that wait for room in one job. They take turns, so that two steps never each get half of their nodes.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use neap_protocol::step::Room;
use neap_spec::ids::{JobId, TaskId};
use tokio::sync::{Mutex, Notify};

/// How long a shim's answer is used, so that a thousand waiting steps do not each ask for it.
const ROOM_LIFETIME: Duration = Duration::from_millis(20);

/// The queue of each job for which a request is in progress.
#[derive(Default)]
pub struct Queues(std::sync::Mutex<BTreeMap<JobId, Weak<Queue>>>);

#[derive(Default)]
pub struct Queue {
    pub turn: Mutex<Rooms>,
    pub step_ended: Notify,
}

/// What the shims have lately said of their room.
#[derive(Default)]
pub struct Rooms(BTreeMap<TaskId, (Instant, Option<Room>)>);

impl Queues {
    pub fn of(&self, job: JobId) -> Arc<Queue> {
        let mut queues = self.0.lock().expect("a panic ends the process");
        queues.retain(|_, queue| queue.strong_count() > 0);
        let queue = queues.get(&job).and_then(Weak::upgrade).unwrap_or_default();
        queues.insert(job, Arc::downgrade(&queue));
        queue
    }
}

impl Rooms {
    pub fn is_fresh(&self, task: TaskId) -> bool {
        self.0.get(&task).is_some_and(|(at, _)| at.elapsed() < ROOM_LIFETIME)
    }

    /// `None` if the shim did not answer.
    pub fn get(&self, task: TaskId) -> Option<Room> {
        self.0.get(&task)?.1.clone()
    }

    pub fn set(&mut self, task: TaskId, room: Option<Room>) {
        self.0.insert(task, (Instant::now(), room));
    }

    pub fn forget(&mut self) {
        self.0.clear();
    }
}
