//! `why`, and what dry runs say.

use anyhow::Result;
use neap_client::Method;
use neap_protocol::api::{DryRun, Effect, Explanation, Standing};
use neap_spec::request::JobRequest;
use neap_spec::states::JobState;
use neap_spec::text::printable;
use neap_spec::units::Time;

use super::Context;
use crate::print::{self, joined, or_dash, roughly};

pub async fn why(context: &Context, reference: &str) -> Result<()> {
    let why = context.client.why(reference).await?;
    context.show(&why, print_explanation)
}

pub fn reason_lines(why: &Explanation) -> impl Iterator<Item = String> {
    why.reasons.iter().map(|reason| format!("{}: {}", why.state, printable(&reason.message)))
}

fn print_explanation(why: &Explanation) -> Result<()> {
    for (line, reason) in reason_lines(why).zip(&why.reasons) {
        print::line(line)?;
        reason.remedy.iter().try_for_each(|remedy| print::line(format!("  to clear it: {}", printable(remedy))))?;
    }
    why.standing.iter().flat_map(|standing| standing_lines(why.state, standing)).try_for_each(print::line)?;
    let Some(start) = &why.expected_start else { return Ok(()) };
    let wait = Time::from_rfc3339(start).map_or(0, |start| start.since(Time::now()).as_secs());
    print::line(format!("expected start: {start}, in about {}", roughly(wait)))
}

fn standing_lines(state: JobState, standing: &Standing) -> [String; 2] {
    let Standing { place, of, priority, terms, .. } = standing;
    let among = if state == JobState::Held { " held for this user in this bank" } else { "" };
    let overdue = if standing.overdue { "; it is overdue, so it goes before every job that is not" } else { "" };
    let run = standing.expected_run_seconds.map(|seconds| format!("; expected to run for {}", roughly(seconds)));
    let terms = [
        ("fair_share", terms.fair_share),
        ("queue", terms.queue),
        ("age", terms.age),
        ("short_jobs", terms.short_jobs),
        ("nice", terms.nice),
    ];
    // Adding 0 turns a negative zero into a plain one.
    let terms = joined(terms.map(|(name, points)| format!("{name} {}", points.round() + 0.0)), ", ");
    [
        format!(
            "place in line: {place} of {of}{among}, after {}{overdue}{}",
            roughly(standing.waited_seconds),
            run.unwrap_or_default()
        ),
        format!("priority: {priority:.0} ({terms})"),
    ]
}

pub async fn dry_run(context: &Context, request: JobRequest) -> Result<()> {
    let outcome: DryRun = context.client.send(Method::POST, "/v1/dry-run", &request).await?;
    context.show(&outcome, |DryRun { job, nodes, why, effects }| {
        print::note("this is a dry run, and nothing was submitted");
        if nodes.is_empty() {
            print::line(format!("the job would be {}", job.state))?;
            print_explanation(why)?;
        } else {
            let when = if effects.is_empty() { "now" } else { "as soon as others have made room" };
            print::line(format!("the job would start {when}, on {}", joined(nodes, ", ")))?;
        }
        print_effects(effects)
    })
}

pub fn print_effects(effects: &[Effect]) -> Result<()> {
    if effects.is_empty() {
        return Ok(());
    }
    let row = |effect: &Effect| {
        let replicas = effect.replicas.map(|(before, after)| format!("{before} to {after}"));
        vec![
            effect.id.to_string(),
            effect.name.clone(),
            effect.user.clone(),
            effect.from.to_string(),
            effect.to.to_string(),
            or_dash(replicas),
            effect.reason.clone().unwrap_or_default(),
        ]
    };
    print::table(&["JOB", "NAME", "USER", "IS", "WOULD BE", "REPLICAS", "WHY"], effects.iter().map(row))
}
