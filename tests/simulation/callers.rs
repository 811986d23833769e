//! The users of models: an owner who updates them, and callers who send each request once.

use std::rc::Rc;
use std::time::Duration;

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::Request;
use hyper_util::rt::TokioIo;
use model_stand_in::Reading;
use neap_protocol::api::Update;
use neap_scheduler::Scheduler;
use neap_spec::ids::JobId;
use neap_spec::job::JobKind;
use neap_spec::request::{JobRequest, RangeRequest, ServingRequest};
use serde_json::json;
use tokio::io::DuplexStream;
use tokio::task::spawn_local;
use tokio::time::{Instant, sleep, timeout};

use crate::replica::{Flaw, Version};
use crate::replies::{self, Call};
use crate::users::{change, submit_as};
use crate::world::World;

pub const OWNER: &str = "cy";
/// The first has a minimum. The second sleeps when it is not called.
pub const MODELS: [&str; 2] = ["steady", "waking"];
/// Longer than any outage and all the training, so that no reply is excused for having waited too long.
const MAX_WAIT: Duration = Duration::from_secs(3000);
/// Enough for two broken versions in turn to be taken back, if two gateways share the calls.
const MAX_LAST_CALLS: usize = 40;

/// Starts the models, and waits until each has answered.
pub async fn serve_models(world: &Rc<World>) -> Vec<JobId> {
    let mut jobs = Vec::new();
    for name in MODELS.into_iter().filter(|_| !world.gateways.is_empty()) {
        // The nodes need a moment to join.
        sleep(Duration::from_secs(5)).await;
        let is_steady = name == MODELS[0];
        let serving = ServingRequest {
            public: Some(true),
            ready: Some("/health".into()),
            max_wait: Some(format!("{}s", MAX_WAIT.as_secs())),
            unready_limit: Some("10s".into()),
            target_concurrency: (!is_steady).then_some(2),
            cooldown: (!is_steady).then(|| "5s".into()),
            ..Default::default()
        };
        let range = RangeRequest { min_replicas: Some(is_steady.into()), max_replicas: Some(8), ..Default::default() };
        let nodes = (!is_steady && world.chance(0.3)).then_some(2);
        let (kind, gpus, version) = (JobKind::Inference, Some(1), new_version(world, name, None));
        let request = JobRequest { name: Some(name.into()), kind, gpus, nodes, range, serving, ..version };
        jobs.push(submit_as(world, OWNER, name.into(), request).await.unwrap());
        // The gateways need a moment to hear of it.
        sleep(Duration::from_secs(1)).await;
        assert!(call(world, name).await, "a new model does not answer: {name}");
    }
    jobs
}

fn new_version(world: &World, name: &str, flaw: Option<Flaw>) -> JobRequest {
    let versions = &mut world.serving.borrow_mut().versions;
    let version = Version { name: name.into(), number: versions.len(), is_llama: world.chance(0.5), flaw };
    let command = Some(vec![serde_json::to_string(&version).unwrap().as_str().into()]);
    versions.push((version, None));
    JobRequest { command, ..JobRequest::default() }
}

/// Calls and updates the models for this long. It then waits for every reply, and for each model to answer again.
pub async fn work(world: &Rc<World>, jobs: &[JobId], length: Duration) {
    let end = Instant::now() + length;
    let mut calls = Vec::new();
    let calling = async {
        while !jobs.is_empty() && Instant::now() < end {
            let (world_too, name) = (world.clone(), MODELS[usize::from(world.chance(0.3))]);
            calls.push(spawn_local(async move { _ = call(&world_too, name).await }));
            sleep(world.milliseconds(0..=if world.chance(0.1) { 15_000 } else { 2_000 })).await;
        }
    };
    let updating = async {
        while !jobs.is_empty() && Instant::now() < end {
            let at = usize::from(world.chance(0.3));
            sleep(world.milliseconds(0..=50_000)).await;
            update(world, jobs[at], MODELS[at]).await;
        }
    };
    tokio::join!(biased; calling, updating);
    while !calls.iter().all(|call| call.is_finished()) || world.is_troubled() {
        sleep(Duration::from_secs(1)).await;
    }
    for name in &MODELS[..jobs.len()] {
        let mut tries = 0;
        while !call(world, name).await {
            tries += 1;
            assert!(tries < MAX_LAST_CALLS, "a broken version stays: {name}");
            sleep(Duration::from_secs(10)).await;
        }
    }
}

async fn update(world: &World, job: JobId, name: &str) {
    let flaw = world.chance(0.4).then(|| [Flaw::Dies, Flaw::FailsClients, Flaw::Errs, Flaw::Hangs][world.index(4)]);
    let (request, number) = (new_version(world, name, flaw), world.serving.borrow().versions.len() - 1);
    let (update, key) = (Update { below_minimum: true, ..request.into() }, format!("update-{number}"));
    world.note("model updated", format_args!("{name} to version {number}, {flaw:?}"));
    let apply = move |scheduler: &mut Scheduler| {
        scheduler.once(OWNER, &key, 0, |scheduler| scheduler.update(job, &update).map(|()| job))
    };
    change(world, apply).await.unwrap();
    world.serving.borrow_mut().versions[number].1 = Some(Instant::now());
}

/// Returns whether the reply was whole.
async fn call(world: &Rc<World>, name: &str) -> bool {
    let id = format!("call-{}", world.number(0..=u64::MAX));
    let mut request = json!({"model": name, "user": id, "max_tokens": world.number(1..=60)});
    let path = if world.chance(0.7) {
        request["messages"] = json!([{"role": "user", "content": id}]);
        "/v1/chat/completions"
    } else {
        request["prompt"] = json!(id);
        "/v1/completions"
    };
    if world.chance(0.7) {
        request["stream"] = json!(true);
        request["stream_options"] = json!({"include_usage": world.chance(0.7)});
    }
    let gateway = &world.gateways[world.index(world.gateways.len())];
    let (starts, began, (near, far)) = (gateway.starts.get(), Instant::now(), tokio::io::duplex(16 << 10));
    let _ = gateway.listener.borrow().as_ref().unwrap().send(far);
    world.note("call", format_args!("{request} to {}", gateway.name));
    let mut body = Vec::new();
    let status = timeout(2 * MAX_WAIT, post(near, path, request.to_string(), &mut body)).await;
    let status = status.unwrap_or_else(|_| panic!("a reply never ends: {id}"));
    let has_lost_gateway = gateway.starts.get() != starts || !gateway.service.is_running();
    // The last replica needs a moment to see that the request has left.
    sleep(Duration::from_millis(1)).await;
    let reading = Reading::of(&String::from_utf8_lossy(&body));
    replies::check(world, &Call { id, request, began, status, reading, has_lost_gateway })
}

/// Returns the status, if the body came to its proper end.
async fn post(stream: DuplexStream, path: &str, json: String, body: &mut Vec<u8>) -> Option<u16> {
    let (mut sender, driver) = hyper::client::conn::http1::handshake(TokioIo::new(stream)).await.ok()?;
    spawn_local(async { drop(driver.await) });
    let request = Request::post(path).header("host", "gateway").body(Full::new(Bytes::from(json))).unwrap();
    let mut reply = sender.send_request(request).await.ok()?;
    while let Some(frame) = reply.frame().await {
        body.extend(frame.ok()?.data_ref().into_iter().flatten());
    }
    Some(reply.status().as_u16())
}
