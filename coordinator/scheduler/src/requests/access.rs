//! Creates and revokes tokens, keys and login nodes, and keeps the audit log. The API decides who may do what.

use std::collections::BTreeMap;

use neap_protocol::token::TokenHash;
use neap_spec::ids::NodeName;

use crate::decider::Decider;
use crate::refusal::Refusal;
use crate::state::{AccessEvent, Event, LoginNode, Token};

const MAX_TOKENS: usize = 100;

pub fn create_token(decider: &mut Decider, hash: TokenHash, token: Token) -> Result<(), Refusal> {
    let access = decider.state().access();
    let exists = |parent: &str| {
        access.tokens.keys().any(|hash| hash.id() == parent)
            || access.login_nodes.iter().any(|(name, node)| node.id(name) == parent)
    };
    if !token.parent.as_deref().is_none_or(exists) {
        return Err(Refusal::Forbidden("your token has just been revoked; `neap login` with another".to_owned()));
    }
    let (expired, live): (BTreeMap<_, _>, BTreeMap<_, _>) =
        decider.state().token_expiries(&token.user).into_iter().partition(|&(_, end)| end <= token.created_at);
    if live.len() >= MAX_TOKENS {
        let user = token.user;
        return Err(Refusal::Conflict(format!(
            "a user may have {MAX_TOKENS} tokens, and {user} has that many; revoke one from `neap token list`"
        )));
    }
    expired.into_keys().for_each(|hash| remove_token(decider, hash));
    decider.emit(Event::Access(AccessEvent::TokenCreated { hash, token }));
    Ok(())
}

/// Revokes a token and all tokens made with it, or a thief would only have to make another. Returns how many others
/// were revoked.
pub fn revoke_token(decider: &mut Decider, hash: TokenHash) -> usize {
    let (mut to_revoke, mut count) = (vec![hash], 0);
    while let Some(hash) = to_revoke.pop() {
        let children = decider.state().tokens().iter().filter(|(_, token)| token.parent.as_deref() == Some(hash.id()));
        to_revoke.extend(children.map(|(child, _)| child.clone()));
        remove_token(decider, hash);
        count += 1;
    }
    count - 1
}

fn remove_token(decider: &mut Decider, hash: TokenHash) {
    decider.emit(Event::Access(AccessEvent::TokenRemoved { hash }));
}

pub fn add_login_node(decider: &mut Decider, name: NodeName, node: LoginNode) -> Result<(), Refusal> {
    if decider.state().access().login_nodes.contains_key(&name) {
        return Err(Refusal::Conflict(format!("{name} is a login node already; to replace its key, give --new-key")));
    }
    decider.emit(Event::Access(AccessEvent::LoginNodeAdded { name, node }));
    Ok(())
}

/// Removes a login node, and revokes the tokens that were made there. Returns how many those were.
pub fn remove_login_node(decider: &mut Decider, name: NodeName) -> Result<usize, Refusal> {
    let access = decider.state().access();
    let unknown = || Refusal::Unknown(format!("there is no login node {name}; `neap login-nodes` lists them"));
    let id = access.login_nodes.get(&name).ok_or_else(unknown)?.id(&name);
    let made_there = access.tokens.iter().filter(|(_, token)| token.parent.as_ref() == Some(&id));
    let made_there: Vec<TokenHash> = made_there.map(|(hash, _)| hash.clone()).collect();
    decider.emit(Event::Access(AccessEvent::LoginNodeRemoved { name }));
    Ok(made_there.into_iter().map(|hash| 1 + revoke_token(decider, hash)).sum())
}

pub fn issue_key(decider: &mut Decider, key: String) {
    decider.emit(Event::Access(AccessEvent::KeyIssued { key }));
}

pub fn revoke_key(decider: &mut Decider, key: String) {
    if !decider.state().access().revoked_keys.contains(&key) {
        decider.emit(Event::Access(AccessEvent::KeyRevoked { key }));
    }
}

/// Drops the audit events up to number `through` from memory. Call it once the archive holds them.
pub fn retire_audit_events(decider: &mut Decider, through: u64) {
    decider.emit(Event::Access(AccessEvent::AuditEventsArchived { through }));
}
