//! The gateway's private modules that can be built by themselves.

#[path = "../gateway/src/openai/mod.rs"]
pub mod openai;
