//! Which job goes next. No priority is stored: a pass calculates it for the queue heads that have room.

mod fair_shares;
mod fair_tree;
mod rank;

pub use fair_shares::{FairShares, weighted_usage};
pub use fair_tree::{FairTree, Member};
pub use rank::{
    Rank, is_overdue, may_reserve_at, overdue_at, priority_terms, queue_points, rank, rank_at, starving_at,
};
