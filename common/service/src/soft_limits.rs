//! Carries `ulimit` settings from a step's client to its processes.

use neap_protocol::step::stream::ResourceLimit;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

const CARRIED: [(ResourceLimit, Resource); 5] = [
    (ResourceLimit::Stack, Resource::RLIMIT_STACK),
    (ResourceLimit::OpenFiles, Resource::RLIMIT_NOFILE),
    (ResourceLimit::LockedMemory, Resource::RLIMIT_MEMLOCK),
    (ResourceLimit::CoreFile, Resource::RLIMIT_CORE),
    (ResourceLimit::Processes, Resource::RLIMIT_NPROC),
];

pub fn own() -> Vec<(ResourceLimit, u64)> {
    CARRIED.into_iter().filter_map(|(limit, resource)| Some((limit, getrlimit(resource).ok()?.0))).collect()
}

/// Raises this process's limits, as far as the hard ones allow. It lowers none, since a login node's low limit on
/// locked memory would break InfiniBand.
pub fn raise(wanted: &[(ResourceLimit, u64)]) {
    for (limit, resource) in CARRIED {
        if let Some(&(_, wanted)) = wanted.iter().find(|(each, _)| *each == limit)
            && let Ok((soft, hard)) = getrlimit(resource)
            && wanted > soft
        {
            let _ = setrlimit(resource, wanted.min(hard), hard);
        }
    }
}
