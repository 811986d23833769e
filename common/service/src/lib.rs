//! What the daemons share: the NATS connection, TLS, tokens, metrics and supervision by systemd.

pub mod bus;
pub mod host;
pub mod lock;
pub mod login_node;
pub mod metrics;
pub mod supervision;
pub mod tls;
pub mod token;
pub mod tunnel;
