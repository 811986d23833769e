//! Amounts of what Slurm calls trackable resources, such as `cpu=8,mem=16G,node=2`.

use crate::units::format_size;

#[derive(Clone, Copy, Default)]
pub struct Tres {
    pub nodes: u64,
    pub cores: u64,
    pub memory: u64,
    pub gpus: u64,
}

impl Tres {
    /// In the order of `squeue` and `scontrol`. Amounts of 0 are left out.
    pub fn listed(self) -> String {
        let Self { nodes, cores, memory, gpus } = self;
        let amounts = [("cpu", cores), ("mem", memory), ("node", nodes), ("billing", cores), ("gres/gpu", gpus)];
        join(&amounts, format_size)
    }

    /// In `sacct`'s order. A step has no billing.
    pub fn accounted(self, is_billed: bool, size: impl Fn(u64) -> String) -> String {
        let Self { nodes, cores, memory, gpus } = self;
        let billing = if is_billed { cores } else { 0 };
        join(&[("billing", billing), ("cpu", cores), ("gres/gpu", gpus), ("mem", memory), ("node", nodes)], size)
    }
}

pub fn join(amounts: &[(&str, u64)], size: impl Fn(u64) -> String) -> String {
    let describe = |&(name, amount): &(&str, u64)| match name {
        "mem" => format!("mem={}", size(amount)),
        _ => format!("{name}={amount}"),
    };
    amounts.iter().filter(|(_, amount)| *amount > 0).map(describe).collect::<Vec<_>>().join(",")
}
