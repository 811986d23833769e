//! Turns another scheduler's accounts into a policy: flux-accounting's CSV export, or a dump from Slurm's `sacctmgr`.

mod draft;
mod flux;
mod slurm;

use draft::{Draft, Location};
use neap_policy::Policy;
use neap_spec::problem::Problem;

#[derive(Clone, Debug, PartialEq)]
pub struct Imported {
    pub policy: Policy,
    /// One sentence for each thing that was left out, or that means something else in neap.
    pub not_carried: Vec<String>,
}

/// A problem, with the name of its file.
type Refusal = (String, Problem);
type Refusals = Vec<Refusal>;

/// Each file is its name, for messages, and its text from `text_file::decode`.
pub fn parse(files: &[(&str, &str)]) -> Result<Imported, Vec<(String, Problem)>> {
    let first_line = |file| Location { file, line: 1 };
    let Some(&(first, _)) = files.first() else {
        return Err(vec![first_line("").refusal("there is nothing to import; name the exported files")]);
    };
    let mut draft = Draft::default();
    match files.iter().find(|(_, text)| slurm::is_dump(text)) {
        Some(&(file, text)) if files.len() == 1 => slurm::read(file, text, &mut draft)?,
        Some(&(file, _)) => {
            return Err(vec![first_line(file).refusal("a dump from sacctmgr is a whole cluster; import it by itself")]);
        }
        None => flux::read(files, &mut draft)?,
    }
    draft.finish().map_err(|message| vec![first_line(first).refusal(message)])
}
