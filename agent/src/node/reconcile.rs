//! Computes the actions that make the node's tasks match a list of commands. It is pure, and a repeated list starts
//! nothing twice.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use neap_protocol::wire::{Assignment, Command, Commands, Health, Role, TaskStatus, Uptime};
use neap_spec::exit::{Exit, ExitCause, StopReason};
use neap_spec::ids::{JobId, TaskId};
use neap_spec::program::Program;

#[derive(Clone, Debug, PartialEq)]
pub struct KnownTask {
    pub status: TaskStatus,
    /// `job` and `is_replica` are set only while the task is live.
    pub job: Option<JobId>,
    pub is_replica: bool,
    pub health: Option<Health>,
    /// It was started with no digest, and has been given none since.
    pub lacks_digest: bool,
    pub found_digest: Option<String>,
}

impl KnownTask {
    pub fn live(status: TaskStatus, assignment: &Assignment) -> Self {
        Self {
            status,
            job: Some(assignment.job),
            is_replica: matches!(assignment.role, Role::Replica { .. }),
            health: None,
            lacks_digest: assignment.image_digest.is_none(),
            found_digest: None,
        }
    }

    pub fn ended(exit: Exit) -> Self {
        let status = TaskStatus::Ended(exit);
        Self { status, job: None, is_replica: false, health: None, lacks_digest: false, found_digest: None }
    }
}

#[derive(Debug, PartialEq)]
pub enum Action<'a> {
    Start(&'a Assignment, &'a Program),
    /// Stops a task, with the coordinator's grace and reason, or else with the task's own grace.
    Stop(TaskId, Option<(Duration, StopReason)>),
    /// Renews a task's lease, if it has one.
    Renew(TaskId, Uptime),
    /// Sets a task's time limit, which may have changed.
    Limit(TaskId, Duration),
    /// Gives a task the digest that it waits for.
    PinImage(TaskId, &'a str),
    /// Records an exit for a task that this node does not have.
    RecordExit(TaskId, Exit),
    /// Deletes the records of a task whose exit the coordinator has stored.
    Forget(TaskId),
}

pub fn actions<'a>(list: &'a Commands, known: &BTreeMap<TaskId, KnownTask>) -> Vec<Action<'a>> {
    let is_live = |task| known.get(&task).is_some_and(|known| known.status.is_live());
    let renewal = |task| is_live(task).then_some(Action::Renew(task, list.heard.at));
    let mut listed = BTreeSet::new();
    let mut actions = Vec::new();
    for command in &list.commands {
        let assignments = match command {
            Command::Start(assignment) => std::slice::from_ref(&**assignment),
            Command::Resize { replicas, .. } => replicas,
            &Command::Preempt { task, grace, reason } => {
                listed.insert(task);
                if is_live(task) {
                    actions.push(Action::Stop(task, Some((grace, reason))));
                    actions.extend(renewal(task).filter(|_| reason != StopReason::WrittenOff));
                } else if !known.contains_key(&task) {
                    let exit = Exit::without_code(ExitCause::Stopped, "stopped before it started");
                    actions.push(Action::RecordExit(task, exit));
                }
                continue;
            }
        };
        for assignment in assignments.iter().filter(|each| listed.insert(each.task)) {
            if let Some(task) = known.get(&assignment.task) {
                // This does not wait for the task's own lookup to end, since no other list may follow.
                let digest = assignment.image_digest.as_deref().filter(|_| task.lacks_digest);
                actions.extend(digest.map(|digest| Action::PinImage(assignment.task, digest)));
                actions.extend(assignment.lease.and(renewal(assignment.task)));
                let limit = assignment.time_limit.filter(|_| is_live(assignment.task));
                actions.extend(limit.map(|limit| Action::Limit(assignment.task, limit)));
            } else if assignment.has_run {
                let exit = Exit::without_code(ExitCause::Lost, "the agent has no record of it");
                actions.push(Action::RecordExit(assignment.task, exit));
            } else if let Some((_, program)) = list.programs.iter().find(|(job, _)| *job == assignment.job) {
                actions.push(Action::Start(assignment, program));
            }
        }
    }
    // Only a restored journal omits a live task. Training is left to finish; a replica never would, so it is stopped.
    for (&task, known) in known.iter().filter(|(task, _)| !listed.contains(task)) {
        if !known.status.is_live() {
            actions.push(Action::Forget(task));
        } else if known.is_replica {
            actions.push(Action::Stop(task, None));
        } else {
            actions.extend(renewal(task));
        }
    }
    actions
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE: Duration = Duration::from_secs(3);

    fn replica(task: u64, has_run: bool) -> Assignment {
        Assignment {
            task: TaskId(task),
            job: JobId(1),
            attempt: 1,
            role: Role::Replica { replica: 0, port: 1, spare_ports: None, part: None },
            gpus: Vec::new(),
            gpu_memory: None,
            cores: 1,
            borrows_cores: false,
            memory: 0,
            grace: GRACE,
            time_limit: None,
            has_run,
            lease: None,
            probe: None,
            user: "ada".into(),
            name: None,
            element: None,
            outline: None,
            image_digest: None,
        }
    }

    fn list(commands: Vec<Command>) -> Commands {
        Commands { commands, programs: vec![(JobId(1), Default::default())], ..Commands::default() }
    }

    fn running(is_replica: bool) -> KnownTask {
        KnownTask { is_replica, ..KnownTask::live(TaskStatus::Running, &replica(0, true)) }
    }

    fn ended() -> KnownTask {
        let exit = Exit::with_code(ExitCause::Exited, 0);
        KnownTask::ended(exit)
    }

    #[test]
    fn only_a_task_that_has_never_been_here_is_started() {
        let replicas = vec![replica(1, false), replica(2, false), replica(3, false), replica(4, true)];
        let list = list(vec![Command::Resize { job: JobId(1), replicas }]);
        let known = BTreeMap::from([(TaskId(1), running(true)), (TaskId(2), ended())]);
        let [Action::Start(started, _), Action::RecordExit(TaskId(4), exit)] = &actions(&list, &known)[..] else {
            panic!("{:?}", actions(&list, &known));
        };
        assert_eq!((started.task, exit.cause), (TaskId(3), ExitCause::Lost));
    }

    #[test]
    fn a_digest_that_another_node_found_first_is_passed_on_once() {
        let pinned = Assignment { image_digest: Some("sha256:1".into()), ..replica(1, false) };
        let known =
            |started_as: &Assignment| BTreeMap::from([(TaskId(1), KnownTask::live(TaskStatus::Launching, started_as))]);
        let list = list(vec![Command::Resize { job: JobId(1), replicas: vec![pinned.clone()] }]);
        assert_eq!(actions(&list, &known(&replica(1, false))), [Action::PinImage(TaskId(1), "sha256:1")]);
        assert_eq!(actions(&list, &known(&pinned)), []);
    }

    #[test]
    fn a_stop_that_arrives_before_its_start_records_an_exit() {
        let list = list(vec![Command::Preempt { task: TaskId(1), reason: StopReason::Cancelled, grace: GRACE }]);
        assert!(matches!(actions(&list, &BTreeMap::new())[..], [Action::RecordExit(TaskId(1), _)]));
        assert_eq!(actions(&list, &BTreeMap::from([(TaskId(1), ended())])), []);
    }

    #[test]
    fn an_unlisted_task_is_stopped_if_a_replica_kept_if_training_and_forgotten_if_ended() {
        let known = BTreeMap::from([(TaskId(1), running(true)), (TaskId(2), ended()), (TaskId(3), running(false))]);
        assert_eq!(
            actions(&list(Vec::new()), &known),
            [Action::Stop(TaskId(1), None), Action::Forget(TaskId(2)), Action::Renew(TaskId(3), Uptime(0))]
        );
    }
}
