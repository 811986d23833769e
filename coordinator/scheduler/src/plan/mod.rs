//! Finds room for one job, and the victims that make it. All of this only reads. Start at `search`.

mod availability_cache;
mod backfill;
mod borrowing;
mod failing_nodes;
mod filters;
mod ledger;
mod packing;
mod protected_models;
mod rebalance;
mod request;
mod reservation_update;
mod reserve;
mod room;
mod search;
mod selection;
mod share;
mod spread;
mod swaps;
mod topology;
mod trial;
mod victims;

pub use availability_cache::AvailabilityCache;
pub use backfill::{ends_in_time, gap_needed, occupancy};
pub use borrowing::Borrowers;
pub use filters::{
    Filter, closure_in_the_way, filters, has_only_common_filters, has_room_for, protected_until, tasks_allowed,
};
pub use ledger::Ledger;
pub use protected_models::models_kept_for_starving;
pub use rebalance::{across_nodes, by_rebalancing, on_spare_room};
pub use request::Request;
pub use reservation_update::{needs_update, new_reservation, update_reservation};
pub use reserve::{choose_nodes, jobs_in_the_way, may_reserve_nodes};
pub use room::{has_room, has_room_within, tasks_fitting};
pub use search::{find, for_first_replica, for_replacement};
pub use share::{Share, reprieve_order};
pub use spread::{at_most_per_node, crowding, minimum_by_node, spread_out};
pub use swaps::{find_swaps, may_swap};
pub use victims::excesses_from_protected_jobs;

use crate::state::{GpuSet, NodeId, Victim};

/// How many nodes a search compares beyond those it needs. In a cluster up to this size, it compares all.
const NODES_COMPARED: usize = 32;

/// Where each task goes, and the work that must stop to make room.
pub struct Plan {
    /// The tasks of a replica that spans nodes follow one another.
    pub allocations: Vec<(NodeId, GpuSet)>,
    pub victims: Vec<Victim>,
}
