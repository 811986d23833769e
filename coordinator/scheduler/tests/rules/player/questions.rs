//! The scripts' commands that ask a question, and change nothing.

use neap_protocol::api::{Effect, UsageFigures};
use neap_protocol::wire::{Assignment, Command, Role};
use neap_scheduler::view;
use neap_spec::ids::NodeName;
use neap_spec::units::{Time, format_duration, format_size};

use super::{Options, Player};

impl Player {
    pub fn ask(&self, verb: &str, subject: &str, options: &mut Options) -> Option<String> {
        let scheduler = &self.world.scheduler;
        let (state, why) = (scheduler.state(), || scheduler.explain(self.jobs[subject]));
        let parts: Vec<String> = match verb {
            "why" => why().reasons.into_iter().map(|reason| reason.message).collect(),
            "whole" => {
                let job = view::job_view(state, self.jobs[subject]);
                [job.state.to_string()]
                    .into_iter()
                    .chain(job.array.map(|array| array.to_string()))
                    .chain(job.message)
                    .collect()
            }
            "size" => {
                let request = view::job_view(state, self.jobs[subject]).request;
                let size = format!("{} x {}", request.nodes.unwrap(), request.shape());
                [size].into_iter().chain(request.processes.map(|all| format!("{all} processes"))).collect()
            }
            "given" => {
                let nodes = self.world.nodes.iter();
                let tasks =
                    nodes.flat_map(|(name, node)| node.processes.values().map(move |each| (&each.assignment, name)));
                let mut own: Vec<_> = tasks.filter(|(task, _)| task.job == self.jobs[subject]).collect();
                own.sort_by_key(|(task, _)| if let Role::Rank { rank, .. } = task.role { rank } else { 0 });
                let describe = |(task, node): &(&Assignment, &NodeName)| {
                    format!("{node} gpus={} cores={} memory={}", task.gpus.len(), task.cores, format_size(task.memory))
                };
                own.iter().map(describe).collect()
            }
            "told" => {
                let commands = view::commands(state, &NodeName::try_from(subject.to_owned()).unwrap()).into_iter();
                let reason = |command| match command {
                    Command::Preempt { reason, .. } => Some(format!("{reason:?}")),
                    _ => None,
                };
                commands.filter_map(reason).collect()
            }
            "history" => {
                let entries = view::job_detail(state, self.jobs[subject]).history.into_iter();
                entries
                    .map(|each| {
                        each.detail.map_or(each.event.to_string(), |detail| format!("{}: {detail}", each.event))
                    })
                    .collect()
            }
            "sizes" => {
                let sizes = view::job_detail(state, self.jobs[subject]).sizes.into_iter();
                sizes.map(|size| format!("{} in {}-{}", size.replicas, size.min, size.max)).collect()
            }
            "remedy" => why().reasons.into_iter().filter_map(|reason| reason.remedy).collect(),
            "place" => {
                let standing = why().standing.unwrap();
                vec![format!("{} of {} with {:.0}", standing.place, standing.of, standing.priority)]
            }
            "due" => {
                let wait = |start: String| format_duration(Time::from_rfc3339(&start).unwrap().since(self.world.now));
                vec![why().expected_start.map_or("unknown".to_owned(), wait)]
            }
            "node" => match view::node_views(state).into_iter().find(|node| node.name.as_str() == subject) {
                Some(node) => {
                    vec![node.drain_reason.map_or(node.state.to_string(), |why| format!("{}: {why}", node.state))]
                }
                None => vec!["removed".to_owned()],
            },
            "share" => {
                let own = view::shares_view(state).into_iter().filter(|each| each.user.as_deref() == Some(subject));
                own.map(|each| format!("{:.2} after {:.2} hours", each.fair_share.unwrap(), each.usage_hours)).collect()
            }
            "used" => {
                let records =
                    view::usage_records(state, None, None).unwrap().into_iter().filter(|each| each.user == subject);
                records.map(|each| format!("{}: {}", each.date, describe_usage(&each.figures))).collect()
            }
            "try" => {
                match scheduler.clone().try_submission("ada", options.submission(subject, "tried"), &Default::default())
                {
                    Ok(tried) => {
                        let own = format!(
                            "{} {:?}",
                            tried.job.state,
                            tried.nodes.iter().map(|node| node.as_str()).collect::<Vec<_>>()
                        );
                        [own].into_iter().chain(tried.effects.iter().map(describe_effect)).collect()
                    }
                    Err(refusal) => vec![format!("refused: {refusal}")],
                }
            }
            "try-limits" => {
                let policy = self.tables.clone().edit("limits", subject, options);
                scheduler.clone().try_policy(policy).iter().map(describe_effect).collect()
            }
            _ => return None,
        };
        Some(parts.join(" | "))
    }
}

fn describe_effect(effect: &Effect) -> String {
    let replicas = effect.replicas.map(|(before, after)| format!(" {before} to {after}"));
    format!("{} {}{}", effect.name, effect.to, replicas.unwrap_or_default())
}

/// Lists the figures that are not zero.
fn describe_usage(used: &UsageFigures) -> String {
    let figures = [
        ("guaranteed", used.guaranteed_gpu_hours),
        ("preemptible", used.preemptible_gpu_hours),
        ("surplus", used.surplus_gpu_hours),
        ("cores", used.core_hours),
        ("started", used.jobs_started as f64),
        ("waited", used.total_wait_seconds),
        ("preempted", used.preemptions as f64),
        ("lost", used.lost_gpu_hours),
        ("busy", used.busy_gpu_hours),
        ("idle", used.idle_gpu_hours),
        ("won", used.busy_surplus_gpu_hours),
        ("squeezed", used.replicas_preempted as f64),
    ];
    let shown = figures.iter().filter(|(_, figure)| *figure > 0.0);
    shown.map(|(name, figure)| format!("{name}={figure}")).collect::<Vec<_>>().join(" ")
}
