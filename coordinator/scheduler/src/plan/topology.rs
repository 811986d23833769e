//! Chooses a task's GPUs by how well they are connected to each other.

use crate::state::{GpuSet, Node};

/// The cost of a set of GPUs: its slowest link, which bounds a ring or a tree, then the sum over all pairs.
type Cost = (u8, u32);

/// Grows a set from each slot by adding the nearest GPU, and returns the cheapest. Ties go to the earlier slots.
pub fn best_connected(node: &Node, slots: &[usize], count: usize) -> GpuSet {
    let has_no_choice = count <= 1 || count >= slots.len();
    if has_no_choice || slots.iter().all(|&slot| node.slots[slot].gpu.distances.is_empty()) {
        return slots.iter().copied().take(count).collect();
    }
    let sets = slots.iter().map(|&seed| grow(node, slots, seed, count));
    sets.min_by_key(|&(cost, _)| cost).map(|(_, set)| set).unwrap_or_default()
}

fn grow(node: &Node, slots: &[usize], seed: usize, count: usize) -> (Cost, GpuSet) {
    // The remaining slots, each with the cost of adding it.
    let mut others: Vec<(Cost, usize)> =
        slots.iter().filter(|&&slot| slot != seed).map(|&slot| ((0, 0), slot)).collect();
    let (mut total, mut chosen, mut newest) = ((0, 0), vec![seed], seed);
    while chosen.len() < count {
        for (cost, slot) in &mut others {
            let distance = node.slots[newest].gpu.distance_to(&node.slots[*slot].gpu);
            *cost = together(*cost, (distance, distance.into()));
        }
        let Some(nearest) = (0..others.len()).min_by_key(|&at| others[at].0) else { break };
        let (cost, slot) = others.remove(nearest);
        (total, newest) = (together(total, cost), slot);
        chosen.push(slot);
    }
    (total, chosen.into_iter().collect())
}

fn together(one: Cost, other: Cost) -> Cost {
    (one.0.max(other.0), one.1 + other.1)
}
