//! The scripts' commands about use, budgets, advance reservations and notifications.

use std::time::Duration;

use neap_protocol::api::ReservationRequest;
use neap_scheduler::{Refusal, view};
use neap_spec::units::{format_size, parse_duration};

use super::{Options, Player};
use crate::world::Load;

const REPORT_INTERVAL: Duration = Duration::from_secs(10);

impl Player {
    /// `None` if the verb is another's.
    pub fn act_on_waste(&mut self, verb: &str, subject: &str, options: &mut Options) -> Option<Result<(), Refusal>> {
        match verb {
            "work" => {
                let load = Load {
                    utilisation: options.number("util"),
                    gpus: options.number("gpus"),
                    gpu_memory: options.size("gpu_memory"),
                    cores: options.number("cores"),
                    memory: options.size("memory").unwrap_or(0),
                };
                self.world.work.insert(self.jobs[subject], load);
            }
            // Unlike in `wait`, the nodes report all along.
            "pass" => {
                for _ in 0..parse_duration(subject).unwrap().div_duration_f64(REPORT_INTERVAL) as u32 {
                    self.world.pass_time(REPORT_INTERVAL);
                    self.world.settle(|job| self.lingering.contains(&job));
                    self.world.scheduler.record_measurements();
                }
            }
            "expedite" => {
                return Some(self.world.scheduler.expedite(self.jobs[subject], options.flag("undo").is_none()));
            }
            "unreserve" => return Some(self.world.scheduler.remove_reservation(subject)),
            "reserve" => {
                let mut time =
                    |key| options.take(key).map(|wait| (self.world.now + parse_duration(&wait).unwrap()).rfc3339());
                let (from, until) = (time("from"), time("until").unwrap());
                let [nodes, users, banks] = ["nodes", "users", "banks"].map(|key| options.list(key));
                let (maintenance, reason) = (options.flag("maintenance").is_some(), options.take("reason"));
                let request = ReservationRequest { nodes, from, until, users, banks, maintenance, reason };
                return Some(self.world.scheduler.reserve(subject, request));
            }
            _ => return None,
        }
        Some(Ok(()))
    }

    pub fn ask_of_waste(&mut self, verb: &str, subject: &str) -> Option<String> {
        let state = self.world.scheduler.state();
        let efficiency = || view::job_detail(state, self.jobs[subject]).efficiency;
        let parts: Vec<String> = match verb {
            // Delivers what is in the outbox.
            "inbox" => {
                let (numbers, notices): (Vec<u64>, Vec<_>) = state.outbox().notices.clone().into_iter().unzip();
                self.world.scheduler.settle_notices(numbers, None);
                self.world.commit();
                let detail = |text: &str| if subject == "full" { format!(": {text}") } else { String::new() };
                notices
                    .iter()
                    .map(|each| format!("{}: {}{}", each.to, each.message.summary, detail(&each.message.detail)))
                    .collect()
            }
            "events" => {
                let events =
                    state.access().audit_events.iter().filter(|each| subject == "all" || each.action == subject);
                events.map(|each| format!("{}: {}", each.action, each.detail)).collect()
            }
            "idle" => {
                let jobs = view::idle_jobs(state).into_iter().map(|job| (job.name, job.idle.unwrap()));
                jobs.map(|(name, idle)| format!("{name} {} since {}", idle.stage, &idle.since[11..19])).collect()
            }
            "advice" => efficiency().unwrap().advice,
            "curve" => {
                let curve = efficiency().unwrap().curve;
                let [first, last] = [curve.first(), curve.last()].map(|point| point.unwrap().gpu_utilisation.unwrap());
                vec![format!("{} of {}s, from {first:.0} to {last:.0}", curve.len(), curve[0].seconds)]
            }
            "efficiency" => Vec::from_iter(efficiency().map(|used| {
                let [gpu, host] =
                    [used.peak_gpu_memory_bytes, used.peak_memory_bytes].map(|peak| format_size(peak.unwrap_or(0)));
                let (mean, busy, idle) =
                    (used.gpu_utilisation.unwrap_or(f64::NAN), used.busy_gpu_seconds, used.idle_gpu_seconds);
                let [cores, held] = [used.core_seconds, used.held_core_seconds].map(Option::unwrap_or_default);
                format!("{mean:.0}% busy={busy} idle={idle} gpu_memory={gpu} cores={cores}/{held} memory={host}")
            })),
            "budgets" => {
                let budgets = view::budget_views(state).into_iter();
                budgets
                    .map(|each| {
                        format!("{} {:.1}/{}", each.user.unwrap_or(each.bank), each.used_gpu_hours, each.gpu_hours)
                    })
                    .collect()
            }
            "in-the-way" => {
                let found = view::reservation_views(state).into_iter().find(|each| each.name == subject);
                found.map_or(vec!["gone".to_owned()], |each| each.in_the_way.iter().map(ToString::to_string).collect())
            }
            _ => return None,
        };
        Some(parts.join(" | "))
    }
}
