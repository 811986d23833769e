//! Only the replica that made a response knows it. So the id that a client sees names the job and the replica too, and
//! any gateway can find them without remembering anything.

use hyper::Uri;
use memchr::memmem;
use neap_spec::ids::{JobId, TaskId};

use crate::openai::Object;

pub const PATH: &str = "/v1/responses";
const PREFIX: &str = "resp_";
const TAGGED_PREFIX: &str = "resp_neap";
const ID_FIELDS: [&str; 3] = ["\"id\":", "\"previous_response_id\":", "\"response_id\":"];

/// Splits text that begins with a tagged id into its job, its replica, and the text without the tag.
fn untag(text: &str) -> Option<(JobId, TaskId, String)> {
    let (job, rest) = text.strip_prefix(TAGGED_PREFIX)?.split_once('-')?;
    let (task, rest) = rest.split_once('-')?;
    Some((JobId(job.parse().ok()?), TaskId(task.parse().ok()?), format!("{PREFIX}{rest}")))
}

fn in_path(path: &str) -> Option<(JobId, TaskId, String)> {
    untag(path.strip_prefix(PATH)?.strip_prefix('/')?)
}

pub fn is_about_one(path: &str) -> bool {
    path.strip_prefix(PATH).is_some_and(|rest| rest.len() > 1 && rest.starts_with('/'))
}

pub fn job_in_path(path: &str) -> Option<JobId> {
    Some(in_path(path)?.0)
}

/// Gives the path the server's own id, and returns the replica that has it.
pub fn untag_path(uri: &mut Uri) -> Option<TaskId> {
    let (_, task, rest) = in_path(uri.path())?;
    *uri = super::origin_form(&format!("{PATH}/{rest}"), uri.query());
    Some(task)
}

/// Does the same for the response that a request follows.
pub fn untag_previous(request: &mut Object) -> Option<TaskId> {
    let (_, task, rest) = untag(request.raw("previous_response_id")?.strip_prefix('"')?)?;
    request.set("previous_response_id", format!("\"{rest}"));
    Some(task)
}

/// Tags the ids of responses in JSON, or in whole events. A quote inside a string is escaped, so text is left alone.
pub fn tag(json: &[u8], job: JobId, task: TaskId) -> Vec<u8> {
    let (mut tagged, mut copied) = (Vec::with_capacity(json.len() + 64), 0);
    for at in memmem::find_iter(json, "\"resp_") {
        let ends_with_key = |key: &&str| {
            json[..at].trim_ascii_end().strip_suffix(key.as_bytes()).is_some_and(|before| !before.ends_with(b"\\"))
        };
        if ID_FIELDS.iter().any(ends_with_key) && !json[at + 1..].starts_with(TAGGED_PREFIX.as_bytes()) {
            tagged.extend(&json[copied..=at]);
            tagged.extend(format!("{TAGGED_PREFIX}{job}-{task}-").bytes());
            copied = at + 1 + PREFIX.len();
        }
    }
    tagged.extend(&json[copied..]);
    tagged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_ids_of_responses_are_tagged_and_a_tag_comes_off_again() {
        let others = r#""text":"\"id\": \"resp_b\"","note":"resp_c","output":[{"id":"msg_d"}]"#;
        let tagged = tag(format!(r#"{{"id": "resp_a-1",{others}}}"#).as_bytes(), JobId(7), TaskId(12));
        assert_eq!(String::from_utf8(tagged).unwrap(), format!(r#"{{"id": "resp_neap7-12-a-1",{others}}}"#));

        let mut uri = Uri::from_static("/v1/responses/resp_neap7-12-a-1/cancel?x=1");
        assert_eq!((job_in_path(uri.path()), untag_path(&mut uri)), (Some(JobId(7)), Some(TaskId(12))));
        assert_eq!(uri, "/v1/responses/resp_a-1/cancel?x=1");
        assert_eq!(untag_path(&mut uri), None);
    }
}
