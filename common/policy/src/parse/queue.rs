//! Reads and checks a `[[queue]]` table.

use neap_files::toml_reader::Fields;
use neap_spec::job::JobKind;
use neap_spec::labels::parse_constraint;

use super::{missing_bank, read_limits};
use crate::{Limit, Policy, Queue};

pub fn read_queue(table: &mut Fields, policy: &mut Policy) {
    let name = table.required_name("name");
    let labels = table.names("labels");
    let labels = labels.iter().map(|label| parse_constraint(label).map_err(|problem| table.problem("labels", problem)));
    let queue = Queue {
        labels: labels.flatten().flatten().collect(),
        default: table.flag("default").unwrap_or(false),
        priority: table.number("priority").unwrap_or(0),
        kind: table.choice("kind", [("training", JobKind::Training), ("inference", JobKind::Inference)]),
        banks: table.names("banks"),
        default_time: table.duration("default_time"),
        max_time: table.duration("max_time"),
        limits: read_limits(table, &Limit::HOLDING),
    };
    for bank in queue.banks.iter().filter(|bank| !policy.has_bank(bank)) {
        table.problem("banks", missing_bank(bank));
    }
    for (key, time) in [("default_time", queue.default_time), ("max_time", queue.max_time)] {
        if time.is_some_and(|time| time.is_zero()) {
            table.problem(key, format!("a {key} of 0 would stop every job at once; leave it out for no limit"));
        }
    }
    if queue.default_time.zip(queue.max_time).is_some_and(|(default, max)| default > max) {
        table.problem("default_time", "default_time is above max_time; lower it".to_owned());
    }
    if queue.kind == Some(JobKind::Inference) && queue.max_time.is_some() {
        table.problem("max_time", "inference never ends, so this queue would take nothing; remove max_time".to_owned());
    }
    if let Some((other, _)) = policy.queues.iter().find(|(_, other)| other.default && queue.default) {
        table.problem("default", format!("the queue {other:?} is the default already; keep one `default = true`"));
    }
    let Some(name) = name else { return };
    if policy.queues.insert(name.clone(), queue).is_some() {
        table.problem("name", format!("the queue {name:?} is defined twice; merge the two tables"));
    }
}
