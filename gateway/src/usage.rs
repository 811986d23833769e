//! Who calls each model: their requests under way, and the counts that go to the coordinator.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use neap_protocol::routes::{CallCounts, Calls, UsageBatch};
use neap_spec::ids::JobId;
use tokio::sync::Notify;

use crate::openai::Tokens;
use crate::secrets::Token;
use crate::server::Client;
use crate::table::Model;

/// A batch must fit in a report, beside the loads.
const MAX_BATCH_CALLS: usize = 1000;

#[derive(Clone, PartialEq, Eq, PartialOrd, Ord)]
pub enum Caller {
    User(Arc<str>),
    /// Anyone with a token from `token_files`.
    TokenFile,
    /// Each address has its own limit, and all are counted as one.
    Anonymous(Option<IpAddr>),
}

impl Caller {
    pub fn of(client: &Client, token: &Token) -> Self {
        match token {
            Token::Global => Self::TokenFile,
            _ => token.user().map_or(Self::Anonymous(Some(client.ip)), |user| Self::User(user.name.clone())),
        }
    }

    fn name(&self) -> &str {
        match self {
            Self::User(name) => name,
            Self::TokenFile => "(token file)",
            Self::Anonymous(_) => "(anonymous)",
        }
    }
}

#[derive(Default)]
pub struct Usage {
    accounts: Mutex<Accounts>,
    batch_stored: Notify,
}

#[derive(Default)]
struct Accounts {
    /// Only for callers who have a limit.
    under_way: BTreeMap<(JobId, Caller), u32>,
    unsent: BTreeMap<(JobId, Caller), Calls>,
    batches: u64,
    is_batch_out: bool,
}

impl Usage {
    fn accounts(&self) -> MutexGuard<'_, Accounts> {
        self.accounts.lock().expect("a panic ends the process")
    }

    pub fn next_batch(&self) -> Option<UsageBatch> {
        let accounts = &mut *self.accounts();
        let calls = std::iter::from_fn(|| Some(accounts.unsent.pop_first()?.1)).take(MAX_BATCH_CALLS);
        let calls = Some(calls.collect::<Vec<_>>()).filter(|calls| !calls.is_empty())?;
        (accounts.batches, accounts.is_batch_out) = (accounts.batches + 1, true);
        Some(UsageBatch { number: accounts.batches, calls })
    }

    pub fn note_stored(&self) {
        self.accounts().is_batch_out = false;
        self.batch_stored.notify_one();
    }

    /// Waits until the coordinator has every count.
    pub async fn stored(&self) {
        let is_pending = |accounts: MutexGuard<Accounts>| accounts.is_batch_out || !accounts.unsent.is_empty();
        while is_pending(self.accounts()) {
            self.batch_stored.notified().await;
        }
    }
}

/// A request that a model has admitted. It is under way until this is dropped, and is then counted.
pub struct Call {
    pub client: Arc<Client>,
    pub model: Arc<Model>,
    pub tokens: Tokens,
    caller: Caller,
    is_limited: bool,
}

impl Call {
    /// Fails with the caller's limit, if they have reached it.
    pub fn begin(client: &Arc<Client>, model: &Arc<Model>, caller: Caller) -> Result<Self, u32> {
        let limit = model.limit_of(caller.name());
        if let Some(limit) = limit {
            let (key, mut accounts) = ((model.job, caller.clone()), client.gateway.usage.accounts());
            let under_way = Some(accounts.under_way.get(&key).map_or(1, |others| others + 1));
            accounts.under_way.insert(key, under_way.filter(|&count| count <= limit).ok_or(limit)?);
        }
        let (client, model) = (client.clone(), model.clone());
        Ok(Self { client, model, tokens: Tokens::default(), caller, is_limited: limit.is_some() })
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        let (model, mut accounts) = (&self.model, self.client.gateway.usage.accounts());
        let mut key = (model.job, std::mem::replace(&mut self.caller, Caller::TokenFile));
        if self.is_limited
            && let Some(under_way @ 2..) = accounts.under_way.remove(&key)
        {
            accounts.under_way.insert(key.clone(), under_way - 1);
        }
        if let Caller::Anonymous(address) = &mut key.1 {
            *address = None;
        }
        let calls = accounts.unsent.entry(key).or_insert_with_key(|(_, caller)| Calls {
            model: model.name.clone(),
            owner: model.owner.clone(),
            caller: caller.name().to_owned(),
            counts: CallCounts::default(),
        });
        calls.counts +=
            CallCounts { requests: 1, prompt_tokens: self.tokens.prompt, completion_tokens: self.tokens.completion };
    }
}
