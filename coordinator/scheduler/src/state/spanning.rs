//! Replicas that span nodes.
//!
//! Such a replica is a task on each node. Its first task stands for it: in [`Job::minimum`] and [`Job::surplus`], in
//! events about the whole replica, and in routes. Its tasks share a number, a version, a tier and a drain, and either
//! all are promised or none is. So only code that counts room has to ask for the others.
//!
//! [`Job::minimum`]: super::Job::minimum
//! [`Job::surplus`]: super::Job::surplus

use neap_spec::ids::TaskId;

use super::{NodeId, State, Task};

impl Task {
    /// The task that stands for this one's replica.
    pub fn first(&self) -> TaskId {
        self.replica.ranks.first().copied().unwrap_or(self.id)
    }

    /// It is true of every task of training, and of a replica on one node.
    pub fn is_first(&self) -> bool {
        self.first() == self.id
    }

    /// The task's rank in its replica, if that spans nodes.
    pub fn rank_in_replica(&self) -> Option<u32> {
        self.replica.ranks.iter().position(|&each| each == self.id).map(|rank| rank as u32)
    }
}

impl State {
    /// The tasks of this task's replica that have not ended, in order of rank.
    pub(crate) fn parts<'a>(&'a self, task: &'a Task) -> impl Iterator<Item = &'a Task> + Clone {
        let ranks = task.replica.ranks.iter().filter_map(|each| self.tasks().get(each));
        let alone = task.replica.ranks.is_empty().then_some(task);
        ranks.chain(alone).filter(|part| part.stage().is_some())
    }

    pub(crate) fn part_ids(&self, task: TaskId) -> Vec<TaskId> {
        self.tasks().get(&task).into_iter().flat_map(|task| self.parts(task)).map(|part| part.id).collect()
    }

    pub(crate) fn nodes_of_replica<'a>(&'a self, task: &'a Task) -> impl Iterator<Item = NodeId> + Clone {
        self.parts(task).map(|part| part.node)
    }

    pub(crate) fn is_all_online(&self, task: &Task) -> bool {
        self.nodes_of_replica(task).all(|node| self.nodes()[node].online)
    }

    pub(crate) fn is_all_in_service(&self, task: &Task) -> bool {
        self.parts(task).all(|part| self.is_in_service(part))
    }
}
