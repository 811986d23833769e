//! What is decoded from NATS, a stream or the API can be encoded, and decodes again to the same.
#![no_main]

use neap_protocol::api::{LimitsChange, Requeue, Rerun, ReservationRequest, SignalRequest, StepRequest, Update};
use neap_protocol::codec::{decode, encode};
use neap_protocol::routes::{GatewayReport, Routes};
use neap_protocol::step::stream::{Event, Order};
use neap_protocol::wire::{Commands, OutputChunk, OutputRequest, Report};
use neap_protocol::{credential, session, step};
use neap_spec::request::JobRequest;
use serde::Serialize;
use serde::de::DeserializeOwned;

fn on_nats<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    if let Ok(message) = decode::<T>(bytes) {
        let encoded = encode(&message);
        assert_eq!(encode(&decode::<T>(&encoded).unwrap()), encoded);
    }
}

fn on_the_api<T: Serialize + DeserializeOwned>(bytes: &[u8]) {
    if let Ok(request) = serde_json::from_slice::<T>(bytes) {
        let encoded = serde_json::to_value(&request).unwrap();
        assert_eq!(serde_json::to_value(T::deserialize(&encoded).unwrap()).unwrap(), encoded);
    }
}

libfuzzer_sys::fuzz_target!(|bytes: &[u8]| {
    on_nats::<Commands>(bytes);
    on_nats::<Report>(bytes);
    on_nats::<OutputRequest>(bytes);
    on_nats::<OutputChunk>(bytes);
    on_nats::<Routes>(bytes);
    on_nats::<GatewayReport>(bytes);
    on_nats::<step::Request>(bytes);
    on_nats::<Order>(bytes);
    on_nats::<Event>(bytes);
    on_nats::<session::Request>(bytes);
    on_nats::<session::Reply>(bytes);
    on_nats::<session::Segment>(bytes);
    on_the_api::<JobRequest>(bytes);
    on_the_api::<Update>(bytes);
    on_the_api::<LimitsChange>(bytes);
    on_the_api::<Rerun>(bytes);
    on_the_api::<Requeue>(bytes);
    on_the_api::<ReservationRequest>(bytes);
    on_the_api::<StepRequest>(bytes);
    on_the_api::<SignalRequest>(bytes);
    on_the_api::<session::Action>(bytes);
    on_the_api::<credential::Answer>(bytes);
});
