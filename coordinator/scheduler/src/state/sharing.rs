//! Sharing one copy of the program or the environment that an association's jobs have in common.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use neap_spec::program::Program;

const REMEMBERED: usize = 4;

/// An association's latest programs. They only save memory, so they are neither stored nor compared.
#[derive(Clone, Debug, Default)]
pub struct RecentPrograms(VecDeque<Weak<Program>>);

impl PartialEq for RecentPrograms {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl RecentPrograms {
    /// Replaces the program, or else its environment, with an equal one that is already in memory.
    pub fn share(&mut self, program: &mut Arc<Program>) {
        let mut recent = self.0.iter().map(Weak::upgrade).enumerate();
        let alike =
            recent.find_map(|(at, known)| Some((at, known.filter(|it| it.environment == program.environment)?)));
        if let Some((at, known)) = alike {
            self.0.remove(at);
            if known == *program {
                *program = known;
            } else {
                Arc::make_mut(program).environment.clone_from(&known.environment);
            }
        }
        self.0.push_front(Arc::downgrade(program));
        self.0.truncate(REMEMBERED);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_programs_and_environments_are_kept_once_though_others_come_between() {
        let mut recent = RecentPrograms::default();
        let [first, other, same, alike] = [("a", "1"), ("a", "2"), ("a", "1"), ("b", "1")].map(|(command, value)| {
            let environment = Some(Arc::new(vec![("X".into(), value.into())]));
            let mut program = Arc::new(Program { command: vec![command.into()], environment, ..Program::default() });
            recent.share(&mut program);
            program
        });
        let place = |program: &Program| program.environment.as_ref().map(Arc::as_ptr);
        assert!(Arc::ptr_eq(&first, &same));
        assert_eq!((place(&alike), &alike.command), (place(&first), &vec!["b".into()]));
        assert_eq!(other.variables().next(), Some(&("X".into(), "2".into())));
    }
}
