//! `sacctmgr show`, by which tools such as Snakemake check that a user may charge an account. It changes nothing.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use neap_protocol::api::LimitsView;

use super::sacct::table::{Column, Style, Table};
use super::{CLUSTER_NAME, QOS, flags};
use crate::getopt::{Flag, Syntax};
use crate::{cluster, print};

const FLAGS: &[Flag] = &[
    Flag::switch("associations").short('s').help("Give each of a user's or an account's associations a line"),
    Flag::switch("noheader").short('n').help("Leave out the headings"),
    Flag::switch("parsable").short('p').help("End each field with |"),
    Flag::switch("parsable2").short('P').help("Put | between fields"),
    Flag::switch("immediate").short('i'),
    Flag::switch("quiet").short('Q'),
    Flag::switch("readonly").short('r'),
];
const USAGE: &str =
    "[OPTIONS] show associations|users|accounts|clusters [NAME] [user=NAME] [account=NAME] [format=FIELDS]";

#[derive(Clone, Copy, PartialEq)]
enum Entity {
    Association,
    User,
    Account,
    Cluster,
}

/// A field's name and width, and its value for an account and a user.
struct Field(&'static str, i32, fn(&str, &str) -> String);

impl Column for Field {
    const ALL: &'static [Self] = &[
        Self("Cluster", 10, |_, _| CLUSTER_NAME.to_owned()),
        Self("Account", 10, |account, _| account.to_owned()),
        Self("User", 10, |_, user| user.to_owned()),
        // An association holds in every partition.
        Self("Partition", 10, |_, _| String::new()),
        Self("QOS", 20, |_, _| QOS.to_owned()),
    ];
    const REMEDY: &'static str =
        "there are Cluster, Account, User, Partition and QOS, and `neap limits` has the limits";

    fn name(&self) -> &'static str {
        self.0
    }

    fn width(&self) -> i32 {
        self.1
    }
}

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let parsed = Syntax { usage: USAGE, flags: FLAGS, stops_at_operand: false }.read(words)?;
    let mut words = parsed.operands.iter().map(|word| word.to_string_lossy());
    let is = |word: &str, whole: &str| !word.is_empty() && whole.starts_with(&word.to_lowercase());
    let (verb, noun) = (words.next().unwrap_or_default(), words.next().unwrap_or_default());
    ensure!(is(&verb, "show") || is(&verb, "list"), "only `show` is supported; change accounts with `neap policy`");
    let entities = [
        ("associations", Entity::Association),
        ("users", Entity::User),
        ("accounts", Entity::Account),
        ("clusters", Entity::Cluster),
    ];
    let Some((_, entity)) = entities.into_iter().find(|(name, _)| is(&noun, name)) else {
        bail!("show associations, users, accounts or clusters; `neap policy show` has the rest");
    };

    let mut with_associations = parsed.has("associations") || entity == Entity::Association;
    let (mut users, mut accounts, mut clusters, mut format) = (Vec::new(), Vec::new(), Vec::new(), Vec::new());
    for word in words {
        let (key, value) = word.split_once('=').unwrap_or(("name", &word));
        let list = match entity {
            _ if word.eq_ignore_ascii_case("where") => continue,
            _ if word.to_lowercase().starts_with("withassoc") => {
                with_associations = true;
                continue;
            }
            _ if is(key, "format") => &mut format,
            _ if is(key, "users") => &mut users,
            _ if is(key, "accounts") => &mut accounts,
            _ if is(key, "clusters") => &mut clusters,
            Entity::User if is(key, "names") => &mut users,
            Entity::Account if is(key, "names") => &mut accounts,
            Entity::Cluster if is(key, "names") => &mut clusters,
            _ => bail!("Unknown condition: {word:.40}; use user=, account=, cluster= or format="),
        };
        list.extend(flags::split(value));
    }
    let usual = match entity {
        Entity::Cluster => "Cluster",
        _ if with_associations => "all",
        Entity::Account => "Account",
        _ => "User",
    };
    let format = if format.is_empty() { usual.to_owned() } else { format.join(",") };
    let table = Table::<Field>::new(&format, Style::of(&parsed))?;

    let client = cluster::client()?;
    let view: LimitsView = cluster::block_on(async { Ok(client.get("/v1/limits").await?) })?;
    let banks = view.banks.iter().map(|bank| (&*bank.name, ""));
    let all = banks.chain(view.associations.iter().map(|each| (&*each.bank, &*each.user)));
    let wanted = all.filter(|(account, user)| {
        flags::allows_any_case(&accounts, account)
            && flags::allows(&users, user)
            && flags::allows(&clusters, CLUSTER_NAME)
    });
    let rows = wanted.filter_map(|(account, user)| match entity {
        Entity::Cluster => Some(("", "")),
        Entity::User if user.is_empty() => None,
        _ if with_associations => Some((account, user)),
        Entity::Account => Some((account, "")),
        _ => Some(("", user)),
    });
    let mut lines = if parsed.has("noheader") { String::new() } else { table.heading() };
    for (account, user) in BTreeSet::from_iter(rows) {
        table.add_line(&mut lines, |field| field.2(account, user));
    }
    print::text(&lines).map(|()| ExitCode::SUCCESS)
}
