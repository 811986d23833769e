//! The scripts' commands for readiness, gateways and updates. Replicas go by their numbers.
//!
//! `replicas JOB` gives each live one as number, version, tier and state: `0 v1 minimum ready`. `layout JOB` gives their
//! nodes in order of rank: `0 minimum n1,n2`. `requests A,B` reports that those models have requests, and no other has.

use std::collections::BTreeMap;

use neap_protocol::api::{TaskState, TaskView, Update};
use neap_scheduler::{Refusal, view};
use neap_spec::ids::TaskId;
use neap_spec::request::{JobRequest, ServingRequest};

use super::{Options, Player};

impl Options<'_> {
    pub fn serving(&mut self) -> ServingRequest {
        ServingRequest {
            ready: self.take("ready"),
            startup_limit: self.take("startup_limit"),
            drain: self.take("drain"),
            target_concurrency: self.number("target"),
            cooldown: self.take("cooldown"),
            max_wait: self.take("max_wait"),
            spread: self.flag("spread"),
            ..ServingRequest::default()
        }
    }
}

impl Player {
    fn replicas(&self, job: &str) -> impl Iterator<Item = TaskView> + use<> {
        let tasks = view::job_detail(self.world.scheduler.state(), self.jobs[job]).tasks;
        tasks.into_iter().filter(|task| task.state != TaskState::Ended)
    }

    fn layout(&self, job: &str) -> String {
        let mut replicas: BTreeMap<String, Vec<String>> = BTreeMap::new();
        for task in self.replicas(job).filter(|task| task.state != TaskState::Stopping) {
            replicas.entry(format!("{} {}", task.index, task.tier)).or_default().push(task.node.to_string());
        }
        replicas.iter().map(|(replica, nodes)| format!("{replica} {}", nodes.join(","))).collect::<Vec<_>>().join(" | ")
    }

    /// The replicas listed in `only`, or all.
    fn chosen(&self, job: &str, options: &mut Options) -> Vec<TaskId> {
        let only = options.take("only");
        let is_chosen = |task: &TaskView| {
            only.as_ref().is_none_or(|only| only.split(',').any(|each| each == task.index.to_string()))
        };
        self.replicas(job).filter(is_chosen).map(|task| task.id).collect()
    }

    pub fn ask_of_serving(&self, verb: &str, job: &str) -> Option<String> {
        let describe = |task: TaskView| {
            let replica = task.replica.unwrap();
            let state = replica.state.map_or(task.state.to_string(), |state| state.to_string());
            format!("{} v{} {} {state}", task.index, replica.version, task.tier)
        };
        match verb {
            "replicas" => Some(self.replicas(job).map(describe).collect::<Vec<_>>().join(" | ")),
            "layout" => Some(self.layout(job)),
            "routed" => {
                Some(view::route(self.world.scheduler.state(), self.jobs[job], |_| false)?.ready.len().to_string())
            }
            "forecast" => {
                let forecast = self.world.scheduler.forecast(self.jobs[job], &Update::default()).unwrap();
                Some(if forecast.lacks_room { "no room" } else { "room" }.to_owned())
            }
            "rollout" => {
                let rollout = view::job_view(self.world.scheduler.state(), self.jobs[job]).serving?.rollout?;
                Some(rollout.message.unwrap_or(rollout.state.to_string()))
            }
            _ => None,
        }
    }

    pub fn act_on_serving(&mut self, verb: &str, subject: &str, options: &mut Options) -> Result<(), Refusal> {
        let name = || subject.to_owned().try_into().unwrap();
        match verb {
            "gateway" => self.world.scheduler.gateway_seen(&name(), "http://gateway"),
            "ready" | "unready" => {
                let chosen = self.chosen(subject, options);
                let processes = self.world.nodes.values_mut().flat_map(|node| &mut node.processes);
                processes
                    .filter(|(task, _)| chosen.contains(task))
                    .for_each(|(_, each)| each.is_ready = verb == "ready");
            }
            "trials" => self.world.are_trials_open = subject == "open",
            "failing" => {
                self.chosen(subject, options)
                    .into_iter()
                    .for_each(|task| self.world.scheduler.replica_failing(task, "it errs"));
            }
            "proven" | "disproven" => {
                let version = options.number("version").unwrap() - 1;
                self.world.scheduler.end_probation(self.jobs[subject], version, verb == "proven");
            }
            "abort" => self.world.scheduler.abort_update(self.jobs[subject])?,
            "restore" => self.world.scheduler.begin_restore(0, 0, self.world.now),
            "release" => {
                let chosen = self.chosen(subject, options);
                self.world.scheduler.end_drains(|task| chosen.contains(&task));
            }
            "load" => {
                let (requests, is_whole) = (options.number("requests").unwrap(), options.take("partial").is_none());
                let busy = self.chosen(subject, options).into_iter().map(|task| (task, requests)).collect();
                self.world.scheduler.note_load(&BTreeMap::from([(self.jobs[subject], requests)]), busy, is_whole);
            }
            "requests" => {
                let jobs = subject.split(',').filter(|&name| name != "none").map(|name| (self.jobs[name], 1)).collect();
                self.world.scheduler.note_load(&jobs, BTreeMap::new(), options.take("partial").is_none());
            }
            "gateway-gone" => self.world.scheduler.gateway_gone(&name()),
            "update" => {
                let (gpus, range, serving) = (options.number("gpus"), options.range(), options.serving());
                let update = Update {
                    request: JobRequest {
                        gpus,
                        nodes: options.number("nodes"),
                        range,
                        serving,
                        notify: options.list("notify"),
                        ..JobRequest::default()
                    },
                    below_minimum: options.take("dip").is_some(),
                    ..Update::default()
                };
                self.world.scheduler.update(self.jobs[subject], &update)?;
            }
            _ => panic!("unknown command {verb}"),
        }
        Ok(())
    }
}
