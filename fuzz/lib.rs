//! What several targets share, and the gateway's private modules that can be built by themselves.

use neap_slurm::options::Options;

#[path = "../gateway/src/openai/mod.rs"]
pub mod openai;

/// Whether the options name a file or an account. No target may read those: a device could block for ever, and a
/// failure would not repeat on another host.
pub fn names_something_on_the_host(options: &Options) -> bool {
    let is_file = |name| options.text(name).is_some_and(|list| list.contains('/'));
    options.has("nodefile") || options.has("uid") || is_file("nodelist") || is_file("exclude")
}
