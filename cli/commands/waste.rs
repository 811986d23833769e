//! `jobs --idle`, and what `show` says of a job's use.

use anyhow::Result;
use neap_protocol::api::{CurvePoint, Efficiency, IdleView, JobFilter, JobView};
use neap_spec::states::IdleStage;
use neap_spec::units::{Time, format_size};

use super::Context;
use crate::print::{self, roughly};

const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

pub async fn list_idle(context: &Context, filter: JobFilter) -> Result<()> {
    let mut jobs: Vec<JobView> = context.client.get("/v1/idle-jobs").await?;
    jobs.retain(|job| filter.matches(job));
    let row = |job: &JobView| {
        let idle = job.idle.as_ref()?;
        let cells = [job.label(), job.name.clone(), job.user.clone(), job.bank.clone(), job.gpus.to_string()];
        Some([&cells[..], &[idle_time(idle), fate(idle).unwrap_or_default()]].concat())
    };
    context.show(&jobs, |jobs| {
        print::table(&["ID", "NAME", "USER", "BANK", "GPUS", "IDLE", "NOTE"], jobs.iter().filter_map(row))
    })
}

fn idle_time(idle: &IdleView) -> String {
    roughly(Time::from_rfc3339(&idle.since).map_or(0, |since| Time::now().since(since).as_secs()))
}

fn fate(idle: &IdleView) -> Option<String> {
    match (idle.stage, &idle.demote_at) {
        (IdleStage::Demoted, _) => Some("demoted: preemptible until it works again".to_owned()),
        (IdleStage::Warned, Some(at)) => Some(format!("warned: preemptible from {at}")),
        (_, at) => at.as_ref().map(|at| format!("preemptible from {at}")),
    }
}

pub fn describe_idle(idle: &IdleView) -> String {
    format!("for {}{}", idle_time(idle), fate(idle).map(|fate| format!("; {fate}")).unwrap_or_default())
}

/// A row for each thing that was measured: its name, its figures, and its curve.
pub fn efficiency_rows(used: &Efficiency) -> impl Iterator<Item = Vec<String>> {
    let time = |seconds: f64| if seconds < 10.0 { format!("{seconds:.1}s") } else { roughly(seconds as u64) };
    let gpus = used.gpu_utilisation.map(|mean| {
        format!(
            "{mean:.0}% on average; busy for {}, idle for {}",
            time(used.busy_gpu_seconds),
            time(used.idle_gpu_seconds)
        )
    });
    let cores = used.core_seconds.zip(used.held_core_seconds).map(|(busy, held)| match held >= 1.0 {
        true => format!("{}, which is {:.0}% of its cores' time", time(busy), 100.0 * busy / held),
        false => time(busy),
    });
    let peak = |bytes: Option<u64>| bytes.map(|bytes| format!("at most {}", format_size(bytes)));
    let of_peak = |bytes: Option<u64>, peak: Option<u64>| Some(100.0 * bytes? as f64 / peak? as f64);
    let rows = [
        ("GPU utilisation", gpus, curve(used, |point| point.gpu_utilisation)),
        (
            "GPU memory",
            peak(used.peak_gpu_memory_bytes),
            curve(used, |point| of_peak(point.gpu_memory_bytes, used.peak_gpu_memory_bytes)),
        ),
        ("core time", cores, curve(used, |point| point.core_utilisation)),
        (
            "memory",
            peak(used.peak_memory_bytes),
            curve(used, |point| of_peak(point.memory_bytes, used.peak_memory_bytes)),
        ),
    ];
    rows.into_iter().filter_map(|(name, figures, curve)| Some(vec![name.to_owned(), figures?, curve]))
}

/// A bar for each period, from 0 to 100 per cent.
fn curve(used: &Efficiency, percent: impl Fn(&CurvePoint) -> Option<f64>) -> String {
    let bar = |percent: f64| BARS[((percent / 100.0 * 7.0).ceil() as usize).min(7)];
    used.curve.iter().map(|point| percent(point).map_or(' ', bar)).collect()
}
