//! What every part of neap shares: the vocabulary, the messages between services, and the files people write.

pub mod api;
pub mod bus;
pub mod codec;
pub mod hardware;
pub mod host;
pub mod ids;
pub mod job;
pub mod labels;
pub mod lock;
pub mod output;
pub mod policy;
pub mod routes;
pub mod serving;
pub mod supervision;
pub mod text;
pub mod text_file;
pub mod tls;
pub mod token;
pub mod units;
pub mod wire;
