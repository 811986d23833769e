//! Puts notifications in the outbox, in the same event as what they tell of. So none is lost, and none is made twice.

use neap_spec::ids::JobId;
use neap_spec::notify::{Occasion, Recipient};
use neap_spec::units::format_seconds;

use super::{State, edit_shared};
use crate::state::{Message, Notice, Outcome};

impl State {
    pub(super) fn is_asked(&self, id: JobId, occasion: Occasion) -> bool {
        self.array_or_self(&self.jobs[&id]).spec.notify.as_ref().is_some_and(|notify| notify.on.contains(&occasion))
    }

    pub(super) fn notify_if_asked(&mut self, id: JobId, any_of: &[Occasion], event: &str, summary: &str, detail: &str) {
        if any_of.iter().any(|&occasion| self.is_asked(id, occasion)) {
            self.notify_owner(id, event, summary, detail);
        }
    }

    /// Tells the owner of a threat to a guaranteed job, unless they have asked to hear of nothing.
    pub(super) fn notify_unasked(&mut self, id: JobId, event: &str, summary: &str, detail: &str) {
        if self.array_or_self(&self.jobs[&id]).spec.notify.as_ref().is_none_or(|notify| !notify.on.is_empty()) {
            self.notify_owner(id, event, summary, detail);
        }
    }

    pub(super) fn notify_of_running(&mut self, id: JobId) {
        if self.is_asked(id, Occasion::Start) {
            let job = &self.jobs[&id];
            let first = self.tasks_of(job).next().map(|task| format!(", on {}", self.nodes[task.node].name));
            let detail = format!("attempt {}{}", job.attempt, first.unwrap_or_default());
            self.notify_owner(id, Occasion::Start.word(), "has started", &detail);
        }
    }

    /// An array tells of its end for all its elements.
    pub(super) fn notify_of_end(&mut self, id: JobId, outcome: &Outcome) {
        let job = &self.jobs[&id];
        if job.spec.notify.is_none() {
            return;
        }
        let (occasion, summary, cause) = match outcome {
            Outcome::Succeeded => (Occasion::End, "has succeeded", None),
            Outcome::Cancelled => (Occasion::End, "was cancelled", None),
            Outcome::Failed { message, .. } => (Occasion::Fail, "has failed", Some(message.clone())),
            Outcome::TimedOut { .. } => (Occasion::Fail, "has failed", Some("it reached its time limit".to_owned())),
            Outcome::Unmet { message } => (Occasion::Fail, "was cancelled", Some(message.clone())),
        };
        let counts = job.elements.as_ref().map(|elements| {
            let size = elements.succeeded as usize + elements.unsuccessful.len();
            format!("{} of its {size} elements succeeded", elements.succeeded)
        });
        let run =
            job.started_at.map(|start| format!("it ran for {}", format_seconds(self.wall_time().since(start.wall))));
        let detail = Vec::from_iter([cause, counts, run].into_iter().flatten()).join("; ");
        self.notify_if_asked(id, &[occasion, Occasion::End], occasion.word(), summary, &detail);
    }

    /// Of an array's elements, only the first to meet each event is told of.
    fn notify_owner(&mut self, id: JobId, event: &str, summary: &str, detail: &str) {
        let element = self.jobs[&id].spec.element;
        let whole = edit_shared(&mut self.jobs, element.map_or(id, |element| element.array));
        if element.is_some() && !whole.elements.get_or_insert_default().notified.insert(event.to_owned()) {
            return;
        }
        let (label, more) = match element {
            Some(element) => (element.to_string(), "; other elements may follow, with no further message"),
            None => (id.to_string(), ""),
        };
        let message = Message {
            event: event.to_owned(),
            job: Some((whole.id, whole.association().clone())),
            node: None,
            summary: format!("Job {label} ({}) {summary}", whole.spec.name),
            detail: format!("{detail}{more}"),
        };
        let mut recipients = whole.spec.notify.as_ref().map(|notify| notify.to.clone()).unwrap_or_default();
        if recipients.is_empty() {
            // A name such as `DOMAIN\user` is no address.
            recipients.extend(whole.association().user.parse().ok().filter(|each: &Recipient| each.url().is_none()));
        }
        self.add_notices(recipients, &message);
    }

    pub(super) fn add_notices(&mut self, recipients: Vec<Recipient>, message: &Message) {
        let at = self.wall_time();
        recipients.into_iter().for_each(|to| self.outbox.add(Notice { at, to, message: message.clone() }));
    }
}
