//! Why a job is in its state, with the numbers. Every reason comes from the check that the round itself makes.

use std::collections::BTreeSet;

use neap_protocol::api::{ArrayView, Explanation, Hold, JobView, Reason};
use neap_spec::ids::JobId;
use neap_spec::states::{IdleStage, JobState, Tier};
use neap_spec::text::counted;
use neap_spec::units::{format_duration, format_seconds};

use super::jobs::{job_view, why_never};
use super::reasons::{reason, status, wait_until, with_remedy};
use super::standing::{expected_start, standing};
use super::why_waiting::{over_limit, why_avoided, why_deferred, why_held, why_queued};
use crate::plan::{self, Ledger, Request};
use crate::round::{self, Context, Obstacle, QueueHeads, Wait};
use crate::state::{AfterStop, Job, Phase, SingletonWait, State, Task, TaskPhase, UsageBasis};

pub fn explain_finished(job: &JobView) -> Explanation {
    let message = match job.state {
        JobState::Succeeded if job.message.is_none() => Some("it exited with code 0"),
        JobState::Cancelled if job.message.is_none() => Some("it was cancelled, and `neap events` says by whom"),
        _ => job.message.as_deref(),
    };
    Explanation {
        id: job.id,
        state: job.state,
        reasons: message.map(status).into_iter().collect(),
        standing: None,
        expected_start: None,
    }
}

pub fn explain(state: &State, context: &Context, id: JobId) -> Explanation {
    let job = &state.jobs()[&id];
    let view = job_view(state, id);
    if let Some(array) = view.array.as_ref().filter(|_| !job.is_finished()) {
        return explain_array(state, context, job, array, view.state);
    }
    let never = why_never(state, job);
    let standing =
        (job.phase == Phase::Waiting && never.is_none()).then(|| standing(state, &context.candidates.fair_shares, job));
    let start = standing.as_ref().and_then(|standing| expected_start(state, job, standing));
    let has_image = state.array_or_self(job).spec.program.options.image.is_some();
    let mut reasons = match &job.phase {
        Phase::Gated | Phase::Array => why_gated(state, job),
        Phase::Waiting | Phase::Placed if state.is_restoring() => {
            vec![status("nothing starts until the nodes have said what they did since the restored backup")]
        }
        Phase::Waiting if never.is_some() => {
            never.into_iter().map(|text| with_remedy("hardware", text, "add such nodes, or cancel it")).collect()
        }
        Phase::Waiting if view.state == JobState::Held => why_held(state, &context.holds.reserved_limits, job),
        Phase::Waiting => why_queued(state, &Request::job(state, job)),
        Phase::Placed => vec![why_not_started(state, job)],
        Phase::Started if view.state == JobState::Starting && has_image => {
            vec![status(format!("its nodes are getting its image ready, and `neap logs {id}` shows any pull"))]
        }
        Phase::Started if view.state == JobState::Starting => vec![status("its nodes have been told to start it")],
        Phase::Started if job.is_inference() => why_this_size(state, &context.candidates.heads, job),
        Phase::Started => vec![status(format!("attempt {} has all that it asked for", job.attempt))],
        Phase::Stopping(after_stop) => vec![why_stopping(state, job, after_stop)],
        Phase::Paused => vec![status(format!("`neap resume {id}` puts it at the back of the queue"))],
        Phase::Finished(_) => return explain_finished(&view),
    };
    let is_history = matches!(job.phase, Phase::Waiting | Phase::Placed | Phase::Started);
    if job.pauses_later {
        reasons.push(status(format!("if it is queued again, it is paused instead; `neap resume {id}` undoes that")));
    }
    if job.is_expedited {
        reasons.push(status("once it can start it goes first, as an administrator asked"));
    }
    reasons.extend(why_deferred(state, job));
    reasons.extend(why_idle(state, job));
    reasons.extend(silent_nodes(state, job));
    let message = if is_history { job.message.clone() } else { view.message };
    reasons.extend(message.map(|text| status(if is_history { format!("earlier, {text}") } else { text })));
    Explanation {
        id,
        state: view.state,
        reasons,
        standing,
        expected_start: start.map(|time| state.to_wall_clock(time).rfc3339()),
    }
}

/// Explains an array by its next element to start, if any is left.
fn explain_array(state: &State, context: &Context, job: &Job, array: &ArrayView, shown: JobState) -> Explanation {
    let live = job.elements.iter().map(|elements| &elements.live);
    let next = live
        .flat_map(|live| [&live.waiting, &live.gated, &live.awaiting])
        .flatten()
        .next()
        .map(|&next| explain(state, context, next));
    let mut why = Explanation { id: job.id, state: shown, reasons: Vec::new(), standing: None, expected_start: None };
    match next {
        Some(next) if next.state == shown => why = Explanation { id: job.id, ..next },
        Some(next) => {
            let of_the_next = |each: Reason| Reason {
                message: format!("the next element is {}: {}", next.state, each.message),
                ..each
            };
            why.reasons = next.reasons.into_iter().map(of_the_next).collect();
        }
        None => {}
    }
    if array.waiting < array.size {
        why.reasons.insert(0, status(array.to_string()));
    }
    why
}

fn why_this_size(state: &State, heads: &QueueHeads, job: &Job) -> Vec<Reason> {
    let replicas = counted((job.minimum.len() + job.surplus.len() - job.model.replacing.len()) as u64, "replica");
    let (min, max) = job.replica_range().map_or((0, 0), |range| (range.min, range.max));
    let mut reasons = vec![status(format!("it has room for {replicas}, in a range of {min} to {max}"))];
    for task in state.tasks_of(job).filter(|task| task.is_first() && task.crashes > 0) {
        if let TaskPhase::Planned(launch) = task.phase {
            let wait = wait_until(state, state.launches()[&launch].not_before);
            let (replica, exits) = (state.describe_task(task), counted(task.crashes, "time"));
            reasons.push(reason("backoff", format!("{replica} has exited {exits}, and restarts in {wait}")));
        }
    }
    if job.is_below_minimum() {
        let request = Request::replica(state, job, Tier::Minimum);
        let excesses = Ledger::of_request(state, &request, UsageBasis::HoldingGuaranteed).excesses(&request);
        reasons.extend(excesses.is_empty().then(|| why_queued(state, &request)).into_iter().flatten());
        reasons.extend(excesses.into_iter().map(|excess| over_limit(excess, "a replica")));
    } else if job.is_below_maximum() {
        match round::why_waiting_for_turn(state, heads, job.id) {
            Some(wait) => reasons.push(why_not_its_turn(state, wait)),
            None => reasons.extend(why_not_growing(state, heads, job)),
        }
        let avoided = Request::replica(state, job, Tier::Surplus).avoided;
        reasons.extend(avoided.into_iter().map(|node| why_avoided(state, job, node)));
    }
    if let Some(target) = job.spec.serving.target_concurrency {
        let wanted = counted(job.wanted_replicas(), "replica");
        reasons.push(reason("demand", format!("at {target} requests each, its load needs {wanted}")));
    }
    reasons.extend(why_not_ready(state, job));
    reasons.extend(why_not_replaced(state, job));
    reasons.extend(why_not_spread(state, job));
    reasons
}

fn why_not_its_turn(state: &State, wait: Wait) -> Reason {
    let (message, remedy) = match wait {
        Wait::Turn { holder, until, is_loading: true } => (
            format!("job {holder} is loading in the room that it needs"),
            format!("that model has its turn once it is ready, or gives way in {}", wait_until(state, until)),
        ),
        Wait::Turn { holder, until, .. } => (
            format!("job {holder} has its turn in the room that it needs"),
            format!("that model gives way once it is idle, or in {}", wait_until(state, until)),
        ),
        Wait::Behind(other) => {
            (format!("job {other} has waited longer for the same room"), "its turn comes after that model's".to_owned())
        }
    };
    with_remedy("turn", format!("it has requests waiting, and {message}"), remedy)
}

fn why_not_spread(state: &State, job: &Job) -> Option<Reason> {
    if !job.spec.serving.spread {
        return None;
    }
    if let Some((_, old)) = job.model.replacing.iter().find(|(_, old)| !state.needs_replacing(&state.tasks()[old])) {
        let old = state.describe_task(&state.tasks()[old]);
        return Some(reason("spread", format!("{old} stops once its successor, on an emptier node, is ready")));
    }
    let counts = plan::minimum_by_node(state, job, None).into_iter();
    let (node, count) = counts.max_by_key(|&(_, count)| count).filter(|&(_, count)| count > 1)?;
    let message = format!("{} has {count} replicas of its minimum", state.nodes()[node].name);
    Some(with_remedy("spread", message, "one moves if they are all ready and an emptier node has room to spare"))
}

fn why_not_growing(state: &State, heads: &QueueHeads, job: &Job) -> Vec<Reason> {
    let delay = format_duration(state.policy().scheduling.grow_delay);
    let is_asleep = job.takes_turns() && job.surplus.is_empty() && state.waits_for_turn_since(job).is_none();
    let (code, message, remedy) = match round::next_replica(state, job, &round::waiting_shapes(state, heads)) {
        Ok(_) => return Vec::new(),
        Err(Obstacle::Limits(excesses)) => {
            return excesses.into_iter().map(|excess| over_limit(excess, "another replica")).collect();
        }
        Err(Obstacle::GrowDelay(Some(time))) => {
            let wait = wait_until(state, time);
            ("grow-delay", format!("room must be spare for {delay} (grow_delay); it may grow in {wait}"), None)
        }
        Err(Obstacle::GrowDelay(None)) => {
            ("waiting-for-room", "room for another replica is being freed".to_owned(), None)
        }
        Err(Obstacle::Frozen) => {
            let remedy = "it grows once that job has started, or at once with surplus_while_waiting = \"lend\"";
            ("frozen", "the free room is on nodes that a waiting training job could use".to_owned(), Some(remedy))
        }
        Err(Obstacle::NoRoom) => (
            "hardware",
            match job.span() {
                1 => format!("no node has {} to spare for another", job.spec.shape),
                span => format!("fewer than {span} nodes have {} to spare for another", job.spec.shape),
            },
            Some("it grows when other work ends"),
        ),
    };
    let waking = "a request wakes it at once, on any idle room or on other models' surplus";
    let remedy = remedy
        .into_iter()
        .chain(is_asleep.then_some(waking))
        .map(str::to_owned)
        .reduce(|first, then| format!("{first}; {then}"));
    vec![Reason { remedy, ..reason(code, message) }]
}

fn why_gated(state: &State, job: &Job) -> Vec<Reason> {
    let (whole, mut reasons) = (state.array_or_self(job), Vec::new());
    let own = job.gate.awaits.iter().filter(|_| job.id != whole.id);
    if let [first, others @ ..] = &whole.gate.awaits.iter().chain(own).collect::<Vec<_>>()[..] {
        let shown = state.job_state(&state.jobs()[&first.job]);
        let more = if others.is_empty() { String::new() } else { format!(", and for {} more", others.len()) };
        reasons.push(reason(Hold::Dependency.word(), format!("it waits for {first}, which is {shown}{more}")));
    }
    if let Some(begin) = whole.gate.begin {
        let wait = wait_until(state, state.now() + begin.since(state.wall_time()));
        let message = format!("it begins no sooner than {}, in {wait}", begin.rfc3339());
        let remedy = format!("`neap update {} --unset begin` lets it start sooner", whole.id);
        reasons.push(with_remedy(Hold::BeginTime.word(), message, remedy));
    }
    if let SingletonWait::Behind(other) = whole.gate.singleton {
        let shown = state.job_state(&state.jobs()[&other]);
        let message = format!("it is a singleton, and job {other}, which is {shown}, has the same name");
        reasons.push(with_remedy(Hold::Singleton.word(), message, "it is released once the jobs with its name end"));
    }
    if reasons.is_empty() {
        reasons.push(match whole.spec.array.as_ref().and_then(|array| array.at_once) {
            Some(most) => {
                let message = format!("its array lets {} be queued or running at once", counted(most, "element"));
                with_remedy(Hold::ArrayLimit.word(), message, "its turn comes as earlier ones end")
            }
            None => status("it is about to join the queue"),
        });
    }
    reasons
}

fn why_not_ready(state: &State, job: &Job) -> Option<Reason> {
    let has_problem = |task: &&Task| task.phase == TaskPhase::Running && !task.replica.is_ready;
    let (task, problem) =
        state.replicas_of(job).filter(has_problem).find_map(|task| Some((task, task.replica.problem.as_ref()?)))?;
    Some(reason("readiness", format!("{} is not ready: {problem}", state.describe_task(task))))
}

fn why_not_replaced(state: &State, job: &Job) -> Option<Reason> {
    let leaving = || state.replicas_of(job).filter(|task| state.needs_replacing(task));
    let first = leaving().next()?;
    let count = counted(leaving().count() as u64, "replica");
    let cause = match first {
        _ if state.is_outdated(first) => "of another version",
        Task { replica, .. } if replica.is_sick => "that failed requests",
        _ if state.is_on_drained(first) => "on drained hardware",
        _ => "on nodes that are reserved for others",
    };
    let is_awaited = |task: &&Task| {
        !state.needs_replacing(task) && !state.is_up(task) && (state.is_outdated(first) || state.is_replacement(task))
    };
    let awaited = match (state.replicas_of(job).find(is_awaited), state.trial_of(job)) {
        (Some(task), _) => format!("{} to be ready", state.describe_task(task)),
        (None, Some(task)) => format!("{} to pass its trial on real requests", state.describe_task(task)),
        (None, None) => "room for one more, within its limits".to_owned(),
    };
    Some(reason("replacement", format!("it has {count} {cause} to replace, and waits for {awaited}")))
}

fn why_not_started(state: &State, job: &Job) -> Reason {
    let launch = &state.launches()[&job.placed_by];
    if launch.not_before > state.now() {
        let (attempts, wait) = (counted(job.setbacks, "attempt"), wait_until(state, launch.not_before));
        return reason("backoff", format!("{attempts} in a row were cut short, so the next starts in {wait}"));
    }
    let jobs: BTreeSet<JobId> = state.victims_left(launch).map(|task| task.job).collect();
    let names: Vec<String> = jobs.iter().map(|job| format!("job {job}")).collect();
    let awaited = if names.is_empty() { "other jobs".to_owned() } else { names.join(", ") };
    reason("waiting-for-room", format!("it has its room, and starts once the stopping tasks of {awaited} are gone"))
}

fn why_stopping(state: &State, job: &Job, after_stop: &AfterStop) -> Reason {
    let next = match after_stop {
        AfterStop::Requeue { .. } | AfterStop::Pause if job.spec.timing.run_once => "fails, if its command has started",
        AfterStop::Requeue { .. } => "is queued again",
        AfterStop::Pause => "is paused",
        AfterStop::Finish(_) => "is over",
    };
    let (tasks, grace) = (counted(job.tasks.len() as u64, "task"), format_duration(job.spec.grace));
    let is_draining = state.tasks_of(job).any(|task| task.replica.drain_until.is_some());
    let drain = format!("a drain of {} and ", format_duration(job.spec.serving.drain));
    let drain = if is_draining { &drain } else { "" };
    status(format!("{tasks} must end, within {drain}a grace of {grace}; then it {next}"))
}

fn why_idle(state: &State, job: &Job) -> Option<Reason> {
    let idle = job.idle.as_ref()?;
    let message = format!("its GPUs have done nothing for {}", format_seconds(state.now().since(idle.since.steady)));
    let message = match (idle.stage, job.demotion_at(state.policy().scheduling.demote_idle_after)) {
        (IdleStage::Demoted, _) => format!("{message}, so it can be preempted"),
        (_, Some(at)) => format!("{message}; in {} it can be preempted", wait_until(state, at)),
        (_, None) => message,
    };
    Some(with_remedy("idle", message, "use them, or cancel it"))
}

fn silent_nodes(state: &State, job: &Job) -> Vec<Reason> {
    let nodes = state.tasks_of(job).filter(|task| task.is_occupying()).map(|task| &state.nodes()[task.node]);
    let names: BTreeSet<_> = nodes.filter(|node| !node.online).map(|node| &node.name).collect();
    let wait = format_duration(job.spec.lease.unwrap_or(state.policy().scheduling.node_lost_after));
    let explain = |name| {
        let message = format!("{name} is out of service (see `neap nodes`); {wait} of silence gives up its tasks");
        reason("silent-node", message)
    };
    names.into_iter().map(explain).collect()
}
