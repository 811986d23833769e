//! The lines of a script that edit the policy.

use std::collections::BTreeMap;

use neap_policy::Policy;

use super::Options;

/// The policy's tables, each with its position in the file, keyed by their headings.
#[derive(Clone, Default)]
pub struct Tables(BTreeMap<String, (usize, BTreeMap<String, String>)>);

impl Tables {
    pub fn edit(&mut self, verb: &str, subject: &str, options: &mut Options) -> Policy {
        let (user, bank) = subject.split_once('@').unwrap_or((subject, "default"));
        let head = match verb {
            "set" => "[scheduling]".to_owned(),
            "weights" => "[priority]".to_owned(),
            "notifications" => "[notifications]".to_owned(),
            "defaults" => "[defaults]".to_owned(),
            "bank" | "queue" => format!("[[{verb}]]\nname = {subject:?}"),
            _ => format!("[[association]]\nuser = {user:?}\nbank = {bank:?}"),
        };
        let position = self.0.len();
        let (_, table) = self.0.entry(head).or_insert((position, BTreeMap::new()));
        for (key, value) in std::mem::take(&mut options.0) {
            let is_bare = value.parse::<u32>().is_ok() || value == "true" || value.starts_with('[');
            table.insert(key.to_owned(), if is_bare { value.to_owned() } else { format!("{value:?}") });
        }
        let in_order: BTreeMap<_, _> =
            self.0.iter().map(|(head, (position, table))| (position, (head, table))).collect();
        let lines = in_order.into_values().flat_map(|(head, table)| {
            std::iter::once(head.clone()).chain(table.iter().map(|(key, value)| format!("{key} = {value}")))
        });
        Policy::parse(&lines.collect::<Vec<_>>().join("\n")).unwrap()
    }
}
