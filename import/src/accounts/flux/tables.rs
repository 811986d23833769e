//! Reads the files of `flux account export-db`, whatever they are called.

use csv::StringRecord;
use neap_policy::{Bank, Bound, Limit, Limits, Membership};
use neap_spec::problem::Problem;
use neap_spec::units::parse_duration;

use crate::accounts::draft::{Draft, Location};
use crate::problems::problem;
use crate::sheet::{Row, Sheet};

/// The columns of users.csv and banks.csv, which have no header.
const LEGACY_USERS: &[&str] =
    &["username", "userid", "bank", "shares", "max_running_jobs", "max_active_jobs", "max_nodes", "queues"];
const LEGACY_BANKS: &[&str] = &["bank", "parent_bank", "shares"];

#[rustfmt::skip]
const ASSOCIATIONS: &[&str] = &[
    "username", "userid", "bank", "shares", "max_running_jobs", "max_active_jobs", "max_nodes", "max_cores", "queues",
    "active", "default_bank", "max_sched_jobs", "projects", "default_project", "job_usage", "fairshare",
    "creation_time", "mod_time",
];
const BANKS: &[&str] =
    &["bank", "parent_bank", "shares", "active", "priority", "job_usage", "ignore_older_than", "bank_id"];
#[rustfmt::skip]
const QUEUES: &[&str] = &[
    "queue", "priority", "max_running_jobs", "max_nodes_per_assoc", "max_nodes", "max_cores",
    "min_nodes_per_job", "max_nodes_per_job", "max_time_per_job",
    "max_sched_jobs", "max_sched_nodes_per_assoc", "max_sched_cores_per_assoc",
];
const CONFIG: &[&str] = &["key", "value"];

const USAGE: &str = "Past jobs and usage are left out, so fair share starts afresh";
const PROJECTS: &str = "Projects are left out, as neap has none";
/// The tables that are not imported: two headings that identify each, and the note to give.
const OTHER_TABLES: [([&str; 2], &str); 7] = [
    (["username", "last_job_timestamp"], USAGE),
    (["username", "period"], USAGE),
    (["cluster", "end_half_life_period"], USAGE),
    (["t_submit", "t_inactive"], USAGE),
    (["project_id", "project"], PROJECTS),
    (["factor", "weight"], "The weights of priority are left out, as those in [priority] have another scale"),
    (["name", "seq"], "SQLite's own row counters are left out"),
];

/// No limit, as flux-accounting stores it and as its commands take it.
const UNLIMITED: [Option<f64>; 2] = [Some(i32::MAX as f64), Some(-1.0)];

#[derive(Default)]
pub struct Tables<'a> {
    pub banks: Vec<BankRow<'a>>,
    pub associations: Vec<AssociationRow<'a>>,
    pub queues: Vec<QueueRow<'a>>,
}

pub struct BankRow<'a> {
    pub location: Location<'a>,
    pub name: String,
    pub is_active: bool,
    pub bank: Bank,
}

pub struct AssociationRow<'a> {
    pub location: Location<'a>,
    pub user: String,
    pub is_active: bool,
    pub default_bank: Option<String>,
    pub queues: Vec<String>,
    pub membership: Membership,
}

pub struct QueueRow<'a> {
    pub location: Location<'a>,
    pub name: String,
    pub priority: i32,
    pub limits: Limits,
}

impl<'a> Tables<'a> {
    pub fn read(&mut self, file: &'a str, text: &str, draft: &mut Draft) -> Result<(), Vec<Problem>> {
        let unknown = |line| {
            let remedy = "give the files that `flux account export-db` or `sacctmgr dump` wrote";
            vec![problem(line, format!("this is no table of accounts that neap knows; {remedy}"))]
        };
        let sheet = find_sheet(text, draft).ok_or_else(|| unknown(1))?;
        if let Some((_, note)) =
            OTHER_TABLES.iter().find(|(headings, _)| headings.iter().all(|heading| sheet.has(heading)))
        {
            draft.note_on(file, note);
            return Ok(());
        }
        let location = |row: &Row| Location { file, line: row.line() };
        if sheet.has("username") && sheet.has("bank") {
            self.associations.extend(
                with_known_columns(sheet, ASSOCIATIONS, draft).read(|row| association(row, location(row), draft))?,
            );
        } else if sheet.has("bank") && sheet.has("parent_bank") {
            self.banks.extend(with_known_columns(sheet, BANKS, draft).read(|row| bank(row, location(row), draft))?);
        } else if sheet.has("queue") && !sheet.has("bank") {
            self.queues.extend(with_known_columns(sheet, QUEUES, draft).read(|row| queue(row, location(row), draft))?);
        } else if sheet.has("key") && sheet.has("value") {
            with_known_columns(sheet, CONFIG, draft).read(|row| setting(row, draft))?;
        } else {
            return Err(unknown(sheet.header_line));
        }
        Ok(())
    }
}

fn with_known_columns(sheet: Sheet, columns: &[&'static str], draft: &mut Draft) -> Sheet {
    let sheet = sheet.with_columns(columns);
    sheet.unread_headings().for_each(|heading| draft.note_on(heading, "Unknown columns are left out"));
    sheet
}

fn find_sheet(text: &str, draft: &mut Draft) -> Option<Sheet> {
    fn is_number(cell: &str) -> bool {
        cell.replace(',', ".").parse::<f64>().is_ok()
    }
    let headings: Vec<&str> = OTHER_TABLES.iter().flat_map(|(headings, _)| *headings).collect();
    Sheet::find(text, &[ASSOCIATIONS, BANKS, QUEUES, CONFIG, &headings].concat()).or_else(|| {
        let is_user = |cells: &StringRecord| is_number(&cells[1]) && is_number(&cells[3]);
        let is_bank = |cells: &StringRecord| is_number(&cells[2]) && !cells.iter().take(2).all(is_number);
        let sheet = Sheet::without_header(text, LEGACY_USERS, is_user)
            .or_else(|| Sheet::without_header(text, LEGACY_BANKS, is_bank))?;
        draft.note("This older export omits max_cores and `active`, so disabled users and banks are in the policy too");
        Some(sheet)
    })
}

fn association<'a>(row: &Row, location: Location<'a>, draft: &mut Draft) -> Result<AssociationRow<'a>, String> {
    let (user, bank) = (row.required("username", Row::name)?, row.required("bank", Row::name)?);
    let subject = format!("{user} in {bank}");
    // The limits that flux-accounting has are named as in neap.
    let columns = Limit::ALL.map(|limit| (limit.key(), limit));
    let limits = limits(row, &columns, &subject, draft)?;
    if is_limited(row, "max_sched_jobs") {
        draft.note_on(&subject, "max_sched_jobs is left out, as neap has no such limit");
    }
    if !row.is_any("projects", &["", "*"]) || !row.is_any("default_project", &["", "*"]) {
        draft.note_on(&subject, PROJECTS);
    }
    if is_above_zero(row, "job_usage") {
        draft.note_on(location.file, USAGE);
    }
    let queues = row.text("queues").split(',').map(str::trim).filter(|queue| !queue.is_empty());
    let checked = |queue: &str| neap_spec::ids::check_label("a queue's name", queue).map(|()| queue.to_owned());
    Ok(AssociationRow {
        location,
        user,
        is_active: row.flag("active")?.unwrap_or(true),
        default_bank: row.name("default_bank")?,
        queues: queues.map(checked).collect::<Result<_, _>>()?,
        membership: Membership { bank, shares: row.count("shares")?, limits, ..Membership::default() },
    })
}

fn bank<'a>(row: &Row, location: Location<'a>, draft: &mut Draft) -> Result<BankRow<'a>, String> {
    let name = row.required("bank", Row::name)?;
    if row.number("priority")?.is_some_and(|priority| priority != 0.0) {
        draft.note_on(&name, "A bank's priority is left out, as in neap only queues have one");
    }
    if is_above_zero(row, "job_usage") || is_above_zero(row, "ignore_older_than") {
        draft.note_on(location.file, USAGE);
    }
    let bank = Bank { parent: row.name("parent_bank")?, shares: row.count("shares")?, ..Bank::default() };
    Ok(BankRow { location, name, is_active: row.flag("active")?.unwrap_or(true), bank })
}

fn queue<'a>(row: &Row, location: Location<'a>, draft: &mut Draft) -> Result<QueueRow<'a>, String> {
    let name = row.required("queue", Row::name)?;
    for column in QUEUES.iter().filter(|column| is_limited(row, column)) {
        let note = match *column {
            "max_nodes" | "max_cores" => {
                "A queue's max_nodes and max_cores are left out, as neap's bind each association"
            }
            _ if column.ends_with("_per_job") => {
                "Limits for one job are left out, as flux-accounting never enforced them"
            }
            _ if column.starts_with("max_sched") => "A queue's max_sched limits are left out, as neap has none",
            _ => continue,
        };
        draft.note_on(&name, note);
    }
    let priority = row.number("priority")?.unwrap_or(0.0);
    if f64::from(priority as i32) != priority {
        return Err(row.refusal("priority", "which is not a whole number of up to 9 digits; correct it"));
    }
    let columns = [("max_running_jobs", Limit::RunningJobs), ("max_nodes_per_assoc", Limit::Nodes)];
    Ok(QueueRow { location, limits: limits(row, &columns, &name, draft)?, name, priority: priority as i32 })
}

fn setting(row: &Row, draft: &mut Draft) -> Result<(), String> {
    match row.text("key") {
        "priority_decay_half_life" => {
            let half_life = parse_duration(&format!("{}s", row.required("value", Row::count)?));
            draft.policy.priority.half_life = half_life?;
        }
        key => draft.note_on(key, "Settings other than the half-life are left out"),
    }
    Ok(())
}

fn limits(row: &Row, columns: &[(&str, Limit)], subject: &str, draft: &mut Draft) -> Result<Limits, String> {
    let mut limits = Limits::new();
    for &(column, limit) in columns.iter().filter(|(column, _)| row.has(column) && !is_unlimited(row, column)) {
        match row.count(column)? {
            Some(max) => drop(limits.insert(limit, Bound::AtMost(max))),
            None => draft.note_on(subject, &format!("An empty {column} is taken for no limit")),
        }
    }
    Ok(limits)
}

fn is_unlimited(row: &Row, column: &str) -> bool {
    row.is_any(column, &["unlimited"]) || row.number(column).is_ok_and(|number| UNLIMITED.contains(&number))
}

fn is_limited(row: &Row, column: &str) -> bool {
    !row.text(column).is_empty() && !is_unlimited(row, column)
}

/// A loose test, for a value that only leads to a note and so need not be valid.
fn is_above_zero(row: &Row, column: &str) -> bool {
    row.text(column).contains(|digit| ('1'..='9').contains(&digit))
}
