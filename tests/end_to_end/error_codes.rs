//! The codes of the API's errors, as a program sees them.

use neap_client::{Client, Config, Method};
use neap_protocol::api::ErrorCode;
use serde_json::json;

use crate::cluster::{Cluster, eventually};

#[test]
fn each_error_has_its_status_and_code_and_the_openapi_file_lists_them() {
    let cluster = Cluster::simulated("nodes=1");
    cluster.neap("run -- true");
    let administrator = cluster.read("state/api.token");
    let stranger = cluster.neap("token create --user stranger");
    let expired = cluster.neap("token create --expires 1s");
    eventually(|| {
        (cluster.http_with_token(&expired, "GET /v1/status", "").0 != 200).then_some(()).ok_or("valid".into())
    });
    let openapi = cluster.http("GET /openapi.json", "").1["components"].clone();
    for (token, request, body, status, code) in [
        (&*administrator, "POST /v1/jobs", "{", 400, "invalid-request"),
        (&administrator, "GET /v1/jobs?limit=many", "", 400, "invalid-request"),
        (&administrator, "PUT /v1/policy", "[nonsense]", 400, "invalid-policy"),
        ("wrong", "GET /v1/jobs", "", 401, "unauthenticated"),
        (&expired, "GET /v1/jobs", "", 401, "token-expired"),
        (&stranger, "POST /v1/jobs/1/cancel", "", 403, "forbidden"),
        (&administrator, "GET /v1/jobs/2", "", 404, "not-found"),
        (&administrator, "GET /v1/nowhere", "", 404, "no-such-route"),
        (&administrator, "DELETE /v1/jobs", "", 405, "method-not-allowed"),
        (&administrator, "POST /v1/jobs/1/resume", "", 409, "conflict"),
    ] {
        let (answered, reply) = cluster.http_with_token(token, request, body);
        assert_eq!((answered, &reply["code"]), (status, &json!(code)), "{request}: {reply}");
        assert!(reply["error"].as_str().is_some_and(|sentence| sentence.contains(' ')), "{request}: {reply}");
        assert_eq!(reply["problems"].is_array(), code == "invalid-policy", "{request}: {reply}");
        assert!(openapi["schemas"]["ErrorCode"]["enum"].as_array().unwrap().contains(&json!(code)), "{code}");
        let description = openapi["responses"][status.to_string()]["description"].as_str().unwrap();
        assert!(description.contains(&format!("`{code}`: ")), "{description}");
    }
    assert_eq!(openapi["schemas"]["ErrorBody"]["required"], json!(["error", "code"]));
}

#[tokio::test]
async fn the_client_returns_the_code_with_and_without_an_open_connection() {
    let cluster = Cluster::simulated("nodes=1");
    let client = Client::new(Config::socket(cluster.path("state/neap.sock")));
    assert_eq!(client.job(1).await.unwrap_err().code(), Some(ErrorCode::NotFound));
    let mut connection = client.connect().await.unwrap();
    let refused = connection.request(Method::GET, "/v1/nowhere", Vec::new()).await;
    assert_eq!(refused.unwrap_err().code(), Some(ErrorCode::NoSuchRoute));
    assert!(connection.request(Method::GET, "/v1/status", Vec::new()).await.is_ok());

    let absent = Client::new(Config::socket(cluster.path("absent.sock"))).status().await;
    assert!(matches!(absent, Err(neap_client::Error::Unreachable(_))), "{absent:?}");
}
