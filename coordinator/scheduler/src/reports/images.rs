//! Pins a job's image to the first digest that one of its tasks has found.

use neap_spec::ids::TaskId;
use neap_spec::image::is_digest;

use crate::decider::Decider;
use crate::state::Event;

pub fn image_resolved(decider: &mut Decider, task: TaskId, digest: &str) {
    let state = decider.state();
    let Some(task) = state.tasks().get(&task).filter(|task| state.image_digest(task).is_none()) else { return };
    let (job, version) = (state.array_or_self(&state.jobs()[&task.job]), task.replica.version);
    if task.is_occupying() && is_digest(digest) && job.version(version).0.options.image.is_some() {
        decider.emit(Event::ImagePinned { job: job.id, version, digest: digest.to_owned() });
    }
}
