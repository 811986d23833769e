//! Plays the files in `scripts/`. A line is a command, then `->` and everything that it changes:
//!
//! ```text
//! submit t gpus=4     -> i running n1:4 -4 | t running n1:4 +1
//! ```
//!
//! `n1:4` is the GPUs in use on n1, or the tasks there if they have none. `+1` and `-4` count tasks started and told
//! to stop. A line without `->` must change nothing. `== TITLE` starts a fresh cluster, whose `grow_delay` is 0.

mod hardware;
mod options;
mod policy;
mod questions;
mod serving;
mod waste;

use std::collections::{BTreeMap, BTreeSet};

use neap_protocol::api::{JobView, Update};
use neap_scheduler::{Leeway, Listing, Refusal, view};
use neap_spec::capability::Capabilities;
use neap_spec::exit::ExitCause;
use neap_spec::hardware::GpuCondition;
use neap_spec::ids::{JobId, NodeName};
use neap_spec::request::{JobName, JobRequest};
use neap_spec::states::JobState;
use neap_spec::units::{Time, parse_duration, parse_size};

use self::options::Options;
use self::policy::Tables;
use crate::world::{World, exit};

macro_rules! scripts {
    ($($name:ident),*) => {$(
        #[test]
        fn $name() {
            play(stringify!($name), include_str!(concat!("../scripts/", stringify!($name), ".txt")));
        }
    )*};
}

scripts!(
    admission,
    limits,
    quotas,
    placement,
    preemption,
    elastic,
    lifecycle,
    faults,
    failures,
    gpus,
    fractions,
    serving,
    updates,
    turns,
    spread,
    spanning,
    priority,
    queues,
    reservations,
    protections,
    usage,
    arrays,
    pipelines,
    sizes,
    whole_nodes,
    conditions,
    requeues,
    edits,
    efficiency,
    idle,
    borrowing,
    budgets,
    advance_reservations,
    expedite,
    notifications
);

fn play(file: &str, script: &str) {
    let (mut player, mut failures) = (Player::default(), Vec::new());
    for (number, line) in (1..).zip(script.lines()).filter(|(_, line)| !line.is_empty() && !line.starts_with('#')) {
        if line.starts_with("==") {
            player = Player::default();
            player.step("set grow_delay=0s");
            continue;
        }
        let (command, wanted) = line.split_once("->").unwrap_or((line, ""));
        let got = player.step(command);
        let is_right = match wanted.trim().strip_suffix("...") {
            Some(start) => got.starts_with(start),
            None => got == wanted.trim(),
        };
        if !is_right {
            failures.push(format!(
                "scripts/{file}.txt:{number}: {}\n  wanted: {}\n     got: {got}",
                command.trim(),
                wanted.trim()
            ));
        }
    }
    assert!(failures.is_empty(), "\n{}", failures.join("\n"));
}

#[derive(Default)]
pub struct Player {
    pub world: World,
    pub jobs: BTreeMap<String, JobId>,
    lingering: BTreeSet<JobId>,
    pub tables: Tables,
    shown: BTreeMap<JobId, String>,
}

impl Player {
    fn step(&mut self, command: &str) -> String {
        let words: Vec<&str> = command.split_whitespace().collect();
        let (verb, subject) = (words[0], words[1]);
        let pairs = words[if ["set", "weights", "notifications"].contains(&verb) { 1 } else { 2 }..]
            .iter()
            .map(|word| word.split_once('=').unwrap_or((word, "true")));
        let mut options = Options(pairs.collect());
        if let Some(answer) = self.ask(verb, subject, &mut options) {
            return answer;
        }
        if let Some(answer) = self.ask_of_serving(verb, subject).or_else(|| self.ask_of_waste(verb, subject)) {
            return answer;
        }
        if verb == "gpus" {
            return self.gpus_of(subject);
        }
        if let Err(refusal) = self.act(verb, subject, &mut options) {
            assert_eq!(self.world.commit(), [], "a refusal changed something");
            return format!("refused: {refusal}");
        }
        assert!(options.0.is_empty(), "unknown option in: {command}");
        self.world.commit();
        self.world.settle(|job| self.lingering.contains(&job));
        if !self.world.scheduler.state().is_restoring() {
            self.world.scheduler.check().unwrap();
        }
        self.changes()
    }

    fn act(&mut self, verb: &str, subject: &str, options: &mut Options) -> Result<(), Refusal> {
        if let Some(outcome) = self.act_on_waste(verb, subject, options) {
            return outcome;
        }
        let job = || self.jobs[subject];
        match verb {
            "submit" | "serve" => self.submit(verb, subject, options)?,
            "cancel" => self.world.scheduler.cancel(job())?,
            "pause" => self.world.scheduler.pause(job())?,
            "pause-later" => self.world.scheduler.pause_later(job())?,
            "requeue" => self.world.scheduler.requeue(job(), options.flag("paused").is_some())?,
            "retire" => self.world.scheduler.retire(vec![job()]),
            "resume" => self.world.scheduler.resume(job())?,
            "scale" => self.world.scheduler.scale(job(), options.range())?,
            "amend" => {
                let leeway = options.take("admin").map_or(Leeway::KeepPromises, |_| Leeway::MayDelayOthers);
                let request = self.dependencies(options).merge(options.request());
                let update = Update { unset: options.list("unset"), ..request.into() };
                self.world.scheduler.amend(job(), &update, leeway)?
            }
            "drain" | "undrain" => {
                _ = self.world.scheduler.set_drained(subject, verb == "drain", options.take("reason"))?
            }
            "drain-in" => {
                let at = self.world.now + parse_duration(&options.take("time").unwrap()).unwrap();
                self.world.scheduler.plan_drain(subject, at, options.take("reason"))?;
            }
            "remove" => {
                let is_silent = self.node(subject).is_silent;
                self.world.scheduler.remove_node(subject, is_silent, options.take("force").is_some())?
            }
            "silent-for" => {
                let silence = parse_duration(&options.take("time").unwrap()).unwrap();
                self.node(subject).is_silent = true;
                self.world.scheduler.write_off_silent(&subject.to_owned().try_into().unwrap(), silence);
            }
            "restart" => self.node(subject).agent.started.0 += 1,
            "sicken" | "cure" => self.node(subject).is_sick = verb == "sicken",
            "clock" => {
                let wall = Time(parse_duration(subject).unwrap().as_millis() as u64);
                self.world.scheduler.read_wall_clock(wall);
            }
            "wait" => self.world.pass_time(parse_duration(subject).unwrap()),
            "exit" => self.end_tasks(job(), options),
            "gone" => _ = self.lingering.remove(&job()),
            "set" | "weights" | "notifications" | "defaults" | "bank" | "queue" | "limits" => {
                self.world.scheduler.set_policy(self.tables.edit(verb, subject, options))
            }
            "restart-coordinator" => self.world.restart(subject == "snapshot"),
            "nodes" => {
                let model = options.take("model").unwrap_or("H100".to_owned());
                let models: Vec<&str> =
                    model.split(',').cycle().take(options.number("gpus").unwrap_or(0) as usize).collect();
                let (cores, memory) =
                    (options.number("cores").unwrap_or(64), options.take("memory").unwrap_or("512G".into()));
                let labels: Vec<String> = options.take("label").into_iter().collect();
                let sizes: Vec<u64> = options.list("gpu_memory").iter().map(|size| size.parse().unwrap()).collect();
                for _ in 0..subject.parse().unwrap() {
                    let name = self.world.add_node(&models, cores, parse_size(&memory).unwrap());
                    self.node(name.as_str()).hardware.labels = labels.clone();
                    self.node(name.as_str()).give_memory(&sizes);
                }
            }
            "silence" | "hear" => self.node(subject).is_silent = verb == "silence",
            "old-agent" => self.node(subject).hardware.capabilities = Capabilities::empty(),
            "upgrade-agent" => self.node(subject).hardware.capabilities = Capabilities::all(),
            "seize" | "unseize" => {
                let gpu = options.number("gpu").unwrap() as usize;
                let condition = if verb == "seize" { GpuCondition::Foreign } else { GpuCondition::Usable };
                self.node(subject).hardware.gpus.as_mut().unwrap()[gpu].condition = condition;
            }
            "split" => {
                let (gpu, profiles) = (options.number("gpu").unwrap() as usize, options.list("into"));
                self.node(subject).split(gpu, &Vec::from_iter(profiles.iter().map(String::as_str)));
            }
            "break" | "reboot" | "link" | "alarm" => self.act_on_hardware(verb, subject, options),
            _ => self.act_on_serving(verb, subject, options)?,
        }
        Ok(())
    }

    pub fn node(&mut self, name: &str) -> &mut crate::world::Node {
        self.world.nodes.get_mut(&NodeName::try_from(name.to_owned()).unwrap()).unwrap()
    }

    fn dependencies(&self, options: &mut Options) -> JobRequest {
        let keys = ["after", "after_any", "after_failure", "after_start", "after_each"];
        let [after, after_any, after_failure, after_start, after_each] =
            keys.map(|key| options.list(key).iter().map(|name| JobName::Id(self.jobs[name])).collect());
        JobRequest { after, after_any, after_failure, after_start, after_each, ..JobRequest::default() }
    }

    fn submit(&mut self, verb: &str, name: &str, options: &mut Options) -> Result<(), Refusal> {
        let submission = self.dependencies(options).merge(options.submission(verb, name));
        let job = self.world.scheduler.submit(&options.take("user").unwrap_or("ada".to_owned()), submission)?;
        self.jobs.insert(name.to_owned(), job);
        let listing = Listing { after: Some(job), ..Listing::default() };
        self.jobs.extend(view::list_jobs(self.world.scheduler.state(), &listing).map(|each| (name_of(&each), each.id)));
        self.lingering.extend(options.take("lingers").map(|_| job));
        Ok(())
    }

    /// Ends all of a job's tasks, or only those `on` one node, or only the `first`.
    fn end_tasks(&mut self, job: JobId, options: &mut Options) {
        let cause = match options.take("cause").as_deref() {
            None => ExitCause::Exited,
            Some("launch-failed") => ExitCause::LaunchFailed,
            Some("returned") => ExitCause::Returned,
            Some("lost") => ExitCause::Lost,
            Some("time-limit") => ExitCause::TimeLimit,
            Some(other) => panic!("unknown cause {other}"),
        };
        let (code, on) = (options.number("code").unwrap_or(0) as i32, options.take("on"));
        let most = if options.take("first").is_some() { 1 } else { usize::MAX };
        let nodes = self.world.nodes.iter().filter(|(name, _)| on.as_ref().is_none_or(|on| on == name.as_str()));
        let tasks =
            nodes.flat_map(|(name, node)| node.processes.values().map(move |each| (name.clone(), &each.assignment)));
        let tasks: Vec<_> =
            tasks.filter(|(_, each)| each.job == job).map(|(name, each)| (name, each.task)).take(most).collect();
        assert!(!tasks.is_empty(), "job {job} has no task to end");
        tasks.into_iter().for_each(|(name, task)| self.node(name.as_str()).end(task, exit(cause, code)));
    }

    fn changes(&mut self) -> String {
        let (starts, stops) = (std::mem::take(&mut self.world.starts), std::mem::take(&mut self.world.stops));
        let mut changes = Vec::new();
        for job in view::job_views(self.world.scheduler.state(), true) {
            let mut words = vec![name_of(&job), job.state.to_string()];
            words.extend(job.holds.iter().map(ToString::to_string));
            words.extend(job.exit_code.filter(|_| job.state == JobState::Failed).map(|code| code.to_string()));
            for (name, node) in &self.world.nodes {
                let own = node.processes.values().filter(|each| each.assignment.job == job.id);
                let amount: usize = own.map(|each| each.assignment.gpus.len().max(1)).sum();
                words.extend((amount > 0).then(|| format!("{name}:{amount}")));
            }
            let summary = words.join(" ");
            let counts = [('+', &starts), ('-', &stops)]
                .map(|(sign, jobs)| (sign, jobs.iter().filter(|&&id| id == job.id).count()));
            let counts: String =
                counts.iter().filter(|(_, count)| *count > 0).map(|(sign, count)| format!(" {sign}{count}")).collect();
            if self.shown.insert(job.id, summary.clone()).as_ref() != Some(&summary) || !counts.is_empty() {
                changes.push(summary + &counts);
            }
        }
        changes.join(" | ")
    }
}

/// An element of the array `a` is `a1`, `a2` and so on.
fn name_of(job: &JobView) -> String {
    format!("{}{}", job.name, job.element.map(|element| element.index.to_string()).unwrap_or_default())
}

#[test]
fn a_finish_causes_no_more_events_when_more_jobs_are_held() {
    let events_for = |waiting: usize| {
        let mut player = Player::default();
        for line in ["nodes 1 gpus=8", "limits ada max_running_jobs=1", "submit first gpus=1"] {
            player.step(line);
        }
        for _ in 0..waiting {
            player.submit("submit", "later", &mut Options([("gpus", "1")].into())).unwrap();
        }
        player.world.commit();
        player.end_tasks(player.jobs["first"], &mut Options(BTreeMap::new()));
        player.world.settle(|_| false).len()
    };
    assert_eq!(events_for(10_000), events_for(2));
}
