//! DLWorkspace's parameters, as JSON or as a form, become a submission or a refusal that is safe to print.
#![no_main]

#[path = "../../coordinator/src/api/dlworkspace/params.rs"]
mod params;

use params::Params;

libfuzzer_sys::fuzz_target!(|body: &[u8]| {
    let params = serde_json::from_slice(body).map_or_else(|_| Params::from_forms(None, body), Params);
    if let Err(refusal) = params.request() {
        assert!(!refusal.contains(char::is_control), "{refusal:?}");
    }
});
