//! How Slurm writes counts, and lists of trackable resources (TRES).

/// Reads a count such as `8`, or `1.50K` for 1536.
pub fn count(text: &str) -> Option<u32> {
    let Some(kibi) = text.strip_suffix(['K', 'k']) else { return text.parse().ok() };
    let count = (kibi.parse::<f64>().ok()? * 1024.0).round();
    (0.0..=u32::MAX.into()).contains(&count).then_some(count as u32)
}

#[derive(Clone, Copy, PartialEq)]
pub enum Resource<'a> {
    Cpus,
    Nodes,
    Gpus,
    GpusOfType(&'a str),
    Other(&'a str),
}

/// Splits a lower-case list such as `cpu=8,gres/gpu:a100=2`. Returns `None` if it is malformed.
pub fn resources(list: &str) -> Option<Vec<(Resource<'_>, &str)>> {
    let items = list.split(',').map(str::trim).filter(|item| !item.is_empty());
    items.map(|item| item.split_once('=').map(|(name, amount)| (resource(name.trim()), amount.trim()))).collect()
}

fn resource(name: &str) -> Resource<'_> {
    match name {
        "cpu" => Resource::Cpus,
        "node" => Resource::Nodes,
        "gres/gpu" => Resource::Gpus,
        _ => name.strip_prefix("gres/gpu:").map_or(Resource::Other(name), Resource::GpusOfType),
    }
}
