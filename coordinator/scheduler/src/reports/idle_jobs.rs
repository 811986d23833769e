//! Reports, warns and demotes the jobs whose GPUs do nothing. Only a fresh reading takes a job a step further.

use std::collections::BTreeSet;
use std::time::Duration;

use neap_spec::ids::JobId;
use neap_spec::states::{IdleStage, Tier};
use neap_spec::units::{Time, format_seconds};

use super::utilisation::MAX_GAP;
use crate::decider::Decider;
use crate::state::{Event, Idleness, Job, Moment, NodeId, Phase, State};

const NOT_IDLE: &str = "its GPUs are no longer seen to be idle";

/// What the latest readings say of all a job's GPUs.
#[derive(Clone, Copy)]
pub enum Activity {
    QuietSince(Time),
    /// One has work, or cannot be read.
    NotIdle,
    /// Those on this node are quiet, and another node's report will decide.
    Unsettled,
}

pub fn review(decider: &mut Decider, id: JobId, activity: Activity, idle_after: Duration) {
    while let Some((idleness, detail)) = next_step(decider.state(), &decider.state().jobs()[&id], activity, idle_after)
    {
        if idleness.is_some_and(|idle| idle.stage == IdleStage::Demoted) {
            let owner = decider.state().jobs()[&id].association().clone();
            decider.record_automatic("idle-demoted", detail.clone(), Some((id, owner)));
        }
        decider.emit(Event::Idled { job: id, idleness, detail });
    }
}

/// Call this when a node stops reporting, since nothing is then known of its GPUs.
pub fn forget_idleness_on(decider: &mut Decider, node: NodeId) {
    for job in BTreeSet::from_iter(decider.state().tasks_on(node).map(|task| task.job)) {
        review(decider, job, Activity::NotIdle, Duration::MAX);
    }
}

fn next_step(state: &State, job: &Job, activity: Activity, idle_after: Duration) -> Option<(Option<Idleness>, String)> {
    let (now, after) = (state.now(), state.policy().scheduling.demote_idle_after);
    let may_demote = job.tier() == Tier::Guaranteed && !after.is_zero();
    let reach = |stage, since| Some(Idleness { since, stage, reached_at: now });
    let idle_for = |since: Time| format!("its GPUs have done nothing for {}", format_seconds(now.since(since)));
    let idle = match (job.idle.as_deref(), activity) {
        _ if job.phase != Phase::Started => return None,
        (None, Activity::QuietSince(steady))
            if now.since(steady) >= idle_after || may_demote && now.since(steady) >= after / 2 =>
        {
            return Some((
                reach(IdleStage::Idle, Moment { steady, wall: state.to_wall_clock(steady) }),
                idle_for(steady),
            ));
        }
        (None, _) | (_, Activity::Unsettled) => return None,
        (Some(_), Activity::NotIdle) => return Some((None, NOT_IDLE.to_owned())),
        (Some(idle), Activity::QuietSince(_)) => idle,
    };
    let (since, lasted) = (idle.since, now.since(idle.since.steady));
    // The steady clock stands still while no coordinator leads, and the job may have worked then.
    if state.wall_time().since(since.wall) > lasted + MAX_GAP {
        return Some((None, NOT_IDLE.to_owned()));
    }
    let fate = if job.spec.timing.run_once {
        "fail"
    } else if job.spec.lease.is_some() {
        "be queued again"
    } else {
        "be paused"
    };
    let threat = format!("it will be stopped and {fate} if another job needs them, until it uses them again");
    match idle.stage {
        IdleStage::Idle if may_demote && lasted >= after / 2 => {
            let (idle, notice) = (idle_for(since.steady), format_seconds(after / 2));
            Some((reach(IdleStage::Warned, since), format!("{idle}; after another {notice}, {threat}")))
        }
        IdleStage::Warned if job.demotion_at(after).is_some_and(|time| time <= now) => {
            Some((reach(IdleStage::Demoted, since), format!("{}; {threat}", idle_for(since.steady))))
        }
        IdleStage::Warned | IdleStage::Demoted if !may_demote => {
            Some((reach(IdleStage::Idle, since), "the policy no longer demotes idle jobs".to_owned()))
        }
        _ => None,
    }
}
