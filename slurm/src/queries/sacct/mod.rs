//! `sacct`.

mod fields;
mod filter;
pub(super) mod table;

use std::ffi::OsString;
use std::process::ExitCode;
use std::rc::Rc;

use anyhow::{Context, Result, bail};
use fields::{FIELDS, Record};
use filter::Filter;
use table::{Style, Table};

use super::flags;
use super::jobs::{self, Finished, Job, Selection};
use super::steps::{derived_exit, steps_of};
use crate::getopt::{Flag, Parsed, Syntax};
use crate::{cluster, print};

const FLAGS: &[Flag] = &[
    Flag::value("jobs").short('j').aliases(&["job"]).help("Only these jobs or steps, from any time"),
    Flag::value("starttime").short('S').help("The start of the period [default: midnight]"),
    Flag::value("endtime").short('E').help("The end of the period [default: now]"),
    Flag::value("state").short('s').help("Only jobs that were in these states during the period"),
    Flag::value("user").short('u').aliases(&["uid"]).help("These users' jobs [default: your own]"),
    Flag::switch("allusers").short('a').help("Every user's jobs"),
    Flag::value("group").short('g').aliases(&["gid"]).help("Only the jobs of these groups' users"),
    Flag::value("accounts").short('A').help("Only jobs in these banks"),
    Flag::value("partition").short('r').help("Only jobs in these queues"),
    Flag::value("name").help("Only jobs with these names"),
    Flag::value("nodelist").short('N').help("Only jobs that ran on any of these nodes"),
    Flag::value("nnodes").short('i').help("Only jobs with this many nodes, like 2 or 2-8"),
    Flag::value("ncpus").short('I').help("Only jobs with this many cores"),
    Flag::value("timelimit-min").short('k').help("Only jobs with this time limit, or from it to the maximum"),
    Flag::value("timelimit-max").short('K').help("Only jobs with this time limit or a shorter one"),
    Flag::value("constraints").short('C').help("Only jobs that asked for these labels"),
    Flag::value("reason").short('R').help("Only jobs that wait for these reasons"),
    Flag::switch("allocations").short('X').help("Leave out steps"),
    Flag::switch("array").help("Give each element of an array its own line"),
    Flag::value("format").short('o').aliases(&["fields"]).help("The columns, like JobID,JobName%30,State"),
    Flag::switch("helpformat").short('e').aliases(&["help-fields"]).help("List the fields"),
    Flag::switch("brief").short('b').help("Show the id, state and exit code"),
    Flag::switch("long").short('l').help("Show many fields"),
    Flag::switch("noheader").short('n').help("Leave out the headings"),
    Flag::switch("parsable").short('p').help("End each field with |"),
    Flag::switch("parsable2").short('P').help("Put | between fields"),
    Flag::value("delimiter").help("Use this in place of |"),
    Flag::value("units").help("Give sizes in K, M, G, T or P"),
    Flag::switch("noconvert").help("Give sizes in megabytes"),
    Flag::value("qos").short('q'),
    Flag::value("wckeys").short('W'),
    Flag::value("clusters").short('M').aliases(&["cluster"]),
    Flag::switch("duplicates").short('D'),
    Flag::switch("truncate").short('T'),
    Flag::switch("batch-script").short('B'),
    Flag::switch("env-vars"),
    Flag::switch("completion").short('c'),
    Flag::value("file").short('f'),
    Flag::value("flags").short('F'),
    Flag::value("associations").short('x'),
    Flag::switch("json"),
    Flag::switch("yaml"),
    // These print the same in a cluster that is not federated and has no heterogeneous jobs.
    Flag::switch("allclusters").short('L'),
    Flag::switch("federation"),
    Flag::switch("local"),
    Flag::switch("use-local-uid"),
    Flag::optional("whole-hetjob"),
    Flag::switch("verbose").short('v'),
];

const REFUSED: [(&str, &str); 7] = [
    ("truncate", "`neap usage` adds up use within a period"),
    ("batch-script", "`neap rerun` runs a job's script again"),
    ("env-vars", "a job's variables are shown to nobody"),
    ("completion", "leave it out, since neap has one record of finished jobs"),
    ("file", "leave it out, since neap has one record of finished jobs"),
    ("flags", "neap does not record how a job was scheduled"),
    ("associations", "use --user and --accounts"),
];

const FORMAT: &str = "JobID,JobName,Partition,Account,AllocCPUS,State,ExitCode";
const BRIEF_FORMAT: &str = "JobID,State,ExitCode";
const LONG_FORMAT: &str = "JobID,JobIDRaw,JobName,Partition,MaxVMSize,MaxVMSizeNode,MaxVMSizeTask,AveVMSize,MaxRSS,\
    MaxRSSNode,MaxRSSTask,AveRSS,MaxPages,MaxPagesNode,MaxPagesTask,AvePages,MinCPU,MinCPUNode,MinCPUTask,AveCPU,NTasks,\
    AllocCPUS,Elapsed,State,ExitCode,AveCPUFreq,ReqCPUFreqMin,ReqCPUFreqMax,ReqCPUFreqGov,ReqMem,ConsumedEnergy,\
    MaxDiskRead,MaxDiskReadNode,MaxDiskReadTask,AveDiskRead,MaxDiskWrite,MaxDiskWriteNode,MaxDiskWriteTask,AveDiskWrite,\
    ReqTRES,AllocTRES,TRESUsageInAve,TRESUsageInMax,TRESUsageInMaxNode,TRESUsageInMaxTask,TRESUsageInMin,\
    TRESUsageInMinNode,TRESUsageInMinTask,TRESUsageInTot,TRESUsageOutMax,TRESUsageOutMaxNode,TRESUsageOutMaxTask,\
    TRESUsageOutAve,TRESUsageOutTot";

pub fn main(words: Vec<OsString>) -> Result<ExitCode> {
    let parsed = flags::read(&Syntax { usage: "[OPTIONS]", flags: FLAGS, stops_at_operand: false }, words, &[])?;
    flags::refuse_operands(&parsed)?;
    if let Some((name, remedy)) = REFUSED.iter().find(|(name, _)| parsed.has(name)) {
        bail!("--{name} is not supported; {remedy}");
    }
    if parsed.has("duplicates") {
        print::note(
            "--duplicates changes nothing: only a job's last attempt is listed, and `neap show` has the others",
        );
    }
    if parsed.has("helpformat") {
        let line =
            |fields: &[fields::Field]| fields.iter().map(|field| format!("{:20}", field.name)).collect::<String>();
        FIELDS.chunks(4).try_for_each(|fields| print::line(line(fields)))?;
    } else {
        cluster::block_on(list(&parsed))?;
    }
    Ok(ExitCode::SUCCESS)
}

async fn list(parsed: &Parsed) -> Result<()> {
    let (table, unit, client) =
        (Table::<fields::Field>::new(&format(parsed), Style::of(parsed))?, unit(parsed)?, cluster::client()?);
    let (filter, with_steps) = (Filter::new(&client, parsed).await?, !parsed.has("allocations"));
    let selection = Selection {
        references: Some(&filter.references),
        users: &filter.users,
        names: &filter.names,
        finished: Finished::Since(filter.start()),
        with_particulars: with_steps || fields::PARTICULAR.iter().any(|name| table.has(name)),
    };
    let mut jobs = jobs::fetch(&client, selection).await?;
    jobs.retain(|job| filter.matches(job));
    if !parsed.has("array") {
        jobs::fold(&mut jobs, &filter.references);
    }
    if table.has("WorkDir") {
        jobs::complete_particulars(&client, &mut jobs).await?;
    }
    jobs.sort_by_key(|job: &Job| (job.array_id(), !job.folded.is_empty()));
    let mut lines = if parsed.has("noheader") { String::new() } else { table.heading() };
    for job in jobs.into_iter().map(Rc::new) {
        let steps = steps_of(&job);
        let record = Record { job: &job, step: None, derived_exit: derived_exit(&steps), unit };
        let is_named = filter.references.is_empty() || filter.references.to(&job.row).any(|each| each.step.is_none());
        if is_named || !with_steps {
            table.add(&mut lines, &record);
        }
        for step in steps.iter().filter(|step| with_steps && filter.references.has_step(&job.row, &step.id)) {
            table.add(&mut lines, &Record { step: Some(step), ..record });
        }
    }
    print::text(&lines)
}

/// The fields of each `--format`, `--brief` and `--long` add up.
fn format(parsed: &Parsed) -> String {
    let presets = [("brief", BRIEF_FORMAT), ("long", LONG_FORMAT)].into_iter().filter(|(name, _)| parsed.has(name));
    let fields: Vec<_> =
        flags::joined_lists(parsed, "format").into_iter().chain(presets.map(|(_, fields)| fields.to_owned())).collect();
    match std::env::var("SACCT_FORMAT") {
        _ if !fields.is_empty() => fields.join(","),
        Ok(fields) if !fields.is_empty() => fields,
        _ => FORMAT.to_owned(),
    }
}

fn unit(parsed: &Parsed) -> Result<Option<char>> {
    let Some(text) = parsed.text("units") else { return Ok(parsed.has("noconvert").then_some('M')) };
    let unit = text.chars().next().map(|letter| letter.to_ascii_uppercase()).filter(|&letter| "KMGTP".contains(letter));
    unit.map(Some).with_context(|| format!("--units={text:.40}: give one of K, M, G, T and P"))
}
