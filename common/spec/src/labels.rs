//! The labels of nodes, and the constraints that ask for them. Letter case does not count.

use std::collections::BTreeSet;

use crate::ids::check_word;

const MAX_LABELS: usize = 64;

/// Returns the labels in lower case, sorted, and without duplicates.
pub fn parse_labels<'a>(labels: impl IntoIterator<Item = &'a str>) -> Result<Vec<String>, String> {
    let checked = |label: &str| check_word("a label", label, "-_.:=").map(|()| label.to_lowercase());
    let labels = labels.into_iter().map(str::trim).map(checked).collect::<Result<BTreeSet<_>, _>>()?;
    check_count(labels)
}

/// `ib,rack-1|rack-2` asks for `ib` and one of the two racks. Slurm's `&` may stand for the comma.
pub fn parse_constraint(text: &str) -> Result<Vec<String>, String> {
    let needs = text.split([',', '&']).map(|need| Ok(parse_labels(need.split('|'))?.join("|")));
    check_count(needs.collect::<Result<_, String>>()?)
}

fn check_count(labels: BTreeSet<String>) -> Result<Vec<String>, String> {
    match labels.len() {
        ..=MAX_LABELS => Ok(labels.into_iter().collect()),
        count => Err(format!("these are {count} labels, and the most is {MAX_LABELS}; remove some")),
    }
}

pub fn satisfies(labels: &[String], constraint: &[String]) -> bool {
    constraint.iter().all(|need| need.split('|').any(|wanted| labels.iter().any(|label| label == wanted)))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_constraint_needs_every_part_and_any_alternative() {
        let constraint = parse_constraint("IB & rack-1|rack-2").unwrap();
        let suits = |labels: &[&str]| satisfies(&parse_labels(labels.iter().copied()).unwrap(), &constraint);
        assert_eq!([suits(&["ib", "Rack-2"]), suits(&["ib"]), suits(&["rack-1", "rack-2"])], [true, false, false]);
        for text in ["", "a,,b", "a|", "[a*2]", "a b"] {
            assert!(parse_constraint(text).is_err(), "{text}");
        }
    }
}
