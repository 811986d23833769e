//! Another scheduler's accounts as a policy: flux-accounting's CSV export, or a dump from Slurm's `sacctmgr`.

mod draft;
mod flux;
mod slurm;

use draft::{Draft, Place};
use neap_policy::Policy;
use neap_spec::problem::Problem;

#[derive(Clone, Debug, PartialEq)]
pub struct Imported {
    pub policy: Policy,
    /// What was left out, or means something else in neap: one sentence each.
    pub not_carried: Vec<String>,
}

/// Problems, each with the name of its file.
type Refusals = Vec<(String, Problem)>;

/// Each file is a name for messages, and text that has been through `text_file::decode`.
pub fn parse(files: &[(&str, &str)]) -> Result<Imported, Vec<(String, Problem)>> {
    let top = |file| Place { file, line: 1 };
    let Some(&(first, _)) = files.first() else {
        return Err(vec![top("").refusal("there is nothing to import; name the exported files")]);
    };
    let mut draft = Draft::default();
    match files.iter().find(|(_, text)| slurm::is_dump(text)) {
        Some(&(file, text)) if files.len() == 1 => slurm::read(file, text, &mut draft)?,
        Some(&(file, _)) => {
            return Err(vec![top(file).refusal("a dump from sacctmgr is a whole cluster; import it by itself")]);
        }
        None => flux::read(files, &mut draft)?,
    }
    draft.finish().map_err(|message| vec![top(first).refusal(message)])
}
