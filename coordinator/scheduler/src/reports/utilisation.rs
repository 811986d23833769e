//! Adds up what agents report of each running task's use, and records the sums now and then.
//!
//! A sum that has not been recorded is lost with its leader, and that time then counts as unmeasured.

use std::collections::BTreeMap;
use std::time::Duration;

use neap_protocol::wire::TaskReport;
use neap_spec::hardware::{GpuActivity, HostUse};
use neap_spec::ids::{JobId, NodeName, TaskId};
use neap_spec::units::Time;

use super::idle_jobs::{self, Activity};
use crate::decider::Decider;
use crate::state::{Consumption, Event, GpuSet, Measurement, State, Task, TaskPhase};

/// A reading says nothing of a longer time before it.
pub const MAX_GAP: Duration = Duration::from_secs(60);
/// Sums are recorded once in each period of the job's curve, and at least this often.
const MAX_UNRECORDED: Duration = Duration::from_secs(320);
/// The most that one event carries. The others wait for the next.
const MAX_MEASUREMENTS: usize = 2000;

/// What a node's report says of use.
pub struct Readings<'a> {
    pub tasks: &'a [TaskReport],
    /// By the GPU's UUID.
    pub gpus: &'a BTreeMap<String, GpuActivity>,
    pub host: &'a BTreeMap<TaskId, HostUse>,
}

#[derive(Clone, Default)]
pub struct Meters(BTreeMap<TaskId, Meter>);

#[derive(Clone, Default)]
struct Meter {
    read_at: Time,
    /// The sums since `recorded_at`. They count each GPU as a whole one.
    recorded_at: Time,
    pending: Consumption,
    core_ms: Option<u64>,
    /// When the sums are next recorded.
    due_at: Time,
    ever_busy: GpuSet,
    /// Since when each of its GPUs has been read as doing nothing.
    quiet_since: Option<Time>,
}

/// Call this before the report's exits are taken in. A job is reported idle after `idle_after`.
pub fn node_measured(
    decider: &mut Decider,
    meters: &mut Meters,
    name: &NodeName,
    readings: &Readings,
    idle_after: Duration,
) {
    let (state, mut ended, mut jobs) = (decider.state(), Vec::new(), BTreeMap::<JobId, bool>::new());
    for report in readings.tasks {
        let is_here = |task: &&Task| task.is_occupying() && state.nodes()[task.node].name == *name;
        let Some(task) = state.tasks().get(&report.task).filter(is_here) else { continue };
        if !report.status.is_live() {
            ended.extend(meters.0.remove(&task.id).and_then(|mut meter| meter.take(state, task)));
        } else if task.running_since.is_some() {
            let meter = meters.0.entry(task.id).or_insert_with(|| Meter::new(state, task));
            let has_stayed_quiet = meter.read(state, task, readings);
            if task.phase == TaskPhase::Running && task.resources.slots().count() > 0 {
                *jobs.entry(task.job).or_insert(true) &= has_stayed_quiet;
            }
        }
    }
    if !ended.is_empty() {
        decider.emit(Event::Measured { measurements: ended });
    }
    for (job, has_stayed_quiet) in jobs {
        let activity =
            if has_stayed_quiet { meters.activity_of(decider.state(), job, name) } else { Activity::NotIdle };
        idle_jobs::review(decider, job, activity, idle_after);
    }
}

/// Records the sums that are due. Call it about once a second.
pub fn record_measurements(decider: &mut Decider, meters: &mut Meters) {
    let (state, mut measurements) = (decider.state(), Vec::new());
    meters.0.retain(|id, meter| {
        if meter.due_at > state.now() || measurements.len() == MAX_MEASUREMENTS {
            return true;
        }
        let task = state.tasks().get(id).filter(|task| task.is_occupying());
        measurements.extend(task.and_then(|task| meter.take(state, task)));
        task.is_some()
    });
    if !measurements.is_empty() {
        decider.emit(Event::Measured { measurements });
    }
}

impl Meters {
    /// Call this only if the node that has just reported found the job quiet.
    fn activity_of(&self, state: &State, job: JobId, reporter: &NodeName) -> Activity {
        let (mut since, tasks) = (Time(0), || state.tasks_of(&state.jobs()[&job]).filter(|task| task.is_promised()));
        // One node speaks for the job, or a job on n nodes would cost n² for each round of reports.
        if tasks().next().is_none_or(|first| state.nodes()[first.node].name != *reporter) {
            return Activity::Unsettled;
        }
        for task in tasks() {
            let meter = self.0.get(&task.id).filter(|meter| state.now().since(meter.read_at) <= MAX_GAP);
            let Some(quiet_since) = meter.and_then(|meter| meter.quiet_since) else { return Activity::Unsettled };
            since = since.max(quiet_since);
        }
        Activity::QuietSince(since)
    }
}

impl Meter {
    fn new(state: &State, task: &Task) -> Self {
        Self { read_at: state.now(), recorded_at: state.now(), due_at: next_record(state, task), ..Self::default() }
    }

    /// Takes in a reading. Returns whether the task's GPUs are quiet, with no gap in the readings.
    fn read(&mut self, state: &State, task: &Task, readings: &Readings) -> bool {
        let (node, gap) = (&state.nodes()[task.node], state.now().since(self.read_at));
        let (length, mut is_quiet) = (if gap <= MAX_GAP { gap.as_millis() as u64 } else { 0 }, node.online);
        for slot in task.resources.slots().slots() {
            let activity = readings.gpus.get(&node.slots[slot].gpu.uuid);
            let is_neighbour =
                |other: &Task| other.id != task.id && other.is_occupying() && other.resources.units(slot) > 0;
            let is_shared = task.fraction.is_some() && state.tasks_on(task.node).any(is_neighbour);
            let own = activity.iter().flat_map(|each| &each.processes).filter(|process| process.task == Some(task.id));
            let own = own.filter_map(|process| process.memory_used).reduce(u64::saturating_add);
            let whole = activity.and_then(|each| each.memory_used).filter(|_| !is_shared);
            self.pending.gpu_memory = self.pending.gpu_memory.max(own.or(whole).unwrap_or(0));
            let utilisation = activity.and_then(|each| each.utilisation);
            is_quiet &= utilisation == Some(0);
            match utilisation {
                Some(0) => self.pending.idle_ms += length,
                // The driver does not say whose work it is.
                Some(percent) if !is_shared => {
                    self.pending.busy_ms += length;
                    self.pending.load += length * u64::from(percent.min(100));
                    self.ever_busy = self.ever_busy + GpuSet::of(slot);
                }
                _ => {}
            }
        }
        if let Some(host) = readings.host.get(&task.id) {
            (self.core_ms, self.pending.memory) = (Some(host.core_ms), self.pending.memory.max(host.memory));
        }
        self.quiet_since = is_quiet.then(|| self.quiet_since.filter(|_| gap <= MAX_GAP).unwrap_or(state.now()));
        self.read_at = state.now();
        is_quiet && gap <= MAX_GAP
    }

    fn take(&mut self, state: &State, task: &Task) -> Option<Measurement> {
        let (pending, core_ms) = (std::mem::take(&mut self.pending), self.core_ms.take());
        let length_ms = state.now().since(self.recorded_at).as_millis() as u64;
        (self.recorded_at, self.due_at) = (state.now(), next_record(state, task));
        let part = task.gpus_held().as_f64() / f64::from(task.resources.slots().count().max(1));
        let [busy_ms, idle_ms, load] =
            [pending.busy_ms, pending.idle_ms, pending.load].map(|sum| (sum as f64 * part) as u64);
        let used = Consumption { busy_ms, idle_ms, load, busy_gpus: self.ever_busy.count(), ..pending };
        (pending != Consumption::default() || core_ms.is_some()).then_some(Measurement {
            task: task.id,
            length_ms,
            used,
            core_ms,
        })
    }
}

/// The times are multiples of the period, so that all tasks share a few entries of the journal.
fn next_record(state: &State, task: &Task) -> Time {
    let period = state.jobs()[&task.job].profile.period().min(MAX_UNRECORDED).as_millis() as u64;
    Time((state.now().0 / period + 1) * period)
}
