//! Prolog, epilog and health scripts.
