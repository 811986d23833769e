//! What goes over the network: the bodies of the HTTP API, and the messages on NATS.

pub mod api;
pub mod codec;
pub mod credential;
pub mod output;
pub mod routes;
pub mod session;
pub mod step;
pub mod token;
pub mod tunnel;
pub mod wire;
