//! What the daemons share: the NATS connection, TLS, tokens, metrics and supervision by systemd.

pub mod bus;
pub mod frames;
pub mod host;
pub mod listeners;
pub mod lock;
pub mod login_node;
pub mod metrics;
pub mod reconnect;
pub mod signal;
pub mod soft_limits;
pub mod supervision;
pub mod tls;
pub mod token;
pub mod tunnel;
