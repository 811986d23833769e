//! Random clusters with idle jobs, even borrowing, budgets, advance reservations and expedited jobs.

use std::time::Duration;

use fastrand::Rng;
use neap_protocol::api::{JobView, ReservationRequest, ReservationView, TaskState};
use neap_protocol::codec;
use neap_scheduler::{Event, Scheduler, State, Victim, view};
use neap_spec::ids::{JobId, NodeName};
use neap_spec::job::JobKind;
use neap_spec::request::JobRequest;
use neap_spec::states::{IdleStage, JobState, Tier};
use neap_spec::units::Time;

use super::fractions::stored_copies_after_a_round;
use super::inputs::{self, USERS, one_in, pick};
use super::{Seen, count};
use crate::world::{Load, World};

pub const SITUATIONS: usize = 7;

pub fn play(seed: u64, seen: &mut Seen) {
    let (mut random, mut world, mut follower) = (Rng::with_seed(seed), World::default(), Scheduler::default());
    (0..random.usize(1..=3)).for_each(|_| inputs::add_node(&mut world, &mut random));
    inputs::set_policy(&mut world, &mut random);
    follower.replay(world.now, &world.commit());
    for step in 0..super::STEPS {
        inputs::make_batch(&mut world, &mut random);
        if world.scheduler.state().policy().scheduling.demote_idle_after.is_zero() {
            extend_policy(&mut world, &mut random);
        }
        act(&mut world, &mut random);
        world.scheduler.record_measurements();
        for event in codec::decode::<Vec<Event>>(&codec::encode(&world.commit())).unwrap() {
            if super::seeds().count() == 1 {
                println!("{} {event:?}", world.now.0);
            }
            let before = matches!(event, Event::Placed { .. }).then(|| follower.clone());
            follower.replay(world.now, std::slice::from_ref(&event));
            before.iter().for_each(|before| check_plan(before.state(), follower.state(), &event, seen));
            count(seen, "evictions", matches!(event, Event::Evicted { .. }));
        }
        world.scheduler.check().expect("the totals differ from a recount");
        for budget in view::budget_views(world.scheduler.state()) {
            // A review may come a second late.
            assert!(budget.spent || budget.used_gpu_hours < budget.gpu_hours + 0.02, "{budget:?} is not spent");
            assert!(!budget.spent || budget.used_gpu_hours >= budget.gpu_hours, "{budget:?} is spent");
            count(seen, "spent budgets", budget.spent);
        }
        for mut copy in stored_copies_after_a_round(&world, &follower, step % 10 == 0) {
            let events = copy.take_changes().events;
            let is_early = events.iter().any(|event| matches!(event, Event::BudgetSpent { is_spent: true, .. }));
            assert!(is_early || events.is_empty(), "a round on a stored state made {events:?}");
            assert!(is_early || copy.state() == world.scheduler.state(), "a stored state differs");
        }
    }
}

fn extend_policy(world: &mut World, random: &mut Rng) {
    let mut policy = world.scheduler.state().policy().clone();
    policy.scheduling.demote_idle_after = Duration::from_secs(pick(random, &[2, 8]));
    policy.scheduling.rebalance_after = Duration::from_millis(pick(random, &[0, 1, 1, 3000]));
    let bank = policy.banks.get_mut(pick(random, &["top", "right"])).unwrap();
    bank.budgets.total_gpu_hours = one_in(random, 3).then(|| pick(random, &[0.05, 0.5]));
    world.scheduler.set_policy(policy);
}

fn act(world: &mut World, random: &mut Rng) {
    let job = random.choice(view::job_views(world.scheduler.state(), false)).map(|job| job.id);
    let name = pick(random, &["a", "b"]);
    match (random.u32(..20), job) {
        (0..5, _) => {
            let request = JobRequest {
                gpus: Some(pick(random, &[1, 1, 2, 4])),
                nodes: one_in(random, 6).then_some(2),
                preemptible: Some(!one_in(random, 3)),
                notify: vec!["all".to_owned()],
                command: Some(vec!["work".into()]),
                ..JobRequest::default()
            };
            let user = if random.bool() { USERS[0] } else { pick(random, &USERS) };
            _ = world.scheduler.submit(user, request);
        }
        (5..12, _) => {
            for job in view::job_views(world.scheduler.state(), false) {
                world.work.entry(job.id).or_insert(Load { utilisation: Some(0), ..Load::default() });
            }
            world.nodes.keys().cloned().collect::<Vec<_>>().iter().for_each(|node| world.report(node));
        }
        (12..15, Some(job)) => {
            _ = world
                .work
                .insert(job, Load { utilisation: pick(random, &[None, Some(0), Some(50)]), ..Load::default() })
        }
        (15, Some(job)) => _ = world.scheduler.expedite(job, !one_in(random, 4)),
        (16, _) if one_in(random, 3) => _ = world.scheduler.remove_reservation(name),
        (17, _) => {
            let (from, maintenance) = (world.now + Duration::from_secs(pick(random, &[0, 10])), one_in(random, 4));
            let request = ReservationRequest {
                nodes: vec![random.choice(world.nodes.keys()).unwrap().to_string()],
                from: Some(from.rfc3339()),
                until: (from + Duration::from_secs(pick(random, &[5, 60]))).rfc3339(),
                users: Vec::from_iter((!maintenance).then(|| pick(random, &USERS).to_owned())),
                maintenance,
                ..ReservationRequest::default()
            };
            _ = world.scheduler.reserve(name, request);
        }
        _ => {}
    }
}

/// The GPUs of the user's placed preemptible training.
fn borrowed(state: &State, user: &str) -> usize {
    let jobs = view::job_views(state, false).into_iter().filter(|job| job.user == user && job.request.preemptible);
    let tasks = jobs.filter(|job| job.array.is_none()).flat_map(|job| view::job_detail(state, job.id).tasks);
    tasks.filter(|task| !matches!(task.state, TaskState::Stopping | TaskState::Ended)).map(|task| task.gpus.len()).sum()
}

fn check_plan(before: &State, after: &State, event: &Event, seen: &mut Seen) {
    let Event::Placed { job, tier, allocations, victims, .. } = event else { return };
    let (job, reservations) = (view::job_view(before, *job), view::reservation_views(before));
    let is_new = matches!(job.state, JobState::Queued | JobState::Held);
    let covering = |node: &NodeName| Vec::from_iter(reservations.iter().filter(|each| each.nodes.contains(node)));
    for reservation in allocations.iter().flat_map(|each| covering(&each.node)) {
        assert!(!(reservation.active && reservation.maintenance), "job {} is placed in maintenance", job.id);
        let is_outsider = is_new && tier.is_guaranteed() && !reservation.users.contains(&job.user);
        assert!(!is_outsider || ends_before(before, &job, reservation), "job {} intrudes on {reservation:?}", job.id);
        count(seen, "plans in a reservation", reservation.active);
    }
    let is_charged = is_new && tier.is_guaranteed() && allocations.iter().any(|each| each.gpus.count() > 0);
    for budget in view::budget_views(before).iter().filter(|budget| budget.spent && is_charged) {
        assert!(!before.policy().is_under(&job.bank, &budget.bank), "job {} starts on a spent budget", job.id);
    }
    count(
        seen,
        "plans for an expedited job",
        view::job_detail(before, job.id).history.iter().any(|each| each.detail.as_deref() == Some("put first")),
    );
    let training =
        victims.iter().filter_map(|victim| if let Victim::Training(job) = victim { Some(*job) } else { None });
    for victim in training.map(|victim: JobId| view::job_detail(before, victim)) {
        let is_demoted = victim.job.idle.as_ref().is_some_and(|idle| idle.stage == IdleStage::Demoted);
        assert!(
            victim.job.kind == JobKind::Training && (victim.job.request.preemptible || is_demoted),
            "{victim:?} is guaranteed"
        );
        count(seen, "demoted victims", is_demoted);
        if *tier == Tier::Preemptible && !is_demoted {
            let mut theirs =
                victim.tasks.iter().filter(|task| task.exit.is_none()).flat_map(|task| covering(&task.node));
            let is_reclaimed = theirs.any(|each| each.active && each.users.contains(&job.user));
            let is_even = borrowed(after, &victim.job.user) >= borrowed(after, &job.user);
            assert!(is_reclaimed || is_even, "job {} takes too much from {}", job.id, victim.job.user);
            count(seen, "rebalancings", !is_reclaimed);
            count(seen, "borrowers that claim a reservation", is_reclaimed);
        }
    }
}

fn ends_before(state: &State, job: &JobView, reservation: &ReservationView) -> bool {
    let limit = job.request.time.as_deref().map(|limit| neap_spec::units::parse_duration(limit).unwrap());
    !reservation.active
        && limit.is_some_and(|limit| Some(state.wall_time() + limit) <= Time::from_rfc3339(&reservation.from))
}
