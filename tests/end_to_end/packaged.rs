//! The binary away from its source.
