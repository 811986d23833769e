//! Every route, and who may use it. There is no other way to add one.

use std::sync::Arc;

use axum::Router;
use axum::extract::DefaultBodyLimit;
use axum::handler::Handler;
use axum::http::Method;
use axum::middleware::{from_fn_with_state, map_response};
use axum::routing::{MethodRouter, on};

use super::access::Need::{self, Administrator, Anyone, Control, Own};
use super::access::Target::{JobInForm, JobInPath, TaskInPath};
use super::{Api, access, cluster, dlworkspace, error, events, intake, jobs, members, output, policy, tokens};

fn table() -> Vec<Route> {
    let [get, post, put, patch, delete] = [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];
    vec![
        route(&get, "/v1/status", Anyone, cluster::status),
        route(&get, "/v1/jobs", Anyone, jobs::list),
        route(&post, "/v1/jobs", Anyone, jobs::submit),
        route(&post, "/v1/dry-run", Anyone, jobs::dry_run),
        route(&get, "/v1/jobs/{job}", Anyone, jobs::show),
        route(&get, "/v1/jobs/{job}/why", Anyone, jobs::why),
        route(&post, "/v1/jobs/{job}/cancel", Control(JobInPath), jobs::cancel),
        route(&post, "/v1/jobs/{job}/pause", Control(JobInPath), jobs::pause),
        route(&post, "/v1/jobs/{job}/resume", Control(JobInPath), jobs::resume),
        route(&post, "/v1/jobs/{job}/scale", Control(JobInPath), jobs::scale),
        route(&post, "/v1/jobs/{job}/abort-update", Control(JobInPath), jobs::abort_update),
        // An update can run any program as the job's owner, or open the model to all.
        route(&post, "/v1/jobs/{job}/update", Own(JobInPath), jobs::update),
        route(&post, "/v1/jobs/{job}/forecast", Own(JobInPath), jobs::forecast),
        route(&get, "/v1/tasks/{task}/output", Own(TaskInPath), output::read),
        route(&get, "/v1/events", Anyone, events::list),
        route(&get, "/v1/tokens", Anyone, tokens::list),
        route(&post, "/v1/tokens", Anyone, tokens::create),
        route(&delete, "/v1/tokens/{id}", Anyone, tokens::revoke),
        route(&get, "/v1/gateways", Anyone, cluster::gateways),
        route(&put, "/v1/gateways/{name}", Administrator("add a gateway"), members::add_gateway),
        route(&delete, "/v1/gateways/{name}", Administrator("remove a gateway"), members::remove_gateway),
        route(&get, "/v1/nodes", Anyone, cluster::nodes),
        route(&put, "/v1/nodes/{target}", Administrator("add a node"), members::add_node),
        route(&delete, "/v1/nodes/{target}", Administrator("remove a node"), members::remove_node),
        route(&post, "/v1/nodes/{target}/drain", Administrator("drain a node"), cluster::drain),
        route(&post, "/v1/nodes/{target}/undrain", Administrator("undrain a node"), cluster::undrain),
        route(&get, "/v1/limits", Anyone, cluster::limits),
        route(&patch, "/v1/limits", Administrator("change limits"), cluster::set_limits),
        route(&get, "/v1/shares", Anyone, cluster::shares),
        route(&get, "/v1/usage", Anyone, cluster::usage),
        route(&get, "/v1/policy", Anyone, policy::show),
        route(&put, "/v1/policy", Administrator("change the policy"), policy::apply),
        route(&get, "/v1/backup", Administrator("take a backup"), cluster::backup),
        route(&post, "/PostJob", Anyone, dlworkspace::post_job).refusing("error", "Cannot create job!"),
        route(&post, "/ScaleJob", Control(JobInForm), dlworkspace::scale_job),
        route(&get, "/PauseJob", Control(JobInForm), dlworkspace::pause_job)
            .refusing("result", "Cannot pause the job:"),
        route(&get, "/ResumeJob", Control(JobInForm), dlworkspace::resume_job)
            .refusing("result", "Cannot resume the job:"),
        route(&get, "/KillJob", Control(JobInForm), dlworkspace::kill_job).refusing("result", "Cannot kill the job:"),
        route(&get, "/GetJobStatus", Anyone, dlworkspace::job_status),
    ]
}

struct Route {
    method: Method,
    path: &'static str,
    need: Need,
    handler: MethodRouter<Arc<Api>>,
    refusal: Option<(&'static str, &'static str)>,
}

fn route<T: 'static>(method: &Method, path: &'static str, need: Need, handler: impl Handler<T, Arc<Api>>) -> Route {
    let handler = on(method.clone().try_into().expect("it is a standard method"), handler);
    Route { method: method.clone(), path, need, handler, refusal: None }
}

impl Route {
    /// DLWorkspace's way: status 200, and `{KEY: "START reason"}`.
    fn refusing(self, key: &'static str, start: &'static str) -> Self {
        Self { refusal: Some((key, start)), ..self }
    }
}

/// Each as `METHOD PATH`.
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
    // `intake` has a limit of its own.
    (table().into_iter().fold(Router::new(), add).layer(DefaultBodyLimit::disable()))
        .layer(map_response(error::as_json))
        .layer(from_fn_with_state(api.clone(), intake::admit))
        .with_state(api.clone())
}
