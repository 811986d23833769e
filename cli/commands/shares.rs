//! `shares`.

use anyhow::Result;
use neap_protocol::api::ShareView;

use super::Context;
use crate::print::{self, or_dash};

pub async fn list(context: &Context) -> Result<()> {
    let tree: Vec<ShareView> = context.client.get("/v1/shares").await?;
    context.show(&tree, |tree| {
        let depths: Vec<u32> = tree.iter().map(|each| each.depth).collect();
        let rows = tree.iter().zip(branches(&depths)).map(|(each, branch)| {
            vec![
                format!("{branch}{}", each.user.clone().unwrap_or_else(|| format!("{}/", each.bank))),
                each.shares.to_string(),
                format!("{:.1}%", each.part_of_shares * 100.0),
                format!("{:.1}", each.usage_hours),
                format!("{:.1}%", each.part_of_usage * 100.0),
                or_dash(each.fair_share.map(|share| format!("{share:.3}"))),
            ]
        });
        let headings = ["BANK/ OR USER", "SHARES", "OF SIBLINGS'", "USAGE (HOURS)", "OF SIBLINGS'", "FAIR SHARE"];
        print::table(&headings, std::iter::once(vec!["root/".to_owned()]).chain(rows))
    })
}

/// Returns the tree-drawing prefix of each row, for a tree listed depth first from depth 1.
fn branches(depths: &[u32]) -> Vec<String> {
    // Going backwards, a level is open once a later sibling has been seen on it.
    let mut is_open: Vec<bool> = Vec::new();
    let mut draw = |&depth: &u32| {
        is_open.resize(depth as usize, false);
        let Some((own, above)) = is_open.split_last_mut() else { return String::new() };
        let trunks = above.iter().map(|&open| if open { "│  " } else { "   " });
        trunks.chain([if std::mem::replace(own, true) { "├─ " } else { "└─ " }]).collect()
    };
    let mut lines: Vec<String> = depths.iter().rev().map(&mut draw).collect();
    lines.reverse();
    lines
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_trunk_runs_on_only_to_a_later_sibling() {
        let lines = ["├─ ", "│  ├─ ", "│  └─ ", "│     └─ ", "└─ ", "   └─ "];
        assert_eq!(super::branches(&[1, 2, 2, 3, 1, 2]), lines);
    }
}
