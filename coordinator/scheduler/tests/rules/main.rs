//! The scheduling rules, tested on the real scheduler with simulated nodes.

mod deferred;
mod layers;
mod player;
mod random;
mod rank_cache;
mod requests;
mod world;
