//! Checks the settings that say how an inference job is served.

use std::time::Duration;

use neap_spec::ids::check_label;
use neap_spec::request::JobRequest;
use neap_spec::serving::{CallerLimits, Probe, Serving};
use neap_spec::units::parse_duration;

use super::resolve::within_max_grace;
use crate::refusal::Refusal;
use crate::state::State;

const MAX_PATH_LENGTH: usize = 1024;
const MAX_EXPOSED: usize = 32;
const MAX_CALLERS: usize = 200;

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
        share: asked
            .share
            .as_deref()
            .map_or(Ok(current.share.clone()), |share| guests(state, share))
            .map_err(Refusal::Invalid)?,
        caller_limits: asked
            .caller_limit
            .as_deref()
            .map_or(Ok(current.caller_limits.clone()), caller_limits)
            .map_err(Refusal::Invalid)?,
        no_hand_over: asked.no_hand_over.unwrap_or(current.no_hand_over),
    })
}

fn guests(state: &State, share: &[String]) -> Result<Vec<String>, String> {
    if share.len() > MAX_CALLERS {
        return Err(format!("--share takes up to {MAX_CALLERS} names; share with a @BANK"));
    }
    for with in share {
        let Some(bank) = with.strip_prefix('@') else {
            check_label("a user of --share", with)?;
            continue;
        };
        if !state.policy().has_bank(bank) {
            return Err(format!(
                "--share names the bank {bank:?}, which the policy lacks; `neap limits` lists the banks"
            ));
        }
    }
    Ok(share.to_vec())
}

fn caller_limits(words: &[String]) -> Result<CallerLimits, String> {
    if words.len() > MAX_CALLERS {
        return Err(format!("--caller-limit takes up to {MAX_CALLERS} limits; give one N for the other callers"));
    }
    let mut limits = CallerLimits::default();
    for word in words {
        let (user, number) = word.split_once('=').map_or((None, &**word), |(user, number)| (Some(user), number));
        let limit = number.parse().ok().filter(|&limit| limit > 0);
        let limit = limit.ok_or_else(|| format!("--caller-limit takes N or USER=N, with N from 1, not {word:?}"))?;
        let earlier = match user {
            Some(bank) if bank.starts_with('@') => {
                return Err(format!("--caller-limit takes users, and {bank} is a bank; give N for all, or USER=N"));
            }
            Some(user) => {
                check_label("a user of --caller-limit", user).map(|()| limits.by_user.insert(user.to_owned(), limit))?
            }
            None => limits.default.replace(limit),
        };
        if earlier.is_some_and(|earlier| earlier != limit) {
            return Err(format!("--caller-limit has two limits for {}; give one", user.unwrap_or("every caller")));
        }
    }
    Ok(limits)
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
