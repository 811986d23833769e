//! Recounts every total and index from the jobs and tasks alone, without the bookkeeping that maintains them.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Debug;

use neap_policy::Limit;
use neap_spec::ids::{JobId, TaskId};
use neap_spec::job::Association;
use neap_spec::states::Tier;

use crate::round::{self, Context, LimitReservations, QueueHeads};
use crate::state::{
    Account, AfterStop, Index, Job, LimitUsage, LiveElements, Nodes, Phase, Resources, Sharer, Sharers, Stage, State,
    Task, TaskPhase, UsageBasis,
};

type Checked = Result<(), String>;

/// Compares every total, index and cache with a recount. It visits everything, so it is for tests. Call it after a
/// round.
pub fn check_all(state: &State, context: &Context) -> Checked {
    let live: Vec<&Task> = state.tasks().values().filter(|task| task.stage().is_some()).collect();
    check_nodes(state, &live)?;
    state.jobs().values().try_for_each(|job| check_job(state, job, &live))?;
    check_accounts(state, &live)?;
    check_launches(state, &live)?;
    same("the index of jobs", state.index(), &recount_index(state))?;
    let (mut reserved_limits, mut heads) = (LimitReservations::default(), QueueHeads::default());
    state.accounts().keys().for_each(|association| drop(reserved_limits.update(state, association)));
    same("the reserved limits", &context.holds.reserved_limits, &reserved_limits)?;
    for association in state.accounts().keys() {
        let review = round::review_association(state, association, &reserved_limits, &mut BTreeMap::new());
        heads.set(association, review.heads);
    }
    same("the queue heads", &context.candidates.heads, &heads)?;
    let are_current =
        heads.by_demand().all(|(demand, positions)| context.candidates.ranks.matches_heads(demand, positions));
    same("whether the rank cache has the heads", &are_current, &true)
}

fn check_nodes(state: &State, live: &[&Task]) -> Checked {
    for id in state.nodes().ids() {
        let node = &state.nodes()[id];
        let here = || live.iter().copied().filter(move |task| task.node == id);
        same("a node's tasks", &node.tasks, &here().map(|task| task.id).collect())?;
        same("a node's occupied room", &node.occupied, &sum(here().filter(|task| task.is_occupying()))?)?;
        sum(here().filter(|task| task.is_promised()))?;
        let sharer = |task: &Task| {
            let (gpu, owner) = (task.resources.slots(), state.spec(task.job).shape.share()?.1.clone());
            Some((task.id, Sharer { gpu, owner, is_promised: task.is_promised(), is_occupying: task.is_occupying() }))
        };
        let sharers =
            Sharers { rule: state.policy().scheduling.gpu_sharing, by_task: here().filter_map(sharer).collect() };
        same("a node's shares", &node.sharers, &sharers)?;
        for tier in Tier::ALL {
            let promised = sum(here().filter(|task| task.is_promised() && task.effective_tier() == tier))?;
            same("a node's promised room", &node.promised[tier as usize], &promised)?;
        }
    }
    same("the index of nodes", state.nodes(), &Nodes::with_indexes(state.nodes().all().to_vec()))
}

fn check_job(state: &State, job: &Job, live: &[&Task]) -> Checked {
    let own = || live.iter().filter(|task| task.job == job.id);
    let promised = |tier| own().filter(move |task| task.is_promised() && task.tier == tier).map(|task| task.first());
    same("a job's tasks", &job.tasks, &own().map(|task| task.id).collect())?;
    same("a job's surplus", &job.surplus, &promised(Tier::Surplus).collect())?;
    same("a job's minimum", &job.minimum, &promised(Tier::Minimum).collect())?;
    let are_demoted_alike = own().all(|task| !task.is_promised() || task.is_demoted == job.is_demoted());
    same("whether a job and its tasks are demoted alike", &are_demoted_alike, &true)?;
    let vacant = (0..job.starts.len() as u32).filter(|&index| own().all(|task| task.index != index));
    same("a job's vacant indices", &job.vacant, &vacant.collect())?;
    let firsts = own().filter(|task| task.is_first() && (task.is_promised() || job.span() == 1));
    let indices: Vec<u32> = firsts.map(|task| task.index).collect();
    same("a job's indices", &indices.len(), &BTreeSet::from_iter(&indices).len())?;
    own().filter(|_| job.span() > 1).try_for_each(|task| check_parts(state, job, task))?;
    let is_promised = |task| job.minimum.contains(task) || job.surplus.contains(task);
    let are_paired = job.model.replacing.iter().all(|(new, old)| is_promised(new) && is_promised(old));
    same("whether both replicas of each replacement are promised", &are_paired, &true)?;
    if let Some(elements) = &job.elements {
        let mut live = LiveElements::default();
        for each in state.elements_of(job).filter(|each| !each.is_finished()) {
            live.set_for(&each.phase, !each.gate.is_clear()).map(|set| set.insert(each.id));
            live.unstarted += u64::from(!each.has_started());
        }
        same("an array's live elements", &elements.live, &live)?;
        let counted = live.all().count() + elements.succeeded as usize + elements.unsuccessful.len();
        same("an array's size", &Some(counted as u32), &job.spec.array.as_ref().map(|each| each.indices.count()))?;
    }
    let is_live = |each: JobId| state.jobs().get(&each).is_some_and(|awaited| !awaited.is_finished());
    same("whether what it awaits is unfinished", &(job.is_finished() || job.gate.awaited_jobs().all(is_live)), &true)?;
    let suits_phase = match job.stage() {
        None => job.tasks.is_empty(),
        Some(Stage::Stopping) => !job.tasks.is_empty() && own().all(|task| !task.is_promised()),
        Some(Stage::Planned) => own().all(|task| !task.is_occupying()),
        Some(Stage::Started) => job.is_inference() || !job.tasks.is_empty(),
    };
    same(&format!("whether job {}'s tasks suit its phase", job.id), &suits_phase, &true)
}

/// Checks that the tasks of a replica that spans nodes are on different ones, and keep in step.
fn check_parts(state: &State, job: &Job, task: &Task) -> Checked {
    let shared = |task: &Task| (task.index, task.tier, task.stage(), task.replica.version, task.replica.drain_until);
    state.parts(task).try_for_each(|part| same("a replica's tasks", &shared(part), &shared(task)))?;
    let nodes: BTreeSet<_> = state.nodes_of_replica(task).collect();
    let is_whole = !task.is_promised() && task.replica.drain_until.is_none() || nodes.len() == job.span() as usize;
    same("whether a replica has all its nodes", &is_whole, &true)
}

fn check_accounts(state: &State, live: &[&Task]) -> Checked {
    let mut quota_used: BTreeMap<String, u64> = BTreeMap::new();
    for (association, account) in state.accounts() {
        let recounted = recount_account(state, association, live);
        same("an account", account, &recounted)?;
        let missing: u64 =
            state.jobs().values().filter(|job| job.association() == association).map(|job| job.missing_gpus()).sum();
        for bank in state.policy().lineage(&association.bank) {
            *quota_used.entry(bank.to_owned()).or_default() +=
                recounted[UsageBasis::HoldingGuaranteed].used(Limit::Gpus) + missing;
        }
    }
    quota_used.retain(|_, gpus| *gpus > 0);
    same("the banks' usage", state.quota_usage(), &quota_used)
}

fn recount_account(state: &State, association: &Association, live: &[&Task]) -> Account {
    let jobs = || state.jobs().values().filter(|job| job.association() == association);
    let tasks = || live.iter().filter(|task| state.jobs()[&task.job].association() == association);
    let totals = UsageBasis::ALL.map(|total| {
        let counts = |tier, stage: Option<Stage>| stage.is_some_and(|stage| total.counts(tier, stage));
        let jobs = jobs().filter(|job| counts(job.demand().tier, job.stage())).count() as u64;
        let mut usage = LimitUsage { jobs, ..LimitUsage::default() };
        for task in tasks().filter(|task| counts(task.tier, task.stage())) {
            let shape = &state.jobs()[&task.job].spec.shape;
            *usage.tasks_by_job_and_node.entry((task.job, task.node)).or_default() += 1;
            let size = if shape.exclusive { task.size() } else { shape.into() };
            usage.sums.iter_mut().zip(Limit::ALL).for_each(|(sum, limit)| *sum += limit.per_task(size));
        }
        usage
    });
    let mut account = Account {
        active_jobs: jobs().filter(|job| !job.is_finished() && job.elements.is_none()).count() as u64,
        totals,
        borrowed_gpus: tasks()
            .filter(|task| task.is_promised() && task.tier == Tier::Preemptible)
            .map(|task| task.size().gpus.0)
            .sum(),
        stopping_tasks: tasks().filter(|task| !task.is_promised()).count() as u64,
        gpus_by_tier: Tier::ALL.map(|tier| {
            let own = tasks().filter(|task| task.is_occupying() && task.tier == tier);
            own.map(|task| task.gpus_held().0).sum()
        }),
        usage: state.accounts()[association].usage.clone(),
        placed: jobs().filter(|job| job.stage().is_some()).map(|job| job.id).collect(),
        with_surplus: jobs().filter(|job| !job.surplus.is_empty()).map(|job| job.id).collect(),
        ..Account::default()
    };
    let waiting = || jobs().filter(|job| job.phase == Phase::Waiting);
    waiting().for_each(|job| account.set_waiting(&job.demand(), job.subclass(), job.queue_position(), true));
    for job in waiting().filter(|job| state.is_held(job)) {
        account.classes.entry(job.demand()).and_modify(|class| class.hold_one(job.subclass(), job.queue_position()));
    }
    account
}

fn check_launches(state: &State, live: &[&Task]) -> Checked {
    let listed = state.launches().iter().flat_map(|(&id, launch)| launch.tasks.iter().map(move |&task| (task, id)));
    let planned = live.iter().filter_map(|task| match task.phase {
        TaskPhase::Planned(launch) => Some((task.id, launch)),
        _ => None,
    });
    same("the launches' tasks", &listed.collect::<BTreeMap<TaskId, _>>(), &planned.collect())?;
    let all_placed = state.launches().values().all(|launch| state.jobs()[&launch.job].is_placed());
    same("whether every launch's job is placed", &all_placed, &true)
}

fn recount_index(state: &State) -> Index {
    let jobs = |is_member: fn(&Job) -> bool| state.jobs().values().filter(move |job| is_member(job));
    let ids = |is_member| jobs(is_member).map(|job| job.id).collect::<BTreeSet<JobId>>();
    Index {
        unfinished: ids(|job| !job.is_finished()),
        finished: state.jobs().values().filter_map(|job| job.finish_order()).collect(),
        by_name: (jobs(|job| !job.is_finished() && job.is_inference()))
            .map(|job| (job.spec.name.to_string(), job.id))
            .collect(),
        preemptible: (jobs(|job| job.is_placed() && job.is_preemptible())).map(|job| (job.placed_by, job.id)).collect(),
        requeueing: ids(|job| job.is_training() && matches!(job.phase, Phase::Stopping(AfterStop::Requeue { .. }))),
        below_minimum: ids(Job::is_below_minimum),
        below_maximum: ids(Job::is_below_maximum),
        with_surplus: ids(|job| !job.surplus.is_empty()),
        time_limits: state.jobs().values().filter_map(|job| Some((job.deadline()?, job.id))).collect(),
        draining: state.tasks().values().filter_map(|task| Some((task.replica.drain_until?, task.first()))).collect(),
        awaited: (jobs(|job| !job.is_finished()))
            .flat_map(|job| job.gate.awaited_jobs().map(|awaited| (awaited, job.id)))
            .collect(),
        begins: jobs(|job| !job.is_finished()).filter_map(|job| Some((job.gate.begin?, job.id))).collect(),
        idle: ids(|job| job.idle.is_some()),
        expedited: ids(|job| job.is_expedited),
        gates_due: ids(Job::is_gate_due),
        waiting: jobs(|job| job.phase == Phase::Waiting).map(|job| job.association().clone()).collect(),
    }
}

fn sum<'a>(mut tasks: impl Iterator<Item = &'a Task>) -> Result<Resources, String> {
    tasks.try_fold(Resources::default(), |sum, task| match sum.leaves_gpus_for(&task.resources) {
        false => Err(format!("task {} has a GPU, or a part of one, that another has too", task.id)),
        true => Ok(sum + task.resources),
    })
}

fn same<T: PartialEq + Debug>(what: &str, kept: &T, recounted: &T) -> Checked {
    if kept == recounted { Ok(()) } else { Err(format!("{what}: kept {kept:?}, recounted {recounted:?}")) }
}
