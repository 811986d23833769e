//! Which leader wrote each stretch of the journal.
//!
//! A journal that was rolled back reaches the same sequence numbers again, under another writer. The terms tell a
//! position in this history from one in a history that was lost.

use std::collections::VecDeque;

use neap_protocol::wire::Position;
use serde::{Deserialize, Serialize};

const MAX_TERMS: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TermHistory {
    /// The epoch of the journal, which rises with each restore. It is 0 before the first.
    pub era: u64,
    /// The latest terms of this era, oldest first.
    pub terms: VecDeque<Term>,
    /// The sequence of the last entry that was a decision.
    pub decided: u64,
}

/// The stretch of the journal that one leader wrote.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Term {
    /// The sequence of the term's first entry.
    pub first: u64,
    /// A random id, made at the takeover.
    pub writer: String,
    /// The leader's URL, or its host and socket. It is empty for a restore, which sends no heartbeats.
    #[serde(rename = "seat")]
    pub address: String,
}

impl TermHistory {
    pub fn add_decision(&mut self, sequence: u64, writer: &str, address: Option<&str>) {
        self.decided = sequence;
        if self.terms.back().is_none_or(|term| term.writer != writer) {
            self.terms.push_back(Term {
                first: sequence,
                writer: writer.into(),
                address: address.unwrap_or_default().into(),
            });
        }
        if self.terms.len() > MAX_TERMS {
            self.terms.pop_front();
        }
    }

    pub fn position(&self) -> Option<Position> {
        Some(Position { era: self.era, sequence: self.decided, writer: self.terms.back()?.writer.clone() })
    }

    /// The last position of the same writer that this history includes, or `None` if it does not include `position`.
    ///
    /// A restore is taken to include everything before it.
    pub fn last_shared(&self, position: &Position) -> Option<Position> {
        let is_forgotten = self.terms.len() == MAX_TERMS && position.sequence < self.terms[0].first;
        let sequence = match self.terms.iter().rposition(|term| term.writer == position.writer) {
            Some(term) => self.terms.get(term + 1).map_or(self.decided, |next| next.first - 1),
            None if position.era < self.era || position.era == self.era && is_forgotten => u64::MAX,
            None => return None,
        };
        (position.sequence <= sequence).then(|| Position { sequence, ..position.clone() })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_sequence_that_another_writer_reached_again_is_not_in_the_history() {
        let mut history = TermHistory { era: 5, ..TermHistory::default() };
        [(1, "a"), (4, "a"), (7, "b"), (9, "b")]
            .iter()
            .for_each(|(at, writer)| history.add_decision(*at, writer, None));
        let last_shared = |era, sequence, writer: &str| {
            history
                .last_shared(&Position { era, sequence, writer: writer.into() })
                .map(|last_shared| last_shared.sequence)
        };
        assert_eq!(
            [last_shared(5, 4, "a"), last_shared(5, 7, "b"), last_shared(4, 99, "z")],
            [Some(6), Some(9), Some(u64::MAX)]
        );
        assert_eq!(
            [last_shared(5, 8, "a"), last_shared(5, 10, "b"), last_shared(5, 2, "z"), last_shared(6, 1, "z")],
            [None; 4]
        );
    }
}
