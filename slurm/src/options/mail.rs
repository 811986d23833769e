//! `--mail-type` and `--mail-user`. A script runs whatever they say, since many keep a template's placeholder.

use neap_spec::notify::{Occasion, Recipient};
use neap_spec::request::JobRequest;

use super::Options;
use crate::print;

impl Options {
    pub(super) fn add_mail(&self, request: &mut JobRequest) {
        let types = self.text("mail-type").unwrap_or_default();
        let occasions = Vec::from_iter(types.split(',').flat_map(occasions_of).map(Occasion::to_string));
        let users = self.text("mail-user").unwrap_or_default();
        let users = Vec::from_iter(users.split(',').map(str::trim).filter(|user| !user.is_empty()).map(str::to_owned));
        if occasions.is_empty() {
            return;
        }
        match users.iter().find(|user| !matches!(user.parse(), Ok(Recipient::Mail(_)))) {
            Some(user) => print::note(format_args!("--mail-user: {user:.80?} is no address, so no mail is sent")),
            None => (request.notify, request.notify_to) = (occasions, users),
        }
    }
}

fn occasions_of(word: &str) -> &'static [Occasion] {
    match word.trim().to_uppercase().as_str() {
        "" | "NONE" => &[],
        "BEGIN" => &[Occasion::Start],
        "END" => &[Occasion::End],
        "FAIL" | "TIME_LIMIT" | "INVALID_DEPEND" => &[Occasion::Fail],
        "REQUEUE" => &[Occasion::Preempt],
        "ALL" => &[Occasion::Start, Occasion::End, Occasion::Preempt],
        other => {
            print::note(format_args!(
                "--mail-type: {other:.40} is ignored; neap has BEGIN, END, FAIL, REQUEUE and ALL"
            ));
            &[]
        }
    }
}
