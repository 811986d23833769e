//! Reads what other programs export: job histories for `neap replay`, and accounts for `neap policy import`.

pub mod trace;
