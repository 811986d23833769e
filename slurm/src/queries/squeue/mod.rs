//! `squeue`.

mod fields;

use std::cmp::Reverse;
use std::collections::BTreeSet;
use std::ffi::OsString;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Result, bail};
use neap_client::Client;

use super::columns::{self, Field, Fields, Format};
use super::flags::{self, allows, allows_any_case, list};
use super::jobs::{self, Finished, Job, Selection, UnknownJob};
use super::references::References;
use super::states::{self, State};
use super::steps::{Step, steps_of};
use super::{QOS, dates, nodes, users};
use crate::getopt::{Flag, Parsed, Syntax};
use crate::{cluster, print};

const FLAGS: &[Flag] = &[
    Flag::optional("jobs").short('j').aliases(&["job"]).help("Only these jobs"),
    Flag::optional("steps").short('s').help("List running steps, or only these"),
    Flag::value("user").short('u').aliases(&["users"]).help("Only these users' jobs"),
    Flag::switch("me").help("Only your own jobs"),
    Flag::value("account").short('A').aliases(&["accounts"]).help("Only jobs in these banks"),
    Flag::value("partition").short('p').aliases(&["partitions"]).help("Only jobs in these queues"),
    Flag::value("name").short('n').help("Only jobs with these names"),
    Flag::value("states").short('t').help("Only jobs in these states, or `all`"),
    Flag::value("nodelist").short('w').aliases(&["nodes", "node"]).help("Only jobs on any of these nodes"),
    Flag::value("format").short('o').help("The columns, like '%.10i %j %T'"),
    Flag::value("Format").short('O').help("The columns, like jobid:10,name,state"),
    Flag::value("sort").short('S').help("The letters of the columns to sort by, like P,-t"),
    Flag::switch("long").short('l').help("Show whole states and time limits"),
    Flag::switch("start").help("Show waiting jobs, with their expected start if it is known"),
    Flag::switch("array").short('r').help("Give each element of an array its own line"),
    Flag::switch("noheader").short('h').help("Leave out the headings"),
    Flag::value("iterate").short('i').help("Repeat every so many seconds"),
    Flag::value("qos").short('q'),
    Flag::value("reservation").short('R'),
    Flag::value("licenses").short('L'),
    Flag::value("clusters").short('M').aliases(&["cluster"]),
    Flag::switch("json"),
    Flag::switch("yaml"),
    // These print the same in a cluster that is not federated, hides no partition, and has each job in one.
    Flag::switch("all").short('a'),
    Flag::switch("hide"),
    Flag::switch("federation"),
    Flag::switch("local"),
    Flag::switch("sibling"),
    Flag::switch("priority").short('P'),
    Flag::switch("array-unique"),
    Flag::switch("noconvert"),
    Flag::switch("verbose").short('v'),
];

const VARIABLES: &[(&str, &str)] = &[
    ("SQUEUE_ACCOUNT", "account"),
    ("SQUEUE_ARRAY", "array"),
    ("SQUEUE_LICENSES", "licenses"),
    ("SQUEUE_NAMES", "name"),
    ("SQUEUE_PARTITION", "partition"),
    ("SQUEUE_QOS", "qos"),
    ("SQUEUE_SORT", "sort"),
    ("SQUEUE_STATES", "states"),
    ("SQUEUE_USERS", "user"),
    ("SLURM_CLUSTERS", "clusters"),
];

const FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.10M %.6D %R";
const LONG_FORMAT: &str = "%.18i %.9P %.8j %.8u %.8T %.10M %.9l %.6D %R";
const START_FORMAT: &str = "%.18i %.9P %.8j %.8u %.2t %.19S %.6D %20Y %R";
const STEP_FORMAT: &str = "%.15i %.8j %.9P %.8u %.9M %N";

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let syntax = Syntax { usage: "[OPTIONS]", flags: FLAGS, stops_at_operand: false };
    let mut parsed = flags::read(&syntax, words, VARIABLES)?;
    let references = take_references(&mut parsed)?;
    let listed = cluster::block_on(async {
        let client = cluster::client()?;
        let query = Query::new(&client, &parsed, references).await?;
        flags::repeat(&parsed, async || {
            let lines = if parsed.has("steps") { query.list_steps().await? } else { query.list_jobs().await? };
            let is_dated = (parsed.has("long") || parsed.has("iterate")) && !parsed.has("noheader");
            print::text(&if is_dated { dates::banner() + &lines } else { lines })
        })
        .await
    });
    UnknownJob::report(listed.map(|()| ExitCode::SUCCESS))
}

/// The list of `--jobs` or `--steps` may be attached to it, or be the next word.
fn take_references(parsed: &mut Parsed) -> Result<Option<References>> {
    let mut lists: Vec<_> =
        ["jobs", "steps"].iter().filter_map(|name| Some(parsed.last(name)?.value.clone())).collect();
    if lists.contains(&None) && !parsed.operands.is_empty() {
        lists.push(Some(parsed.operands.remove(0)));
    }
    flags::refuse_operands(parsed)?;
    let lists: Vec<_> = lists.iter().flatten().map(|list| list.to_string_lossy()).collect();
    (!lists.is_empty()).then(|| References::parse(lists)).transpose()
}

struct Query<'a> {
    client: &'a Client,
    parsed: &'a Parsed,
    references: References,
    /// The list of jobs is there but empty, as when a script's variable is not set.
    names_nothing: bool,
    users: Vec<String>,
    states: Vec<State>,
    nodes: BTreeSet<String>,
}

impl<'a> Query<'a> {
    async fn new(client: &'a Client, parsed: &'a Parsed, references: Option<References>) -> Result<Self> {
        let mut states = states::parse(&list(parsed, "states"))?;
        if states.is_empty() && parsed.has("start") {
            states.push(states::PENDING);
        }
        let users =
            if parsed.has("me") { vec![client.status().await?.user] } else { users::names(list(parsed, "user")) };
        let nodes = nodes::named(client, parsed.text("nodelist")).await?;
        let names_nothing = references.as_ref().is_some_and(References::is_empty);
        Ok(Self { client, parsed, references: references.unwrap_or_default(), names_nothing, users, states, nodes })
    }

    async fn fetch(&self, with_particulars: bool) -> Result<Vec<Job>> {
        let [banks, queues, names, qos] = ["account", "partition", "name", "qos"].map(|name| list(self.parsed, name));
        let references = Some(&self.references);
        let selection = if !self.references.is_empty() {
            Selection { references, finished: Finished::Recent, ..Selection::default() }
        } else {
            let has_finished = self.states.iter().any(|state| state.is_finished());
            let finished = if has_finished { Finished::Recent } else { Finished::None };
            Selection { users: &self.users, names: &names, finished, ..Selection::default() }
        };
        let mut jobs = jobs::fetch(self.client, Selection { with_particulars, ..selection }).await?;
        // Slurm gives this error only for a single id.
        if jobs.is_empty() && self.references.iter().count() == 1 {
            bail!(UnknownJob);
        }
        let can_match =
            !self.names_nothing && allows(&qos, QOS) && !self.parsed.has("reservation") && !self.parsed.has("licenses");
        jobs.retain(|job| {
            can_match
                && if self.states.is_empty() {
                    !job.row.state.is_finished()
                } else {
                    self.states.contains(&job.state())
                }
                && allows(&self.users, &job.shared.user)
                && allows_any_case(&banks, &job.shared.bank)
                && allows(&queues, job.partition())
                && allows(&names, &job.row.name)
                && job.is_on_any(&self.nodes)
        });
        Ok(jobs)
    }

    async fn list_jobs(&self) -> Result<String> {
        let (parsed, is_start) = (self.parsed, self.parsed.has("start"));
        let preset = if is_start { Some(START_FORMAT) } else { parsed.has("long").then_some(LONG_FORMAT) };
        let format = self.format(&fields::JOB, preset, FORMAT)?;
        let keys = parsed.text("sort").or(is_start.then(|| "S".to_owned()));
        let keys = keys.map(|keys| fields::JOB.sort_keys(&keys)).transpose()?;
        let is_particular = |field: &Field<Job>| fields::PARTICULAR.iter().any(|name| field.has_name(name));
        let mut used = format.fields().chain(keys.iter().flatten().map(|key| key.0));
        let mut jobs = self.fetch(used.any(is_particular)).await?;
        if !parsed.has("array") {
            jobs::fold(&mut jobs, &self.references);
        }
        if format.fields().any(|field| "Se".contains(field.letter)) {
            jobs::estimate_starts(self.client, &mut jobs).await?;
        }
        let mut jobs: Vec<&Job> = jobs.iter().collect();
        match keys {
            Some(keys) => columns::sort(&mut jobs, &keys),
            None => jobs.sort_by_cached_key(|&job| (job.partition(), job.state().code, Reverse(job.priority()))),
        }
        Ok(format.render(&jobs, !parsed.has("noheader")))
    }

    async fn list_steps(&self) -> Result<String> {
        let format = self.format(&fields::STEP, self.parsed.has("long").then_some(STEP_FORMAT), STEP_FORMAT)?;
        let keys = fields::STEP.sort_keys(&self.parsed.text("sort").unwrap_or_else(|| "P,i".to_owned()))?;
        let steps: Vec<Step> = self.fetch(true).await?.into_iter().flat_map(|job| steps_of(&Rc::new(job))).collect();
        let is_wanted = |step: &&Step| step.finished.is_none() && self.references.has_step(&step.job.row, &step.id);
        let mut steps: Vec<&Step> = steps.iter().filter(is_wanted).collect();
        columns::sort(&mut steps, &keys);
        Ok(format.render(&steps, !self.parsed.has("noheader")))
    }

    fn format<T>(&self, fields: &Fields<T>, preset: Option<&str>, default: &str) -> Result<Format<T>> {
        Format::chosen(self.parsed, fields, preset, ["SQUEUE_FORMAT", "SQUEUE_FORMAT2"], default)
    }
}
