//! What a job is: ids, units, hardware, and the options of a job. It does no I/O.

pub mod amount;
pub mod array;
pub mod capability;
pub mod environment;
pub mod exit;
pub mod fraction;
pub mod gpu_model;
pub mod hardware;
pub mod ids;
pub mod image;
pub mod job;
pub mod labels;
pub mod lazy_box;
pub mod notify;
pub mod output_file;
pub mod problem;
pub mod program;
pub mod request;
pub mod serving;
pub mod states;
pub mod text;
pub mod units;
pub mod warning;

/// For `skip_serializing_if`.
pub fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

/// `None` for zero, false or empty.
pub fn nonzero<T: Default + PartialEq>(value: T) -> Option<T> {
    Some(value).filter(|value| !is_default(value))
}
