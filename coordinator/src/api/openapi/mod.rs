//! `/openapi.json`, made from the table of routes and the types that their handlers take and return.

mod signatures;

use std::sync::LazyLock;

use axum::Json;
use neap_protocol::api::{ErrorBody, ErrorCode, IDEMPOTENCY_KEY};
use schemars::generate::SchemaSettings;
use schemars::{JsonSchema, SchemaGenerator};
use serde_json::{Map, Value, json};
pub use signatures::{Input, Output, Signature};

use super::access::Permission;
use super::routes::{self, Route};

const JSON: &str = "application/json";

/// One route's OpenAPI description, which the types in its handler's signature fill in.
pub struct Operation<'a> {
    schemas: &'a mut SchemaGenerator,
    fields: Value,
}

impl Operation<'_> {
    pub fn schema<T: JsonSchema>(&mut self) -> Value {
        self.schemas.subschema_for::<T>().into()
    }

    /// Adds a query parameter for each of the type's fields.
    pub fn query<T: JsonSchema>(&mut self) {
        let whole = T::json_schema(self.schemas).to_value();
        for (name, field) in whole["properties"].as_object().into_iter().flatten() {
            let is_required = whole["required"].as_array().is_some_and(|names| names.contains(&json!(name)));
            self.parameter(name, "query", is_required, without_null(field));
        }
    }

    pub fn parameter(&mut self, name: &str, location: &str, required: bool, schema: Value) {
        let mut parameter = json!({ "name": name, "in": location, "required": required, "schema": schema });
        if let Some(description) = schema.get("description") {
            parameter["description"] = description.clone();
        }
        self.fields["parameters"].as_array_mut().expect("it starts as an array").push(parameter);
    }

    pub fn takes(&mut self, media_type: &str, schema: Value, required: bool) {
        self.fields["requestBody"] = json!({ "required": required, "content": { media_type: { "schema": schema } } });
    }

    pub fn gives(&mut self, status: &str, media_type: &str, schema: Value) {
        self.fields["responses"][status]["description"] = "Done.".into();
        self.fields["responses"][status]["content"][media_type]["schema"] = schema;
    }

    pub fn gives_json<T: JsonSchema>(&mut self, status: &str) {
        let schema = self.schema::<T>();
        self.gives(status, JSON, schema);
    }

    pub fn gives_header(&mut self, name: &str, description: &str) {
        let header = json!({ "description": description, "schema": { "type": "string" } });
        self.fields["responses"]["200"]["headers"][name] = header;
    }
}

/// Removes `null` from a field's schema, since a query parameter is omitted instead of being null.
fn without_null(schema: &Value) -> Value {
    let mut schema = schema.as_object().cloned().unwrap_or_default();
    for key in ["type", "anyOf"] {
        if let Some(Value::Array(choices)) = schema.get_mut(key) {
            choices.retain(|choice| choice != "null" && choice["type"] != "null");
        }
    }
    schema.retain(|_, value| !value.is_null());
    schema.into()
}

pub async fn show() -> Json<&'static Value> {
    static DOCUMENT: LazyLock<Value> = LazyLock::new(document);
    Json(&DOCUMENT)
}

fn document() -> Value {
    let mut schemas =
        SchemaSettings::draft2020_12().with(|all| all.definitions_path = "/components/schemas".into()).into_generator();
    let mut paths = json!({});
    for route in routes::table() {
        paths[route.path][route.method.as_str().to_lowercase()] = describe(&route, &mut schemas);
    }
    let content = json!({ JSON: { "schema": schemas.subschema_for::<ErrorBody>() } });
    let failure = |codes: &[ErrorCode]| {
        let meanings: Vec<String> = codes.iter().map(|code| format!("`{code}`: {}", code.meaning())).collect();
        (codes[0].status().to_string(), json!({ "description": meanings.join("\n\n"), "content": content }))
    };
    json!({
        "openapi": "3.1.0",
        "info": {
            "title": "neap",
            "version": env!("CARGO_PKG_VERSION"),
            "description": "On the Unix socket, the kernel says who is calling, and no token is needed."
        },
        "security": [{ "token": [] }],
        "paths": paths,
        "components": {
            "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } },
            "responses": Map::from_iter(ErrorCode::ALL.chunk_by(|one, next| one.status() == next.status()).map(failure)),
            "schemas": schemas.take_definitions(true)
        }
    })
}

fn describe(route: &Route, schemas: &mut SchemaGenerator) -> Value {
    let who = match route.permission {
        Permission::Public => "Needs no token.",
        Permission::Authenticated => "For anyone who is known.",
        Permission::Control(_) => "For the job's owner, a manager of its bank, or an administrator.",
        Permission::Owner(_) => "For the job's owner, or an administrator.",
        Permission::Administrator(_) => "For administrators.",
    };
    let fields = json!({ "operationId": route.name, "summary": route.summary, "description": who, "parameters": [] });
    let mut operation = Operation { schemas, fields };
    for name in route.path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}')) {
        let schema = match name {
            "job" => {
                json!({ "type": "string", "description": "An id, an element like 7_3, or a model's name.", "examples": ["1"] })
            }
            "task" => json!({ "type": "integer", "minimum": 1, "examples": [1] }),
            "step" => json!({ "type": "integer", "minimum": 0, "examples": [0] }),
            _ => json!({ "type": "string" }),
        };
        operation.parameter(name, "path", true, schema);
    }
    if route.method == "POST" && route.path.starts_with("/v1/jobs") {
        let description = "Makes the request safe to repeat, for an hour.";
        let schema = json!({ "type": "string", "minLength": 1, "maxLength": super::middleware::MAX_KEY_LENGTH, "description": description });
        operation.parameter(IDEMPOTENCY_KEY, "header", false, schema);
    }
    (route.describe)(&mut operation);
    let Operation { mut fields, .. } = operation;
    for status in ErrorCode::ALL.map(ErrorCode::status) {
        fields["responses"][status.to_string()] = json!({ "$ref": format!("#/components/responses/{status}") });
    }
    if matches!(route.permission, Permission::Public) {
        fields["security"] = json!([]);
    }
    fields
}
