//! Resolves `--gpu-memory` and `--mig`.

use std::sync::Arc;

use neap_spec::amount::Amount;
use neap_spec::fraction::{Fraction, FractionKind};
use neap_spec::ids::check_label;
use neap_spec::job::{Association, Shape};
use neap_spec::request::{JobRequest, Totals};

use crate::state::State;

pub fn asks_for_fraction(request: &JobRequest) -> bool {
    request.gpu_memory_bytes > Some(0) || request.mig.as_ref().is_some_and(|profile| !profile.is_empty())
}

/// Gives the shape its fraction, if the request asks for one. The shape must have all its labels by now.
pub fn add_fraction(state: &State, request: &JobRequest, owner: &Association, shape: &mut Shape) -> Result<(), String> {
    let (flag, kind) = match (request.gpu_memory_bytes.unwrap_or(0), request.mig.as_deref().unwrap_or_default()) {
        (0, "") => return Ok(()),
        (0, profile) => {
            check_label("--mig", profile)?;
            ("--mig", FractionKind::Instance { profile: profile.to_lowercase() })
        }
        (_, "") if shape.gpus != 1 => return Err("--gpu-memory asks for a share of one GPU; leave out --gpus".into()),
        (memory, "") => ("--gpu-memory", FractionKind::Share { memory, owner: owner.clone() }),
        _ => return Err("give --gpu-memory or --mig, not both".to_owned()),
    };
    let Totals { total_gpus, gpus_per_process, .. } = request.totals;
    if shape.gpus == 0 || shape.exclusive || total_gpus.or(gpus_per_process).is_some() {
        return Err(format!("{flag} rules out --gpus 0, --exclusive, --total-gpus and --gpus-per-process; drop those"));
    }
    let mut fraction = Fraction { kind, charge: Amount::ONE };
    shape.fraction = Some(Arc::new(fraction.clone()));
    let node_types = state.nodes().node_types_for(shape);
    let gpus = node_types.keys().filter(|each| each.has_labels_for(shape)).flat_map(|each| each.gpus());
    let sizes = gpus.filter(|&gpu| shape.accepts_gpu(gpu)).filter_map(|gpu| fraction.size_on(gpu));
    fraction.charge = sizes.max().unwrap_or(Amount::ONE);
    if request.cores.is_none() {
        shape.cores = fraction.charge.times(state.default_cores(shape.gpus).into()).rounded_up().max(1) as u32;
    }
    shape.fraction = Some(Arc::new(fraction));
    Ok(())
}
