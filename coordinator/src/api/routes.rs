//! The table of all routes, each with its permission. The router and the OpenAPI file are both built from it.

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::Method;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::{MethodRouter, on};

use super::access::Need::{self, Administrator, Anyone, Control, Nothing, Own};
use super::access::Target::{JobInForm, JobInPath, TaskInPath};
use super::openapi::{self, Operation, Signature};
use super::{
    Api, access, cluster, control, dashboard, dlworkspace, error, events, intake, jobs, listing, members, metrics,
    names, output, overview, policy, sessions, stream, submissions, tokens,
};

pub(super) fn table() -> Vec<Route> {
    let [get, post, put, patch, delete] = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
    vec![
        route(&get, "/", Nothing, dashboard::index, "the dashboard"),
        route(&get, "/dashboard/{file}", Nothing, dashboard::file, "a file of the dashboard"),
        route(&get, "/openapi.json", Nothing, openapi::show, "this description"),
        route(&get, "/metrics", Anyone, metrics::show, "metrics for Prometheus"),
        route(&get, "/v1/status", Anyone, cluster::status, "who is calling, and whether this coordinator leads"),
        route(&get, "/v1/overview", Anyone, overview::show, "what each GPU is doing, and the number of jobs"),
        route(&get, "/v1/stream", Anyone, stream::follow, "follow changes to jobs and nodes"),
        route(&get, "/v1/jobs", Anyone, listing::list, "list jobs"),
        route(&get, "/v1/job-table", Anyone, listing::table, "the same list, as the lines of `neap jobs`"),
        route(&post, "/v1/jobs", Anyone, submissions::submit, "submit a job or an array"),
        route(&post, "/v1/dry-run", Anyone, submissions::dry_run, "what a submission would do"),
        // These two handlers find their own jobs, and check each one with `Caller`.
        route(&post, "/v1/cancel", Anyone, control::cancel_matching, "cancel the jobs that match"),
        route(&post, "/v1/jobs/{job}/rerun", Anyone, submissions::rerun, "submit one's own finished job again"),
        route(&get, "/v1/jobs/{job}", Anyone, jobs::show, "a job, with its tasks and history"),
        route(&get, "/v1/jobs/{job}/why", Anyone, jobs::why, "why a job is where it is"),
        route(&post, "/v1/jobs/{job}/cancel", Control(JobInPath), control::cancel, "cancel a job"),
        route(&post, "/v1/jobs/{job}/pause", Control(JobInPath), control::pause, "pause a job"),
        route(&post, "/v1/jobs/{job}/resume", Control(JobInPath), control::resume, "resume a job"),
        route(&post, "/v1/jobs/{job}/scale", Control(JobInPath), control::scale, "change a model's range"),
        route(&post, "/v1/jobs/{job}/abort-update", Control(JobInPath), control::abort_update, "end a trial"),
        // An update can run any program as the job's owner, or open the model to all.
        route(&post, "/v1/jobs/{job}/update", Own(JobInPath), control::update, "change a job"),
        route(&post, "/v1/jobs/{job}/forecast", Own(JobInPath), control::forecast, "what an update would do"),
        route(&get, "/v1/tasks/{task}/output", Own(TaskInPath), output::read, "a task's output, as frames"),
        route(&post, "/v1/tasks/{task}/sessions/{session}", Own(TaskInPath), sessions::step, "enter a task"),
        route(&get, "/v1/events", Anyone, events::list, "who did what"),
        route(&get, "/v1/tokens", Anyone, tokens::list, "list tokens"),
        route(&post, "/v1/tokens", Anyone, tokens::create, "make a token"),
        route(&delete, "/v1/tokens/{id}", Anyone, tokens::revoke, "revoke a token"),
        route(&get, "/v1/names", Anyone, names::list, "list the names that are kept for ended models' owners"),
        route(&delete, "/v1/names/{name}", Anyone, names::release, "give up one's own such name"),
        route(&get, "/v1/gateways", Anyone, cluster::gateways, "list gateways"),
        for_administrators(&put, "/v1/gateways/{name}", members::add_gateway, "add a gateway"),
        for_administrators(&delete, "/v1/gateways/{name}", members::remove_gateway, "remove a gateway"),
        route(&get, "/v1/nodes", Anyone, cluster::nodes, "list nodes, with their GPUs"),
        for_administrators(&put, "/v1/nodes/{target}", members::add_node, "add a node"),
        for_administrators(&delete, "/v1/nodes/{target}", members::remove_node, "remove a node"),
        for_administrators(&post, "/v1/nodes/{target}/drain", cluster::drain, "drain a node"),
        for_administrators(&post, "/v1/nodes/{target}/undrain", cluster::undrain, "undrain a node"),
        route(&get, "/v1/limits", Anyone, cluster::limits, "usage beside each limit"),
        for_administrators(&patch, "/v1/limits", cluster::set_limits, "change limits"),
        route(&get, "/v1/shares", Anyone, cluster::shares, "the fair-share tree"),
        route(&get, "/v1/usage", Anyone, cluster::usage, "usage by association and day"),
        route(&get, "/v1/policy", Anyone, policy::show, "the policy"),
        for_administrators(&put, "/v1/policy", policy::apply, "change the policy"),
        for_administrators(&get, "/v1/backup", cluster::backup, "take a backup"),
        route(&post, "/PostJob", Anyone, dlworkspace::post_job, "submit, as in DLWorkspace")
            .refusing("error", "Cannot create job!"),
        route(&post, "/ScaleJob", Control(JobInForm), dlworkspace::scale_job, "scale, as in DLWorkspace"),
        route(&get, "/PauseJob", Control(JobInForm), dlworkspace::pause_job, "pause, as in DLWorkspace")
            .refusing("result", "Cannot pause the job:"),
        route(&get, "/ResumeJob", Control(JobInForm), dlworkspace::resume_job, "resume, as in DLWorkspace")
            .refusing("result", "Cannot resume the job:"),
        route(&get, "/KillJob", Control(JobInForm), dlworkspace::kill_job, "cancel, as in DLWorkspace")
            .refusing("result", "Cannot kill the job:"),
        route(&get, "/GetJobStatus", Anyone, dlworkspace::job_status, "a job's state, as in DLWorkspace"),
    ]
}

pub(super) struct Route {
    pub method: Method,
    pub path: &'static str,
    pub need: Need,
    /// The OpenAPI operation id, made from the handler's path, like `jobs_show`.
    pub name: String,
    pub summary: &'static str,
    pub describe: fn(&mut Operation),
    handler: MethodRouter<Arc<Api>>,
    refusal: Option<(&'static str, &'static str)>,
}

fn route<H: Handler<T, Arc<Api>> + Signature<I>, T: 'static, I>(
    method: &Method,
    path: &'static str,
    need: Need,
    handler: H,
    summary: &'static str,
) -> Route {
    let handler = on(method.clone().try_into().expect("it is a standard method"), handler);
    let name = std::any::type_name::<H>().rsplit("::api::").next().unwrap_or_default().replace("::", "_");
    Route { method: method.clone(), path, need, name, summary, describe: H::describe, handler, refusal: None }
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
    let add = |router: Router<_>, Route { path, need, handler, refusal, .. }| {
        let mut guarded = handler.route_layer(from_fn_with_state((api.clone(), need), access::guard));
        if let Some((key, start)) = refusal {
            guarded = guarded.route_layer(map_response(async move |reply| dlworkspace::reword(reply, key, start)));
        }
        router.route(path, guarded)
    };
    let (open, guarded): (Vec<_>, Vec<_>) = table().into_iter().partition(|route| matches!(route.need, Nothing));
    // The middleware has its own limit on the size of a body.
    let guarded = guarded.into_iter().fold(Router::new(), add).layer(DefaultBodyLimit::disable());
    let router = guarded.layer(from_fn_with_state(api.clone(), intake::admit));
    let router = open.into_iter().fold(router, |router, route| router.route(route.path, route.handler));
    router.layer(map_response(error::as_json)).with_state(api.clone())
}
