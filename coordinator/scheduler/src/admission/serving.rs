//! Checks the settings that say how an inference job is served.

use std::time::Duration;

use neap_spec::request::JobRequest;
use neap_spec::serving::{Probe, Serving};
use neap_spec::units::parse_duration;

use super::resolve::within_max_grace;
use crate::refusal::Refusal;
use crate::state::State;

const MAX_PATH_LENGTH: usize = 1024;
const MAX_EXPOSED: usize = 32;

/// Applies the requested settings. The others keep their values from `current`.
pub fn resolve_serving(state: &State, request: &JobRequest, current: &Serving) -> Result<Serving, Refusal> {
    let asked = &request.serving;
    let duration = |asked: &Option<String>, current: Duration| {
        asked.as_deref().map_or(Ok(current), parse_duration).map_err(Refusal::Invalid)
    };
    let probe = Probe {
        path: asked.ready.as_deref().map_or(Ok(current.probe.path.clone()), ready_path)?,
        startup_limit: duration(&asked.startup_limit, current.probe.startup_limit)?,
        unready_limit: duration(&asked.unready_limit, current.probe.unready_limit)?,
    };
    if probe.startup_limit.is_zero() {
        return Err(Refusal::Invalid("no replica is ready in no time; raise --startup-limit".to_owned()));
    }
    let target_concurrency = asked.target_concurrency.or(current.target_concurrency).filter(|&target| target > 0);
    if asked.cooldown.is_some() && target_concurrency.is_none() {
        return Err(Refusal::Invalid("--cooldown does nothing by itself; add --target-concurrency".to_owned()));
    }
    Ok(Serving {
        probe,
        drain: within_max_grace(state, "--drain", asked.drain.as_deref(), current.drain)?,
        max_wait: duration(&asked.max_wait, current.max_wait)?,
        public: asked.public.unwrap_or(current.public),
        expose: asked.expose.as_deref().map_or(Ok(current.expose.clone()), exposed_paths)?,
        target_concurrency,
        cooldown: duration(&asked.cooldown, current.cooldown)?,
        nodes: resolve_span(request, current.nodes).map_err(Refusal::Invalid)?,
        spread: asked.spread.unwrap_or(current.spread),
    })
}

/// How many nodes each replica is to span.
pub fn resolve_span(request: &JobRequest, current: u32) -> Result<u32, String> {
    match request.nodes.unwrap_or(current) {
        0 => Err("a replica needs at least 1 node; raise --nodes".to_owned()),
        nodes => Ok(nodes),
    }
}

/// Checks the paths of `--expose`, which the gateway compares with requests' paths byte for byte.
fn exposed_paths(paths: &[String]) -> Result<Vec<String>, Refusal> {
    if paths.len() > MAX_EXPOSED {
        return Err(Refusal::Invalid(format!(
            "--expose takes up to {MAX_EXPOSED} paths; give one that has others below it"
        )));
    }
    let is_path = |path: &str| {
        path.starts_with('/')
            && path.len() <= MAX_PATH_LENGTH
            && path.bytes().all(|byte| byte.is_ascii_graphic() && !b"?#*".contains(&byte))
            && !path.contains("//")
            && path.split('/').all(|segment| segment != "." && segment != "..")
    };
    match paths.iter().find(|path| !is_path(path)) {
        None => Ok(paths.to_vec()),
        Some(path) => Err(Refusal::Invalid(format!(
            "--expose takes a plain path like /metrics, with no query or wildcard, not {path:?}; what is below it opens too"
        ))),
    }
}

/// Checks the path of `--ready`, which goes into a request line unescaped.
fn ready_path(path: &str) -> Result<Option<String>, Refusal> {
    if path.is_empty() {
        return Ok(None);
    }
    if !path.starts_with('/') || path.len() > MAX_PATH_LENGTH || !path.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(Refusal::Invalid(format!(
            "--ready takes a path like /health, of up to {MAX_PATH_LENGTH} ASCII characters and no spaces, not {path:?}"
        )));
    }
    Ok(Some(path.to_owned()))
}
