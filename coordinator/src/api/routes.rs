//! The table of all routes, each with its permission. The router and the OpenAPI file are both built from it.

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::Method;
use axum::middleware::{from_fn, from_fn_with_state, map_response};
use axum::routing::{MethodRouter, on};

use super::access::Permission::{self, Administrator, Authenticated, Control, Owner, Public};
use super::access::Target::{JobInForm, JobInPath, TaskInPath};
use super::openapi::{self, Operation, Signature};
use super::{
    Api, access, cluster, control, dashboard, dlworkspace, error, events, jobs, listing, login_nodes, members, metrics,
    middleware, names, output, overview, policy, relay, reservations, sessions, signals, steps, stream, submissions,
    tokens,
};

pub(super) fn table() -> Vec<Route> {
    let [get, post, put, patch, delete] = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
    vec![
        route(&get, "/", Public, dashboard::index, "the dashboard"),
        route(&get, "/dashboard/{file}", Public, dashboard::file, "a file of the dashboard"),
        route(&get, "/openapi.json", Public, openapi::show, "this description"),
        route(&get, "/metrics", Authenticated, metrics::show, "metrics for Prometheus"),
        route(&get, "/v1/status", Authenticated, cluster::status, "who is calling, and whether this coordinator leads"),
        route(&get, "/v1/overview", Authenticated, overview::show, "what each GPU is doing, and the number of jobs"),
        route(&get, "/v1/stream", Authenticated, stream::follow, "follow changes to jobs and nodes"),
        route(&get, "/v1/jobs", Authenticated, listing::list, "list jobs"),
        route(&get, "/v1/job-table", Authenticated, listing::table, "the same list, as the lines of `neap jobs`"),
        route(&get, "/v1/job-rows", Authenticated, listing::rows, "the same list, in its shortest form"),
        route(&get, "/v1/idle-jobs", Authenticated, cluster::idle_jobs, "list the jobs whose GPUs do nothing"),
        route(&post, "/v1/jobs", Authenticated, submissions::submit, "submit a job or an array"),
        route(&post, "/v1/dry-run", Authenticated, submissions::dry_run, "what a submission would do"),
        // These two handlers find their own jobs, and check each one with `Caller`.
        route(&post, "/v1/cancel", Authenticated, control::cancel_matching, "cancel the jobs that match"),
        route(&post, "/v1/jobs/{job}/rerun", Authenticated, submissions::rerun, "submit one's own finished job again"),
        route(&get, "/v1/jobs/{job}", Authenticated, jobs::show, "a job, with its tasks and history"),
        route(&get, "/v1/jobs/{job}/why", Authenticated, jobs::why, "why a job is where it is"),
        route(&post, "/v1/jobs/{job}/cancel", Control(JobInPath), control::cancel, "cancel a job"),
        route(&post, "/v1/jobs/{job}/pause", Control(JobInPath), control::pause, "pause a job"),
        route(&post, "/v1/jobs/{job}/pause-later", Control(JobInPath), control::pause_later, "pause, but stop nothing"),
        route(&post, "/v1/jobs/{job}/resume", Control(JobInPath), control::resume, "resume a job"),
        route(&post, "/v1/jobs/{job}/scale", Control(JobInPath), control::scale, "change a model's range"),
        route(&post, "/v1/jobs/{job}/abort-update", Control(JobInPath), control::abort_update, "end a trial"),
        for_administrators(&put, "/v1/jobs/{job}/expedite", control::expedite, "put a job first"),
        for_administrators(&delete, "/v1/jobs/{job}/expedite", control::undo_expedite, "put a job back in its place"),
        // Like a rerun, this can run a finished job's program again.
        route(&post, "/v1/jobs/{job}/requeue", Owner(JobInPath), control::requeue, "queue a started job again"),
        // An update can run any program as the job's owner, or open the model to all.
        route(&post, "/v1/jobs/{job}/update", Owner(JobInPath), control::update, "change a job"),
        route(&post, "/v1/jobs/{job}/forecast", Owner(JobInPath), control::forecast, "what an update would do"),
        route(&post, "/v1/jobs/{job}/signal", Control(JobInPath), signals::send, "send a signal to a running job"),
        route(&post, "/v1/jobs/{job}/steps", Owner(JobInPath), steps::start, "take room for a step in a running job"),
        route(&post, "/v1/jobs/{job}/steps/{step}/end", Owner(JobInPath), steps::end, "record how a step ended"),
        route(&get, "/v1/tasks/{task}/output", Owner(TaskInPath), output::read, "a task's output, as frames"),
        route(&post, "/v1/tasks/{task}/sessions/{session}", Owner(TaskInPath), sessions::step, "enter a task"),
        route(&get, "/v1/tasks/{task}/sessions/{session}/stream", Owner(TaskInPath), relay::open, "carry a session"),
        route(&get, "/v1/events", Authenticated, events::list, "who did what"),
        route(&get, "/v1/tokens", Authenticated, tokens::list, "list tokens"),
        route(&post, "/v1/tokens", Authenticated, tokens::create, "make a token"),
        route(&delete, "/v1/tokens/{id}", Authenticated, tokens::revoke, "revoke a token"),
        route(&get, "/v1/names", Authenticated, names::list, "list the names that are kept for ended models' owners"),
        route(&delete, "/v1/names/{name}", Authenticated, names::release, "give up one's own such name"),
        route(&get, "/v1/gateways", Authenticated, cluster::gateways, "list gateways"),
        for_administrators(&put, "/v1/gateways/{name}", members::add_gateway, "add a gateway"),
        for_administrators(&delete, "/v1/gateways/{name}", members::remove_gateway, "remove a gateway"),
        route(&get, "/v1/login-nodes", Authenticated, login_nodes::list, "list login nodes"),
        for_administrators(&put, "/v1/login-nodes/{name}", login_nodes::add, "add a login node"),
        for_administrators(&delete, "/v1/login-nodes/{name}", login_nodes::remove, "remove a login node"),
        route(&get, "/v1/nodes", Authenticated, cluster::nodes, "list nodes, with their GPUs"),
        for_administrators(&put, "/v1/nodes/{target}", members::add_node, "add a node"),
        for_administrators(&delete, "/v1/nodes/{target}", members::remove_node, "remove a node"),
        for_administrators(&post, "/v1/nodes/{target}/drain", cluster::drain, "drain a node"),
        for_administrators(&post, "/v1/nodes/{target}/undrain", cluster::undrain, "undrain a node"),
        route(&get, "/v1/reservations", Authenticated, reservations::list, "list advance reservations"),
        for_administrators(&put, "/v1/reservations/{name}", reservations::set, "reserve nodes"),
        for_administrators(&delete, "/v1/reservations/{name}", reservations::remove, "remove a reservation"),
        route(&get, "/v1/queues", Authenticated, cluster::queues, "list queues"),
        route(&get, "/v1/limits", Authenticated, cluster::limits, "usage beside each limit and budget"),
        for_administrators(&patch, "/v1/limits", cluster::set_limits, "change limits"),
        route(&get, "/v1/shares", Authenticated, cluster::shares, "the fair-share tree"),
        route(&get, "/v1/usage", Authenticated, cluster::usage, "usage by association and day"),
        route(&get, "/v1/usage/models", Authenticated, cluster::calls, "requests and tokens by model, caller and day"),
        route(&get, "/v1/policy", Authenticated, policy::show, "the policy"),
        for_administrators(&put, "/v1/policy", policy::apply, "change the policy"),
        for_administrators(&get, "/v1/backup", cluster::backup, "take a backup"),
        route(&post, "/PostJob", Authenticated, dlworkspace::post_job, "submit, as in DLWorkspace")
            .refusing("error", "Cannot create job!"),
        route(&post, "/ScaleJob", Control(JobInForm), dlworkspace::scale_job, "scale, as in DLWorkspace"),
        route(&get, "/PauseJob", Control(JobInForm), dlworkspace::pause_job, "pause, as in DLWorkspace")
            .refusing("result", "Cannot pause the job:"),
        route(&get, "/ResumeJob", Control(JobInForm), dlworkspace::resume_job, "resume, as in DLWorkspace")
            .refusing("result", "Cannot resume the job:"),
        route(&get, "/KillJob", Control(JobInForm), dlworkspace::kill_job, "cancel, as in DLWorkspace")
            .refusing("result", "Cannot kill the job:"),
        route(&get, "/GetJobStatus", Authenticated, dlworkspace::job_status, "a job's state, as in DLWorkspace"),
    ]
}

pub(super) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub permission: Permission,
    /// The OpenAPI operation id, made from the handler's path, like `jobs_show`. Moving a handler changes it.
    pub name: String,
    pub summary: &'static str,
    pub describe: fn(&mut Operation),
    handler: MethodRouter<Arc<Api>>,
    refusal: Option<(&'static str, &'static str)>,
}

fn route<H: Handler<T, Arc<Api>> + Signature<I>, T: 'static, I>(
    method: &Method,
    path: &'static str,
    permission: Permission,
    handler: H,
    summary: &'static str,
) -> Route {
    let handler = on(method.clone().try_into().expect("it is a standard method"), handler);
    let name = std::any::type_name::<H>().rsplit("::api::").next().unwrap_or_default().replace("::", "_");
    Route { method: method.clone(), path, permission, name, summary, describe: H::describe, handler, refusal: None }
}

fn for_administrators<H: Handler<T, Arc<Api>> + Signature<I>, T: 'static, I>(
    method: &Method,
    path: &'static str,
    handler: H,
    action: &'static str,
) -> Route {
    route(method, path, Administrator(action), handler, action)
}

impl Route {
    /// Makes the route report refusals as DLWorkspace does: with status 200, and `{KEY: "START reason"}`.
    fn refusing(self, key: &'static str, start: &'static str) -> Self {
        Self { refusal: Some((key, start)), ..self }
    }
}

/// Returns every route, as `METHOD PATH`.
pub fn route_names() -> Vec<String> {
    table().iter().map(|route| format!("{} {}", route.method, route.path)).collect()
}

pub(super) fn router(api: &Arc<Api>) -> Router {
    let add = |router: Router<_>, Route { path, permission, handler, refusal, .. }| {
        let mut guarded = handler.route_layer(from_fn_with_state((api.clone(), permission), access::authorise));
        if let Some((key, start)) = refusal {
            guarded = guarded.route_layer(map_response(async move |reply| dlworkspace::reword(reply, key, start)));
        }
        router.route(path, guarded)
    };
    let (open, guarded): (Vec<_>, Vec<_>) = table().into_iter().partition(|route| matches!(route.permission, Public));
    // The middleware has its own limit on the size of a body.
    let guarded = guarded.into_iter().fold(Router::new(), add).layer(DefaultBodyLimit::disable());
    let router = guarded.layer(from_fn_with_state(api.clone(), middleware::admit));
    let router = open.into_iter().fold(router, |router, route| router.route(route.path, route.handler));
    router.layer(map_response(error::as_json)).layer(from_fn(dashboard::guide_the_lost)).with_state(api.clone())
}
