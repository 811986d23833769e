//! Jobs as their users.
