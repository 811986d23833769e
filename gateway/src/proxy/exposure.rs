//! Which routes of a model server are open to callers other than its owner.
//!
//! Model servers administer themselves on the port where they serve, and each release adds such routes. So this is an
//! allowlist of exact paths: no other spelling gets through.

use hyper::header::HeaderName;
use hyper::{HeaderMap, Method};

/// The routes of OpenAI, Anthropic and Cohere, then vLLM's, SGLang's, TGI's, llama.cpp's and Ollama's own.
const POST_ROUTES: &[&str] = &[
    "/v1/chat/completions",
    "/v1/completions",
    "/v1/embeddings",
    "/v1/responses",
    "/v1/moderations",
    "/v1/audio/speech",
    "/v1/audio/transcriptions",
    "/v1/audio/translations",
    "/v1/images/generations",
    "/v1/images/edits",
    "/v1/images/variations",
    "/v1/messages",
    "/v1/messages/count_tokens",
    "/v1/rerank",
    "/v2/rerank",
    "/v2/embed",
    "/v1/reranking",
    "/v1/score",
    "/v1/classify",
    "/v1/tokenize",
    "/v1/detokenize",
    "/",
    "/chat/completions",
    "/classify",
    "/completion",
    "/completions",
    "/detokenize",
    "/embedding",
    "/embeddings",
    "/encode",
    "/generate",
    "/generate_stream",
    "/infill",
    "/invocations",
    "/pooling",
    "/rerank",
    "/reranking",
    "/score",
    "/tokenize",
    "/api/chat",
    "/api/embed",
    "/api/embeddings",
    "/api/generate",
];
const GET_ROUTES: &[&str] = &["/v1/models", "/v1/realtime", "/health"];
/// Some frameworks let these headers override the method or the path.
static OVERRIDE_HEADERS: [HeaderName; 5] = [
    HeaderName::from_static("x-http-method-override"),
    HeaderName::from_static("x-http-method"),
    HeaderName::from_static("x-method-override"),
    HeaderName::from_static("x-original-url"),
    HeaderName::from_static("x-rewrite-url"),
];

pub fn is_inference(method: &Method, path: &str) -> bool {
    let path = path.strip_suffix('/').filter(|rest| rest.len() > 1).unwrap_or(path);
    // A response's id cannot be guessed, so whoever has it made that response.
    let is_id = |id: &str| id.strip_prefix("resp_").is_some_and(|id| id.bytes().all(is_id_character));
    let response = path.strip_prefix("/v1/responses/");
    let is_post_route =
        || POST_ROUTES.contains(&path) || response.and_then(|rest| rest.strip_suffix("/cancel")).is_some_and(is_id);
    let is_get_route = || GET_ROUTES.contains(&path) || response.is_some_and(is_id);
    match *method {
        Method::POST => is_post_route(),
        Method::GET | Method::HEAD => is_get_route(),
        // A CORS preflight.
        Method::OPTIONS => is_post_route() || is_get_route(),
        _ => false,
    }
}

fn is_id_character(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"-_".contains(&byte)
}

/// Whether the path is one of those of `--expose`, or below one. `..` has been refused already.
pub fn is_exposed(exposed: &[String], path: &str) -> bool {
    // A replica that decodes twice could still find a `..` in an escaped `%`.
    let is_below = |rest: &str| rest.is_empty() || rest.starts_with('/') && !rest.contains("%25");
    exposed.iter().any(|open| open == "/" || path.strip_prefix(open.trim_end_matches('/')).is_some_and(is_below))
}

pub fn remove_overrides(headers: &mut HeaderMap) {
    OVERRIDE_HEADERS.iter().for_each(|name| _ = headers.remove(name));
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_route_is_inference_by_its_method_and_its_exact_path() {
        let is_open = |request: &str| {
            let (method, path) = request.split_once(' ').unwrap();
            is_inference(&method.parse().unwrap(), path)
        };
        let responses = ["GET /v1/responses/resp_a1", "POST /v1/responses/resp_a1/cancel"];
        for open in
            ["POST /v1/completions/", "POST /", "OPTIONS /v1/embeddings", "HEAD /health"].iter().chain(&responses)
        {
            assert!(is_open(open), "{open}");
        }
        for closed in [
            "POST //",
            "GET /",
            "POST /v1/models",
            "DELETE /v1/responses/resp_a1",
            "GET /v1/chat/completions",
            "POST /v1/completions/x",
            "POST /v1/completions;/sleep",
            "POST /v1/responses/resp_a%2fb/cancel",
            "GET /v1/responses/list",
        ] {
            assert!(!is_open(closed), "{closed}");
        }
    }

    #[test]
    fn an_exposed_path_opens_whole_segments_below_it() {
        let is_open = |open: &str, path| is_exposed(&[open.to_owned()], path);
        assert!(
            is_open("/docs", "/docs")
                && is_open("/docs/", "/docs")
                && is_open("/docs", "/docs/a%20b")
                && is_open("/", "/x")
        );
        assert!(!is_open("/docs", "/docsx") && !is_open("/docs", "/") && !is_open("/docs", "/docs/%252e%252e/sleep"));
    }
}
