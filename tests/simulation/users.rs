//! Simulated users, with a client that repeats each request until a coordinator answers it.

use std::rc::Rc;
use std::time::Duration;

use neap_coordinator::{Failure, Handle};
use neap_policy::Policy;
use neap_scheduler::{Refusal, Scheduler};
use neap_spec::ids::JobId;
use neap_spec::job::JobKind;
use neap_spec::request::{JobRequest, RangeRequest};
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use crate::callers::{MODELS, OWNER};
use crate::machine::GPU_MEMORY;
use crate::world::World;

pub const USERS: [&str; 2] = ["ada", "bo"];
pub const MAX_RUNNING_JOBS: usize = 3;
pub const MAX_GPUS: usize = 5;

pub async fn set_policy(world: &World) {
    let text = format!(
        "[scheduling]\ngrow_delay = '1s'\nnode_lost_after = '12s'\nreserve_after = '3s'\n\
         [priority]\noverdue_after = '30s'\n[[queue]]\nname = 'urgent'\npriority = 2\n\
         [defaults]\nmax_running_jobs = {MAX_RUNNING_JOBS}\nmax_gpus = {MAX_GPUS}\n\
         [[association]]\nuser = '{OWNER}'\nmax_gpus = 'unlimited'\n"
    );
    let policy = Policy::parse(&text).unwrap();
    let apply = move |scheduler: &mut Scheduler| {
        scheduler.set_policy(policy.clone());
        Ok(())
    };
    change(world, apply).await.unwrap();
}

pub async fn work(world: &Rc<World>, length: Duration) {
    let end = Instant::now() + length;
    for number in 0.. {
        sleep(world.milliseconds(0..=if world.chance(0.3) { 3 } else { 8_000 })).await;
        if Instant::now() >= end {
            return;
        }
        let shared = world.clone();
        world.history.borrow_mut().requests_open += 1;
        spawn_local(async move {
            act(&shared, format!("request-{number}")).await;
            shared.history.borrow_mut().requests_open -= 1;
        });
    }
}

async fn act(world: &World, key: String) {
    let is_own = |(name, job): (&String, &JobId)| (!MODELS.contains(&&**name)).then_some(*job);
    let accepted: Vec<JobId> = world.history.borrow().accepted.iter().filter_map(is_own).collect();
    if accepted.is_empty() || world.chance(0.85) {
        return submit(world, key).await;
    }
    let (job, is_pause) = (accepted[world.index(accepted.len())], world.chance(0.5));
    let control = async |key: String, act: fn(&mut Scheduler, JobId) -> Result<(), Refusal>| {
        let on_job = move |scheduler: &mut Scheduler| {
            act(scheduler, scheduler.state().find_job(&job.to_string())?).map(|()| job)
        };
        world.note("job controlled", format_args!("{key} on job {job}"));
        change(world, move |scheduler| scheduler.once("ada", &key, 0, on_job)).await
    };
    if is_pause {
        world.history.borrow_mut().paused.insert(job);
        let _ = control(format!("{key}-pause"), Scheduler::pause).await;
        sleep(world.milliseconds(0..=5_000)).await;
        let _ = control(format!("{key}-resume"), Scheduler::resume).await;
    } else {
        world.history.borrow_mut().cancelled.insert(job);
        let _ = control(format!("{key}-cancel"), Scheduler::cancel).await;
    }
}

async fn submit(world: &World, name: String) {
    let (user, gpus) = (USERS[world.index(USERS.len())], Some(world.number(1..=2) as u32));
    let grace = Some(format!("{}s", world.number(1..=8)));
    let gpu_memory_bytes = (gpus == Some(1) && world.chance(0.6)).then(|| GPU_MEMORY / 8 * world.number(1..=5));
    let common = JobRequest {
        name: Some(name.clone()),
        gpus,
        gpu_memory_bytes,
        grace,
        command: Some(vec!["work".into()]),
        ..JobRequest::default()
    };
    // Further minimums could leave no GPU for the models that are called.
    let submission = if world.chance(0.15) && world.gateways.is_empty() {
        let (min_replicas, max_replicas) = (Some(world.number(0..=1) as u32), Some(world.number(1..=4) as u32));
        JobRequest {
            kind: JobKind::Inference,
            range: RangeRequest { min_replicas, max_replicas, ..Default::default() },
            ..common
        }
    } else {
        let nodes = Some(1 + u32::from(world.chance(0.2)));
        let (time, queue) =
            (world.chance(0.2).then(|| "1h".to_owned()), world.chance(0.2).then(|| "urgent".to_owned()));
        JobRequest {
            nodes,
            time,
            queue,
            preemptible: Some(world.chance(0.25)),
            requeue: Some(world.chance(0.4)),
            ..common
        }
    };
    let _ = submit_as(world, user, name, submission).await;
}

/// Submits guaranteed training without GPUs or a time limit.
pub async fn submit_plain(world: &World, user: &'static str, name: String, cores: u32) -> JobId {
    let (cores, command) = (Some(cores), Some(vec!["work".into()]));
    let submission = JobRequest { name: Some(name.clone()), cores, command, ..JobRequest::default() };
    submit_as(world, user, name, submission).await.unwrap()
}

pub async fn submit_as(
    world: &World,
    user: &'static str,
    name: String,
    submission: JobRequest,
) -> Result<JobId, Refusal> {
    let key = name.clone();
    let submit = move |scheduler: &mut Scheduler| {
        scheduler.once(user, &key, 0, |scheduler| scheduler.submit(user, submission.clone()))
    };
    let job = change(world, submit).await?;
    world.note("job accepted", format_args!("{name} is job {job}"));
    world.history.borrow_mut().accepted.insert(name, job);
    Ok(job)
}

pub async fn change<T: Send + 'static>(
    world: &World,
    act: impl Fn(&mut Scheduler) -> Result<T, Refusal> + Clone + Send + 'static,
) -> Result<T, Refusal> {
    ask_leader(world, async |handle| {
        let act = act.clone();
        handle.change(move |scheduler, _| act(scheduler), |_, acted| Ok(acted)).await
    })
    .await
}

pub async fn ask_leader<T>(world: &World, ask: impl AsyncFn(Handle) -> Result<T, Failure>) -> Result<T, Refusal> {
    loop {
        let handle = world.coordinators[world.index(world.coordinators.len())].handle.borrow().clone().unwrap();
        let answer = timeout(Duration::from_secs(3), ask(handle)).await;
        let is_reply_lost = world.chance(3.0 * world.fault_rate.get());
        match answer {
            Ok(Ok(answer)) if !is_reply_lost => return Ok(answer),
            Ok(Err(Failure::Refused(refusal))) if !is_reply_lost => return Err(refusal),
            Ok(Ok(_)) => world.note("request repeated", "its reply was lost"),
            _ => {}
        }
        sleep(world.milliseconds(100..=1_000)).await;
    }
}
