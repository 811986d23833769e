//! The GPU inventory: the GPUs' identities and faults, kept across probes and restarts of the agent.

use std::collections::{BTreeMap, BTreeSet};

use neap_spec::hardware::{Fault, Gpu, GpuCondition, MAX_GPUS_PER_NODE};
use neap_spec::text::counted;
use serde::{Deserialize, Serialize};

use super::nvml::SeenGpu;
use super::readiness::Recovery;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Inventory {
    boot: String,
    /// The GPUs as last seen. One that has fallen off the bus no longer reports its UUID.
    gpus: Vec<Gpu>,
    /// This field and the following ones are keyed by UUID.
    faults: BTreeMap<String, Fault>,
    lasting: BTreeSet<String>,
    uncorrectable_errors: BTreeMap<String, u64>,
    recoveries: BTreeMap<String, Recovery>,
}

impl Inventory {
    /// Returns the inventory for this boot. A reboot resets every GPU, so only lasting faults survive one.
    pub fn for_boot(mut self, boot: String) -> Self {
        if self.boot == boot {
            return self;
        }
        self.faults.retain(|uuid, _| self.lasting.contains(uuid));
        Self { boot, faults: self.faults, lasting: self.lasting, ..Self::default() }
    }

    pub fn has_gpus(&self) -> bool {
        !self.gpus.is_empty()
    }

    pub fn fault(&self, uuid: &str) -> Option<Fault> {
        self.faults.get(uuid).cloned()
    }

    pub fn reports_recovery_action(&self, uuid: &str) -> bool {
        self.recoveries.contains_key(uuid)
    }

    /// Records a GPU's recovery action, and returns whether it has changed.
    pub fn note_recovery(&mut self, uuid: &str, recovery: Recovery) -> bool {
        self.recoveries.insert(uuid.to_owned(), recovery) != Some(recovery)
    }

    /// The GPUs to report while the driver does not answer, if one has a fault, which is probably the cause.
    pub fn last_known_if_faulty(&self) -> Option<Vec<Gpu>> {
        let gpu = |gpu: &Gpu| Gpu {
            condition: GpuCondition::Unknown,
            obstacle: None,
            fault: self.fault(&gpu.uuid),
            ..gpu.clone()
        };
        let gpus: Vec<Gpu> = self.gpus.iter().map(gpu).collect();
        gpus.iter().any(|gpu| gpu.fault.is_some()).then_some(gpus)
    }

    pub fn add_fault(&mut self, uuid: &str, reason: String, is_lasting: bool) {
        tracing::error!("{uuid} is out of service: {reason}");
        self.faults.insert(uuid.to_owned(), Fault::now(reason));
        self.lasting.extend(is_lasting.then(|| uuid.to_owned()));
    }

    /// Records a probe, and returns the GPUs. Those that did not answer keep their known identity. Those that have
    /// vanished are added as lost, if they are `missed`.
    pub fn update(
        &mut self,
        answers: Vec<Result<SeenGpu, GpuCondition>>,
        missed: impl Fn(&str) -> bool,
    ) -> Vec<SeenGpu> {
        let mut absent = self.gpus.clone();
        absent.retain(|known| answers.iter().flatten().all(|seen| seen.gpu.uuid != known.uuid));
        let mut name = |index, condition| {
            let known = absent.iter().position(|known| known.index == index).map(|at| absent.remove(at));
            let nameless =
                || Gpu { uuid: format!("unknown-{index}"), model: "unknown model".to_owned(), ..Gpu::default() };
            SeenGpu {
                gpu: Gpu { index, condition, obstacle: None, ..known.unwrap_or_else(nameless) },
                ..SeenGpu::default()
            }
        };
        let mut gpus: Vec<SeenGpu> = (0..)
            .zip(answers)
            .map(|(index, answer)| answer.unwrap_or_else(|condition| name(index, condition)))
            .collect();
        let gone = absent.into_iter().filter(|known| !known.uuid.starts_with("unknown-") && missed(&known.uuid));
        for (index, known) in (gpus.len()..MAX_GPUS_PER_NODE).zip(gone) {
            let gpu = Gpu { index: index as u32, condition: GpuCondition::Lost, obstacle: None, ..known };
            gpus.push(SeenGpu { gpu, ..SeenGpu::default() });
        }
        gpus.iter().for_each(|seen| self.check_for_faults(seen));
        self.gpus = gpus.iter().map(|seen| seen.gpu.clone()).collect();
        gpus
    }

    fn check_for_faults(&mut self, SeenGpu { gpu, uncorrectable_errors, .. }: &SeenGpu) {
        let is_lost = |each: &Gpu| each.uuid == gpu.uuid && each.condition == GpuCondition::Lost;
        if is_lost(gpu) && !self.gpus.iter().any(is_lost) {
            self.add_fault(&gpu.uuid, Fault::LOST.to_owned(), false);
        }
        if let Some(count) = *uncorrectable_errors
            && count > self.uncorrectable_errors.insert(gpu.uuid.clone(), count).unwrap_or(0)
        {
            self.add_fault(&gpu.uuid, counted(count, "uncorrectable ECC error"), false);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_lasting_fault_outlives_a_reboot() {
        let mut inventory = Inventory::default().for_boot("first".to_owned());
        inventory.add_fault("passing", "XID 48".to_owned(), false);
        inventory.add_fault("lasting", "XID 64".to_owned(), true);
        let faulty = |inventory: &Inventory| ["passing", "lasting"].map(|uuid| inventory.fault(uuid).is_some());
        assert_eq!(faulty(&inventory.clone().for_boot("first".to_owned())), [true, true]);
        assert_eq!(faulty(&inventory.for_boot("second".to_owned())), [false, true]);
    }
}
