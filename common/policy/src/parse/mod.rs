//! Reads a policy file, and reports every problem in it with its line.

mod bounds;
mod notifications;
mod queue;

use std::collections::BTreeMap;

use bounds::{read_bound, read_budgets, read_model_limits};
use neap_files::text_file::SizeLimit;
use neap_files::toml_reader::{Fields, Reader};
use neap_spec::problem::Problem;
use neap_spec::units::{format_duration, format_size};
use notifications::read_notifications;
use queue::read_queue;

use super::{
    Bank, Bound, DEFAULT_BANK, GpuSharing, Limit, Limits, Membership, Policy, Priority, ROOT_BANK, Release, Scheduling,
    SurplusShare, SurplusWhileWaiting, UnlistedUsers,
};
use crate::MIN_NODE_LOST_AFTER;

impl Policy {
    /// Enough for about 50,000 associations.
    pub const SIZE_LIMIT: SizeLimit =
        SizeLimit { kind: "a policy", bytes: 4 << 20, remedy: "put common limits in [defaults]" };

    pub fn parse(text: &str) -> Result<Self, Vec<Problem>> {
        let SizeLimit { kind, bytes, remedy } = Self::SIZE_LIMIT;
        if text.len() as u64 > bytes {
            let (size, max) = (format_size(text.len() as u64), format_size(bytes));
            let message = format!("{kind} may take {max}, and this takes {size}; {remedy}");
            return Err(vec![Problem { line: 1, message }]);
        }
        let reader = Reader::new(text);
        let mut policy = Self::default();
        reader.read_document(|file| {
            file.table("scheduling", |table| policy.scheduling = read_scheduling(table));
            file.table("priority", |table| policy.priority = read_priority(table));
            file.table("notifications", |table| policy.notifications = read_notifications(table));
            file.table("defaults", |table| {
                policy.defaults = read_limits(table, &Limit::ALL);
                policy.default_gpus_by_model = read_model_limits(table, "max_gpus_by_model");
            });
            let mut parent_offsets = BTreeMap::new();
            file.tables("bank", |table| read_bank(table, &mut policy, &mut parent_offsets));
            check_tree(&reader, &policy, &parent_offsets);
            file.tables("queue", |table| read_queue(table, &mut policy));
            file.tables("association", |table| read_association(table, &mut policy));
        });
        reader.finish().map(|()| policy)
    }
}

fn read_scheduling(table: &mut Fields) -> Scheduling {
    let defaults = Scheduling::default();
    let release = [("in-order", Release::InOrder), ("any", Release::Any)];
    let share = [("even", SurplusShare::Even), ("proportional", SurplusShare::Proportional)];
    let waiting = [("freeze", SurplusWhileWaiting::Freeze), ("lend", SurplusWhileWaiting::Lend)];
    let unlisted = [("allow", UnlistedUsers::Allow), ("refuse", UnlistedUsers::Refuse)];
    let sharing =
        [("same-user", GpuSharing::SameUser), ("same-bank", GpuSharing::SameBank), ("anyone", GpuSharing::Anyone)];
    let node_lost_after = table.duration("node_lost_after").unwrap_or(defaults.node_lost_after);
    if node_lost_after < MIN_NODE_LOST_AFTER {
        let minimum = format_duration(MIN_NODE_LOST_AFTER);
        table.problem(
            "node_lost_after",
            format!("node_lost_after would give up healthy nodes; make it {minimum} or more"),
        );
    }
    Scheduling {
        node_lost_after,
        release: table.choice("release", release).unwrap_or(defaults.release),
        surplus_share: table.choice("surplus_share", share).unwrap_or(defaults.surplus_share),
        surplus_while_waiting: table.choice("surplus_while_waiting", waiting).unwrap_or(defaults.surplus_while_waiting),
        grow_delay: table.duration("grow_delay").unwrap_or(defaults.grow_delay),
        reserve_after: table.duration("reserve_after").unwrap_or(defaults.reserve_after),
        max_grace: table.duration("max_grace").unwrap_or(defaults.max_grace),
        min_run_time: table.duration("min_run_time").unwrap_or(defaults.min_run_time),
        rebalance_after: table.duration("rebalance_after").unwrap_or(defaults.rebalance_after),
        demote_idle_after: table.duration("demote_idle_after").unwrap_or(defaults.demote_idle_after),
        cores_kept_per_gpu: table.number("cores_kept_per_gpu").unwrap_or(defaults.cores_kept_per_gpu),
        cores_per_gpu: table.number("cores_per_gpu").unwrap_or(defaults.cores_per_gpu),
        unlisted_users: table.choice("unlisted_users", unlisted).unwrap_or(defaults.unlisted_users),
        gpu_sharing: table.choice("gpu_sharing", sharing).unwrap_or(defaults.gpu_sharing),
    }
}

fn read_priority(table: &mut Fields) -> Priority {
    let defaults = Priority::default();
    Priority {
        fair_share: table.number("fair_share").unwrap_or(defaults.fair_share),
        queue: table.number("queue").unwrap_or(defaults.queue),
        age: table.number("age").unwrap_or(defaults.age),
        short_jobs: table.number("short_jobs").unwrap_or(defaults.short_jobs),
        nice: table.number("nice").unwrap_or(defaults.nice),
        overdue_after: table.duration("overdue_after").unwrap_or(defaults.overdue_after),
        half_life: table.duration("half_life").unwrap_or(defaults.half_life),
        gpu_weight: table.weight("gpu_weight").unwrap_or(defaults.gpu_weight),
        core_weight: table.weight("core_weight").unwrap_or(defaults.core_weight),
    }
}

fn read_limits(table: &mut Fields, known: &[Limit]) -> Limits {
    known.iter().filter_map(|&limit| Some((limit, read_bound(table, limit.key())?))).collect()
}

fn read_bank(table: &mut Fields, policy: &mut Policy, parent_offsets: &mut BTreeMap<String, usize>) {
    let name = table.required_name("name");
    let gpu_quota = match read_bound(table, "gpu_quota") {
        Some(Bound::AtMost(max)) => Some(max),
        Some(Bound::Unlimited) | None => None,
    };
    let mut bank = Bank {
        parent: table.name("parent"),
        shares: table.number("shares"),
        gpu_quota,
        gpu_quota_by_model: read_model_limits(table, "gpu_quota_by_model"),
        managers: table.names("managers"),
        members: table.names("members").into_iter().collect(),
        group: table.name("group"),
        budgets: read_budgets(table),
    };
    if let Some(odd) = bank.members.iter().find(|member| member.contains(',') || member.starts_with(['@', '%'])) {
        let remedy = "put each name in quotes of its own, or name a Unix group with `group`";
        table.problem("members", format!("{odd:?} is not one user's name; {remedy}"));
    }
    let Some(name) = name else { return };
    if name == ROOT_BANK && bank.parent.take().is_some() {
        table.problem("parent", "the bank \"root\" is the top of the tree; remove its `parent`".to_owned());
    }
    if policy.banks.contains_key(&name) {
        return table.problem("name", format!("the bank {name:?} is defined twice; merge the two tables"));
    }
    parent_offsets.insert(name.clone(), table.offset("parent"));
    policy.banks.insert(name, bank);
}

fn check_tree(reader: &Reader, policy: &Policy, parent_offsets: &BTreeMap<String, usize>) {
    for (name, bank) in &policy.banks {
        let Some(parent) = &bank.parent else { continue };
        let above: Vec<&str> = policy.lineage(parent).take(policy.banks.len()).collect();
        if !policy.has_bank(parent) {
            reader.problem(parent_offsets[name], missing_bank(parent));
        } else if let Some(end) = above.iter().position(|each| each == name) {
            let cycle = above[..=end].join(" -> ");
            let message = format!("the banks form a cycle ({name} -> {cycle}); give one of them another parent");
            reader.problem(parent_offsets[name], message);
        }
    }
}

fn read_association(table: &mut Fields, policy: &mut Policy) {
    let user = table.required_name("user");
    let bank = table.name("bank").unwrap_or_else(|| DEFAULT_BANK.to_owned());
    if !policy.has_bank(&bank) {
        table.problem("bank", missing_bank(&bank));
    }
    let membership = Membership {
        bank,
        shares: table.number("shares"),
        limits: read_limits(table, &Limit::ALL),
        max_gpus_by_model: read_model_limits(table, "max_gpus_by_model"),
        budgets: read_budgets(table),
    };
    let Some(user) = user else { return };
    let memberships = policy.users.entry(user.clone()).or_default();
    if memberships.iter().any(|each| each.bank == membership.bank) {
        let message = format!("{user} is listed twice in the bank {:?}; merge the two tables", membership.bank);
        return table.problem("user", message);
    }
    memberships.push(membership);
}

fn missing_bank(bank: &str) -> String {
    format!("there is no bank {bank:?}; add a [[bank]] with that name, or correct the spelling")
}

#[cfg(test)]
mod tests {
    use super::*;

    const SAMPLE: &str = include_str!("../../../../systemd/policy.toml");

    fn stored(policy: &Policy) -> Policy {
        rmp_serde::from_slice(&rmp_serde::to_vec_named(policy).unwrap()).unwrap()
    }

    #[test]
    fn a_written_policy_reads_back_the_same() {
        let policy = Policy::parse(SAMPLE).unwrap();
        let alice = policy.association("alice", None).unwrap();
        let unlisted = policy.association("stranger", None).unwrap();
        assert_eq!((policy.limit(&alice, Limit::Gpus), policy.limit(&unlisted, Limit::Gpus)), (None, Some(16)));
        assert_eq!(Policy::parse(&policy.to_toml()).as_ref(), Ok(&policy));
        assert_eq!(stored(&policy), policy);
        assert_eq!(Policy::parse(""), Ok(Policy::default()));
    }

    #[test]
    fn unfinished_jobs_are_bounded_unless_the_policy_says_otherwise() {
        let for_each = "[[association]]\nuser = 'al'\nmax_active_jobs = 'unlimited'";
        for (text, max) in [("", Some(200_000)), ("defaults.max_active_jobs = 'unlimited'", None), (for_each, None)] {
            let shown = Policy::parse(&Policy::parse(text).unwrap().to_toml()).unwrap();
            let stored = stored(&shown);
            assert_eq!(stored.limit(&stored.association("al", None).unwrap(), Limit::ActiveJobs), max, "{text}");
        }
    }

    #[test]
    fn a_member_is_in_the_bank_and_keeps_their_default_when_a_limit_is_set() {
        let text = "[[bank]]\nname = 'a'\nmembers = ['al']\n[[bank]]\nname = 'b'\ngroup = 'lab'";
        let mut policy = Policy::parse(text).unwrap();
        policy.groups.insert("lab".into(), ["al".into(), "bo".into()].into());
        let bank_of =
            |policy: &Policy, user, bank| policy.association(user, bank).ok().map(|each| each.bank.to_string());
        let banks = [("al", None), ("al", Some("b")), ("bo", None), ("bo", Some("a")), ("cy", None)];
        let wanted = [Some("a"), Some("b"), Some("b"), None, Some("default")].map(|bank| bank.map(str::to_owned));
        assert_eq!(banks.map(|(user, bank)| bank_of(&policy, user, bank)), wanted);
        policy.set_limits("al", Some("b"), &[(Limit::Gpus, Some(Bound::AtMost(1)))].into()).unwrap();
        policy.set_limits("bo", None, &[(Limit::Gpus, Some(Bound::AtMost(1)))].into()).unwrap();
        assert_eq!(banks.map(|(user, bank)| bank_of(&policy, user, bank)), wanted);
        assert_eq!(policy.associations().count(), 3);
    }

    #[test]
    fn every_problem_is_reported_with_its_line() {
        let lines = [
            ("[scheduling]", ""),
            ("relase = \"any\"", "did you mean `release`?"),
            ("surplus_share = \"fair\"", "\"even\" or \"proportional\""),
            ("grow_delay = 10", "like \"10s\""),
            ("[defaults]", ""),
            ("max_gpus = -1", "not -1"),
            ("max_cores = 99999999999999999999", "from 0 to 4294967295"),
            ("max_nodes = \"4\"", "without quotes"),
            ("[[bank]]", ""),
            ("name = \"a\"", ""),
            ("parent = \"b\"", "a -> b -> a"),
            ("[[bank]]", ""),
            ("name = \"b\"", ""),
            ("parent = \"a\"", "b -> a -> b"),
            ("[[bank]]", "needs `name`"),
            ("[[association]]", ""),
            ("user = \"alice\"", ""),
            ("bank = \"ml\"", "no bank \"ml\""),
            ("max_gpus = unlimited", "quoted"),
            ("[[queues]]", "unknown key `queues`"),
            ("[[queue]]", ""),
            ("name = \"short\"", ""),
            ("default = true", ""),
            ("banks = [\"lm\"]", "no bank \"lm\""),
            ("labels = [\"a b\"]", "will not do as a label"),
            ("max_time = \"1h\"", ""),
            ("default_time = \"2h\"", "above max_time"),
            ("max_active_jobs = 1", "unknown key `max_active_jobs`"),
            ("[[queue]]", ""),
            ("name = \"long\"", ""),
            ("default = true", "\"short\" is the default already"),
            ("max_time = 0", "leave it out"),
            ("[priority]", ""),
            ("core_weight = nan", "a number from 0"),
            ("[[bank]]", ""),
            ("name = \"c\"", ""),
            ("gpu_quota_by_model = { H100 = 1, h100 = 2 }", "twice"),
            ("members = ['al, bo']", "is not one user's name"),
            ("monthly_gpu_hours = -1", "GPU-hours"),
            ("[notifications]", ""),
            ("administrators = [\"ops lab\"]", "no recipient"),
            ("allowed_webhooks = [\"chat.example\"]", "not valid"),
            ("mail_domain = \"@lab.example\"", "what follows the @"),
        ];
        let problems = Policy::parse(&lines.map(|(line, _)| line).join("\n")).unwrap_err();
        let expected: Vec<_> = (1..).zip(lines).filter(|(_, (_, words))| !words.is_empty()).collect();
        assert_eq!(problems.len(), expected.len(), "{problems:#?}");
        for (problem, (line, (_, words))) in problems.iter().zip(expected) {
            assert!(problem.line == line && problem.message.contains(words), "{problem}: wanted {line}, {words}");
        }
    }

    #[test]
    fn a_table_of_the_wrong_kind_says_how_to_write_it() {
        let problems = Policy::parse("[bank]\nname = \"ml\"\n[[defaults]]").unwrap_err();
        assert!(problems[0].message.contains("[[bank]]") && problems[1].message.contains("[defaults]"), "{problems:?}");
    }
}
