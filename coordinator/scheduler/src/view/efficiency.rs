//! What a job has used of what it held, and advice where that is far less.

use std::time::Duration;

use neap_protocol::api::{CurvePoint, Efficiency, IdleView, JobView};
use neap_spec::nonzero;
use neap_spec::text::counted;
use neap_spec::units::{format_duration, format_seconds, format_size};

use super::jobs::job_view;
use crate::state::{Consumption, Job, Outcome, Phase, State};

/// A shorter run is mostly start-up, and says little of what the job needs.
const MIN_RUN: Duration = Duration::from_secs(300);
/// A job uses far less than it asked for if it uses under one part in this many.
const FAR_LESS: u64 = 4;
const GIB: u64 = 1 << 30;

/// The jobs whose GPUs do nothing, the longest idle first.
pub fn idle_jobs(state: &State) -> Vec<JobView> {
    let mut jobs = Vec::from_iter(state.index().idle.iter().map(|job| &state.jobs()[job]));
    jobs.sort_by_key(|job| job.idle.as_ref().map(|idle| idle.since.steady));
    jobs.into_iter().map(|job| job_view(state, job.id)).collect()
}

pub fn idle_view(state: &State, job: &Job) -> Option<IdleView> {
    let (idle, demotion) = (job.idle.as_ref()?, job.demotion_at(state.policy().scheduling.demote_idle_after));
    let demote_at = demotion.map(|time| state.to_wall_clock(time).rfc3339());
    Some(IdleView { since: idle.since.wall.rfc3339(), stage: idle.stage, demote_at })
}

pub fn efficiency(state: &State, job: &Job) -> Option<Efficiency> {
    let (profile, total) = (&job.profile, nonzero(job.profile.total)?);
    let (seconds, has_cores) = (|time: u64| time as f64 / 1000.0, total.held_ms > 0 || total.core_ms > 0);
    let point = |&(number, used): &(u64, Consumption)| CurvePoint {
        at_ms: profile.start.0.saturating_add(number.saturating_mul(profile.period().as_millis() as u64)),
        seconds: profile.period().as_secs(),
        gpu_utilisation: used.gpu_utilisation(),
        gpu_memory_bytes: nonzero(used.gpu_memory),
        memory_bytes: nonzero(used.memory),
        core_utilisation: used.core_utilisation(),
    };
    let advice =
        [gpu_advice(state, job, &total), core_advice(job, &total), memory_advice(job, &total), time_advice(job)];
    Some(Efficiency {
        gpu_utilisation: total.gpu_utilisation(),
        busy_gpu_seconds: seconds(total.busy_ms),
        idle_gpu_seconds: seconds(total.idle_ms),
        peak_gpu_memory_bytes: nonzero(total.gpu_memory),
        peak_memory_bytes: nonzero(total.memory),
        core_seconds: has_cores.then(|| seconds(total.core_ms)),
        held_core_seconds: has_cores.then(|| seconds(total.held_ms)),
        curve: profile.curve.iter().map(point).collect(),
        advice: advice.into_iter().flatten().collect(),
    })
}

/// Whether a sum over all the job's nodes, with `each` GPUs or cores on one, covers a run that is long enough.
fn is_telling(job: &Job, sum_ms: u64, each: f64) -> bool {
    sum_ms as f64 >= MIN_RUN.as_millis() as f64 * each * f64::from(job.demand().count.max(1))
}

/// A quarter more than the peak, in whole GiB.
fn with_margin(peak: u64) -> u64 {
    peak.saturating_add(peak / 4).div_ceil(GIB).saturating_mul(GIB)
}

fn gpu_advice(state: &State, job: &Job, used: &Consumption) -> Option<String> {
    let (shape, measured) = (&job.spec.shape, used.busy_ms.saturating_add(used.idle_ms));
    let mean = used.gpu_utilisation().filter(|_| is_telling(job, measured, shape.gpu_charge().as_f64()))?;
    let (peak, wanted) = (format_size(used.gpu_memory), with_margin(used.gpu_memory));
    let is_far_under = |size: u64| used.gpu_memory > 0 && used.gpu_memory < size / FAR_LESS && wanted < size;
    if let Some(share) = shape.gpu_memory() {
        let advice = format!(
            "it used at most {peak} of its share of {}; try --gpu-memory {}",
            format_size(share),
            format_size(wanted)
        );
        return is_far_under(share).then_some(advice);
    }
    let mut tasks = job.tasks.iter().chain(&job.ended_tasks).map(|task| &state.tasks()[task]);
    let size = tasks.find_map(|task| state.nodes()[task.node].slots[task.resources.slots().slots().next()?].gpu.memory);
    Some(match used.busy_gpus {
        _ if mean >= 100.0 / FAR_LESS as f64 && used.busy_gpus >= shape.gpus => return None,
        _ if job.is_inference() && mean < 100.0 / FAR_LESS as f64 => {
            format!(
                "its GPUs were {mean:.0}% utilised; a lower minimum, or --target-concurrency, frees them between requests"
            )
        }
        0 => "its GPUs did no work; check that the program uses them, or leave out --gpus".to_owned(),
        busy if busy < shape.gpus => {
            format!("it used only {busy} of its {} on a node; try --gpus {busy}", counted(shape.gpus, "GPU"))
        }
        _ if used.core_utilisation() > Some(80.0) => {
            format!("its GPUs were {mean:.0}% utilised while its cores were busy; more --cores may feed them faster")
        }
        _ if shape.gpus == 1 && size.is_some_and(is_far_under) => {
            format!(
                "its GPU was {mean:.0}% utilised, with at most {peak}; try a share, --gpu-memory {}",
                format_size(wanted)
            )
        }
        _ => format!("its GPUs were {mean:.0}% utilised; look for what they wait for, or ask for fewer"),
    })
}

fn core_advice(job: &Job, used: &Consumption) -> Option<String> {
    let (cores, percent) = (job.spec.shape.cores, used.core_utilisation()?);
    let is_chosen = !job.spec.shape.exclusive && job.spec.defaults.as_ref().is_some_and(|defaults| !defaults.cores);
    // The mean hides bursts, so the advice leaves room for twice as much.
    let mean = f64::from(cores) * percent / 100.0;
    let wanted = ((2.0 * mean).ceil() as u32).max(1);
    (is_chosen
        && wanted < cores
        && used.core_ms < used.held_ms / FAR_LESS
        && is_telling(job, used.held_ms, cores.into()))
    .then(|| format!("it kept {mean:.1} of its {cores} cores busy on average; try --cores {wanted}"))
}

fn memory_advice(job: &Job, used: &Consumption) -> Option<String> {
    let (asked, wanted) = (job.spec.shape.memory, with_margin(used.memory));
    let is_measured = used.memory > 0 && is_telling(job, used.held_ms, job.spec.shape.cores.into());
    (is_measured && used.memory < asked / FAR_LESS && wanted < asked).then(|| {
        let [peak, asked, wanted] = [used.memory, asked, wanted].map(format_size);
        format!("it used at most {peak} of its {asked} of memory; try --memory {wanted}")
    })
}

fn time_advice(job: &Job) -> Option<String> {
    let (limit, run) = (job.time_limit()?, job.finished_at?.wall.since(job.started_at?.wall));
    let is_whole = job.phase == Phase::Finished(Outcome::Succeeded) && job.attempt == 1;
    (is_whole && run >= MIN_RUN && run < limit / FAR_LESS as u32).then(|| {
        format!(
            "it took {} of its {}; with a shorter --time it may start sooner",
            format_seconds(run),
            format_duration(limit)
        )
    })
}
