//! The users, by their tokens.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use neap_protocol::routes::{TokenHolder, TokenPage};
use neap_protocol::token::TokenHash;
use neap_spec::units::Time;

pub struct User {
    pub name: Arc<str>,
    banks: BTreeSet<String>,
}

impl User {
    /// `share` has the names of users, and of banks after `@`.
    pub fn is_among(&self, share: &[String]) -> bool {
        share.iter().any(|with| with.strip_prefix('@').map_or(**with == *self.name, |bank| self.banks.contains(bank)))
    }
}

#[derive(Default)]
pub struct Users {
    by_token: BTreeMap<TokenHash, (Time, Arc<User>)>,
    /// The tokens that each page gave.
    pages: BTreeMap<u8, Vec<TokenHash>>,
    pub digests: BTreeMap<u8, u64>,
}

impl Users {
    pub fn with_token(&self, token: &TokenHash) -> Option<Arc<User>> {
        self.by_token.get(token).filter(|&&(expiry, _)| Time::now() < expiry).map(|(_, user)| user.clone())
    }

    pub fn digest(&self) -> u64 {
        self.digests.values().fold(0, |all, digest| all ^ digest)
    }

    pub fn set_page(&mut self, number: u8, page: TokenPage) {
        self.digests.remove(&number);
        self.digests.extend((!page.users.is_empty()).then_some((number, page.digest)));
        let given = self.pages.entry(number).or_default();
        given.drain(..).for_each(|token| _ = self.by_token.remove(&token));
        for TokenHolder { user, banks, tokens } in page.users {
            let user = Arc::new(User { name: user.into(), banks });
            given.extend(tokens.keys().cloned());
            self.by_token.extend(tokens.into_iter().map(|(token, expiry)| (token, (expiry, user.clone()))));
        }
    }
}
