//! All users' tokens and banks, by which gateways know their callers. They go in pages, so that any number fits and a
//! change sends little.

use std::collections::BTreeMap;
use std::sync::Arc;

use neap_protocol::codec;
use neap_protocol::routes::{TokenHolder, TokenPage};
use neap_scheduler::{State, Tokens};
use neap_service::token;

/// The most bytes of pages in one message, unless a single page is larger.
const MAX_BYTES: usize = 256 << 10;

/// A digest for each page that is not empty.
pub type Digests = BTreeMap<u8, u64>;

#[derive(Default)]
pub struct TokenPages {
    /// The state's own `Arc`. The state replaces it on a change, so comparing pointers detects one.
    tokens: Arc<Tokens>,
    pub has_new_policy: bool,
    /// Each page, and its size in a message.
    pages: BTreeMap<u8, (TokenPage, usize)>,
    pub digests: Digests,
}

impl TokenPages {
    /// Returns whether a page has changed.
    pub fn refresh(&mut self, state: &State) -> bool {
        if Arc::ptr_eq(&self.tokens, state.tokens()) && !self.has_new_policy {
            return false;
        }
        let mut by_user = BTreeMap::<&str, BTreeMap<_, _>>::new();
        for (hash, token) in state.tokens().iter() {
            by_user.entry(&token.user).or_default().insert(hash.clone(), token.expires_at);
        }
        let mut by_page = BTreeMap::<u8, Vec<_>>::new();
        for (user, tokens) in by_user {
            let holder = TokenHolder { user: user.to_owned(), banks: state.policy().banks_above(user), tokens };
            by_page.entry(crc32fast::hash(user.as_bytes()) as u8).or_default().push(holder);
        }
        let with_digest = |(number, users)| {
            let bytes = codec::encode(&users);
            (number, (TokenPage { digest: token::hash(&bytes).prefix(), users }, bytes.len()))
        };
        let pages: BTreeMap<_, _> = by_page.into_iter().map(with_digest).collect();
        let digests = pages.iter().map(|(&number, (page, _))| (number, page.digest)).collect();
        let earlier =
            std::mem::replace(self, Self { tokens: state.tokens().clone(), has_new_policy: false, pages, digests });
        earlier.digests != self.digests
    }

    pub fn digest(&self) -> u64 {
        self.digests.values().fold(0, |all, digest| all ^ digest)
    }

    /// The first pages that differ from those of any of a gateway's instances.
    pub fn lacked_by<'a>(&self, instances: impl Iterator<Item = &'a Digests>) -> BTreeMap<u8, TokenPage> {
        let outdated: Vec<_> = instances.filter(|&its| *its != self.digests).collect();
        let is_lacked = |number: &u8| outdated.iter().any(|its| its.get(number) != self.digests.get(number));
        let (mut lacked, mut size) = (BTreeMap::new(), 0);
        for number in (0..=u8::MAX).filter(is_lacked) {
            let (page, bytes) = self.pages.get(&number).cloned().unwrap_or_default();
            size += bytes;
            if size > MAX_BYTES && !lacked.is_empty() {
                break;
            }
            lacked.insert(number, page);
        }
        lacked
    }
}

#[cfg(test)]
mod tests {
    use neap_protocol::token::TokenHash;
    use neap_scheduler::{Scheduler, Token};
    use neap_spec::units::Time;

    use super::*;

    /// Returns the tokens in each message that a gateway needs.
    fn catch_up(pages: &TokenPages, its: &mut Digests) -> Vec<usize> {
        let mut messages = Vec::new();
        while *its != pages.digests {
            let lacked = pages.lacked_by([&*its].into_iter());
            assert!(codec::encode(&lacked).len() < MAX_BYTES + 8192);
            messages.push(lacked.values().flat_map(|page| &page.users).map(|user| user.tokens.len()).sum());
            its.extend(lacked.iter().map(|(&number, page)| (number, page.digest)));
            its.retain(|_, digest| *digest != 0);
        }
        messages
    }

    #[test]
    fn every_token_reaches_a_gateway_and_a_new_one_sends_one_page() {
        let (mut scheduler, mut pages, mut its) = (Scheduler::default(), TokenPages::default(), Digests::new());
        let add = |scheduler: &mut Scheduler, number: u32| {
            let (user, created_at, expires_at) = (format!("user{}", number % 2000), Time(0), Time(u64::MAX));
            let token = Token { user, name: None, models_only: true, parent: None, created_at, expires_at };
            scheduler.create_token(TokenHash(format!("{number:064}")), token).unwrap();
        };
        (0..10_000).for_each(|number| add(&mut scheduler, number));
        assert!(pages.refresh(scheduler.state()) && !pages.refresh(scheduler.state()));
        assert_eq!(catch_up(&pages, &mut its).iter().sum::<usize>(), 10_000);

        add(&mut scheduler, 10_000);
        assert!(pages.refresh(scheduler.state()));
        assert!(matches!(catch_up(&pages, &mut its)[..], [1..100]));

        assert!(pages.refresh(Scheduler::default().state()));
        assert_eq!(catch_up(&pages, &mut its), [0]);
    }
}
