//! Sharing one copy of the terms, the program or the environment that jobs have in common.

use std::collections::VecDeque;
use std::sync::{Arc, Weak};

use neap_spec::job::Terms;
use neap_spec::program::Program;

const REMEMBERED: usize = 4;
const TERMS_REMEMBERED: usize = 64;

/// The cluster's latest terms. They only save memory, so they are neither stored nor compared.
#[derive(Clone, Debug, Default)]
pub struct RecentTerms(VecDeque<Arc<Terms>>);

impl PartialEq for RecentTerms {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl RecentTerms {
    /// Replaces the terms with equal ones that are already in memory.
    pub fn share(&mut self, terms: &mut Arc<Terms>) {
        if let Some(known) = self.0.iter().position(|known| known == terms).and_then(|at| self.0.remove(at)) {
            *terms = known;
        }
        self.0.push_front(terms.clone());
        self.0.truncate(TERMS_REMEMBERED);
    }
}

/// An association's latest programs, and its latest name. They only save memory, so they are neither stored nor compared.
#[derive(Clone, Debug, Default)]
pub struct RecentPrograms(VecDeque<Weak<Program>>, Arc<str>);

impl PartialEq for RecentPrograms {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl RecentPrograms {
    pub fn share_name(&mut self, name: &mut Arc<str>) {
        if self.1 == *name { name.clone_from(&self.1) } else { self.1.clone_from(name) }
    }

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
