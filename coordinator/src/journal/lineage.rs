//! Who wrote which stretch of the journal. It tells a position in this history from one in a history that was lost.

use std::collections::VecDeque;

use neap_protocol::wire::Position;
use serde::{Deserialize, Serialize};

const MOST_TERMS: usize = 1000;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Lineage {
    /// Rises with each restore.
    pub era: u64,
    pub terms: VecDeque<Term>,
    /// The last entry that was a decision.
    pub decided: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Term {
    pub first: u64,
    pub writer: String,
    /// The URL of the leader, or its host and socket. It is empty for a writer that never beats.
    pub seat: String,
}

impl Lineage {
    pub fn add_decision(&mut self, sequence: u64, writer: &str, seat: Option<&str>) {
        self.decided = sequence;
        if self.terms.back().is_none_or(|term| term.writer != writer) {
            self.terms.push_back(Term {
                first: sequence,
                writer: writer.into(),
                seat: seat.unwrap_or_default().into(),
            });
        }
        if self.terms.len() > MOST_TERMS {
            self.terms.pop_front();
        }
    }

    pub fn position(&self) -> Option<Position> {
        Some(Position { era: self.era, sequence: self.decided, writer: self.terms.back()?.writer.clone() })
    }

    /// The furthest position of the same writer that this history accounts for, if it accounts for `position`.
    /// A restore accounts for everything before it, as best it can.
    pub fn reach(&self, position: &Position) -> Option<Position> {
        let is_forgotten = self.terms.len() == MOST_TERMS && position.sequence < self.terms[0].first;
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
        let mut lineage = Lineage { era: 5, ..Lineage::default() };
        [(1, "a"), (4, "a"), (7, "b"), (9, "b")]
            .iter()
            .for_each(|(at, writer)| lineage.add_decision(*at, writer, None));
        let reach = |era, sequence, writer: &str| {
            lineage.reach(&Position { era, sequence, writer: writer.into() }).map(|reach| reach.sequence)
        };
        assert_eq!([reach(5, 4, "a"), reach(5, 7, "b"), reach(4, 99, "z")], [Some(6), Some(9), Some(u64::MAX)]);
        assert_eq!([reach(5, 8, "a"), reach(5, 10, "b"), reach(5, 2, "z"), reach(6, 1, "z")], [None; 4]);
    }
}
