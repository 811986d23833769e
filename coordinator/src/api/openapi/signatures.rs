//! How each type in a handler's signature describes its route. A handler that uses any other type does not compile.

use axum::extract::{Path, Query, Request, State};
use axum::http::{HeaderMap, Uri};
use axum::response::NoContent;
use axum::{Extension, Json};
use neap_protocol::api::output_header;
use schemars::JsonSchema;
use serde_json::json;

use super::{JSON, Operation};
use crate::api::body::{JsonBody, Kind, OptionalJsonBody, Raw, Streamed};
use crate::api::control::Grant;
use crate::api::error::ApiError;
use crate::api::paging::Paged;
use crate::api::{dashboard, relay, stream};

pub trait Input {
    fn describe(_: &mut Operation) {}
}

pub trait Output {
    fn describe(operation: &mut Operation);
}

pub trait Signature<Inputs> {
    fn describe(operation: &mut Operation);
}

macro_rules! signatures {
    ($(($($input:ident),*)),*) => {$(
        impl<H: FnOnce($($input),*) -> F, F: Future<Output: Output>, $($input: Input),*> Signature<($($input,)*)> for H {
            fn describe(operation: &mut Operation) {
                $(<$input as Input>::describe(operation);)*
                <F::Output as Output>::describe(operation);
            }
        }
    )*};
}

signatures!((), (A), (A, B), (A, B, C), (A, B, C, D), (A, B, C, D, E));

// These add nothing to what the route's path and permission already say.
impl<T> Input for State<T> {}
impl<T> Input for Extension<T> {}
impl<T> Input for Path<T> {}
impl Input for Grant {}
impl Input for Uri {}
impl Input for HeaderMap {}
impl Input for Request {}

impl<T: JsonSchema> Input for Query<T> {
    fn describe(operation: &mut Operation) {
        operation.query::<T>();
    }
}

impl<T: JsonSchema> Input for JsonBody<T> {
    fn describe(operation: &mut Operation) {
        let schema = operation.schema::<T>();
        operation.takes(JSON, schema, true);
    }
}

impl<T: JsonSchema> Input for OptionalJsonBody<T> {
    fn describe(operation: &mut Operation) {
        let schema = operation.schema::<T>();
        operation.takes(JSON, schema, false);
    }
}

impl<K: Kind> Input for Raw<K> {
    fn describe(operation: &mut Operation) {
        operation.takes(K::MEDIA_TYPE, json!({ "type": "string" }), true);
    }
}

impl<T: Output> Output for Result<T, ApiError> {
    fn describe(operation: &mut Operation) {
        T::describe(operation);
    }
}

impl<T: JsonSchema> Output for Json<T> {
    fn describe(operation: &mut Operation) {
        operation.gives_json::<T>("200");
    }
}

impl<T: JsonSchema> Output for Paged<T> {
    fn describe(operation: &mut Operation) {
        operation.gives_json::<Vec<T>>("200");
        operation.gives_header("link", "With rel=\"next\", if there is another page.");
    }
}

impl<K: Kind> Output for Raw<K> {
    fn describe(operation: &mut Operation) {
        operation.gives("200", K::MEDIA_TYPE, json!({ "type": "string" }));
    }
}

impl<K: Kind> Output for Streamed<K> {
    fn describe(operation: &mut Operation) {
        <Raw<K> as Output>::describe(operation);
    }
}

impl<T: Output> Output for ([(&'static str, String); 3], T) {
    fn describe(operation: &mut Operation) {
        T::describe(operation);
        operation.gives_header(output_header::NEXT_OFFSET, "The offset to go on from.");
        operation.gives_header(output_header::DROPPED, "Bytes that the cap removed just before these frames.");
        operation.gives_header(output_header::COMPLETE, "`true` once nothing more will follow.");
    }
}

impl Output for NoContent {
    fn describe(operation: &mut Operation) {
        operation.fields["responses"]["204"] = json!({ "description": "Done." });
    }
}

impl Output for relay::SwitchingProtocols {
    fn describe(operation: &mut Operation) {
        let description =
            "After `Upgrade: neap-stream`, the connection carries the session. Only the job's owner may ask.";
        operation.fields["responses"]["101"] = json!({ "description": description });
    }
}

impl Output for stream::EventStream {
    fn describe(operation: &mut Operation) {
        let description =
            "The event `ready`, and then a `job` with a JobView or a `node` with a NodeView for each change.";
        operation.gives("200", stream::MEDIA_TYPE, json!({ "type": "string", "description": description }));
    }
}

impl Output for dashboard::File {
    fn describe(operation: &mut Operation) {
        for (_, media_type) in dashboard::MEDIA_TYPES {
            operation.gives("200", media_type, json!({ "type": "string" }));
        }
    }
}
