//! How events drain nodes, and reserve them in advance.

use neap_spec::ids::NodeName;

use super::State;
use crate::state::AdvanceReservation;

impl State {
    pub(super) fn set_drained(&mut self, name: &NodeName, gpu: Option<&str>, drained: bool, reason: &Option<String>) {
        let id = self.node_id(name);
        self.edit_node(id, |node| match gpu {
            None => {
                (node.drained, node.drain_reason) = (drained, reason.clone());
                node.clear_faults();
            }
            Some(uuid) => {
                let slots = node.slots.iter_mut().filter(|slot| slot.is_within(uuid));
                slots.for_each(|slot| slot.set_drained(drained, reason.clone()));
            }
        });
        if gpu.is_none() && !drained {
            self.forget_failures_on(id);
        }
        if gpu.is_none() {
            self.planned_drains.remove(&id);
        }
        self.touch_models_on(id);
    }

    pub(super) fn set_advance_reservation(&mut self, name: &str, new: Option<AdvanceReservation>) {
        let old = self.advance_reservations.remove(name);
        self.advance_reservations.extend(new.clone().map(|new| (name.to_owned(), new)));
        for node in old.iter().chain(&new).flat_map(|each| &each.nodes) {
            let id = self.node_id(node);
            let in_maintenance = self.active_reservation(id).is_some_and(|(_, each)| each.is_maintenance());
            self.edit_node(id, |node| node.in_maintenance = in_maintenance);
            self.touch_models_on(id);
        }
        self.touched.accounts.extend(self.index.waiting.iter().cloned());
    }
}
