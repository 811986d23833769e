//! Samples each task's processor time and memory.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_spec::hardware::HostUse;
use neap_spec::ids::TaskId;
use tokio::sync::watch;

use crate::isolation::memory_in_use;
use crate::processes;
use crate::store::Store;

/// A sample reads a file of every process on the host.
const INTERVAL: Duration = Duration::from_secs(5);

/// The latest sample. It is taken on another thread, and only while the node has tasks.
pub struct Sampler {
    has_tasks: watch::Sender<bool>,
    latest: watch::Receiver<BTreeMap<TaskId, HostUse>>,
}

impl Sampler {
    pub fn start(store: Store) -> Self {
        let ((has_tasks, mut is_wanted), (sampled, latest)) = (watch::channel(false), watch::channel(BTreeMap::new()));
        tokio::spawn(async move {
            while is_wanted.wait_for(|&has_tasks| has_tasks).await.is_ok() {
                tokio::time::sleep(INTERVAL).await;
                let store = store.clone();
                sampled.send_replace(tokio::task::spawn_blocking(move || sample(&store)).await.unwrap_or_default());
            }
        });
        Self { has_tasks, latest }
    }

    pub fn latest(&self, has_tasks: bool) -> BTreeMap<TaskId, HostUse> {
        self.has_tasks.send_if_modified(|known| std::mem::replace(known, has_tasks) != has_tasks);
        if has_tasks { self.latest.borrow().clone() } else { BTreeMap::new() }
    }
}

fn sample(store: &Store) -> BTreeMap<TaskId, HostUse> {
    let measure = |(task, member, summed): (TaskId, u32, HostUse)| {
        // A sum over processes counts each page as often as it is shared, and a data loader's workers share most.
        (task, HostUse { memory: memory_in_use(member).unwrap_or(summed.memory), ..summed })
    };
    processes::use_by_task(store).into_iter().map(measure).collect()
}
