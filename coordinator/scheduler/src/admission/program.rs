//! Resolves and checks a job's program.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use neap_spec::ids::MAX_NAME_LENGTH;
use neap_spec::image::Reference;
use neap_spec::job::{JobKind, Work};
use neap_spec::output_file;
use neap_spec::program::{AttachedInput, DEFAULT_HANG_UP_AFTER, Program, RunOn, Terminal};
use neap_spec::request::JobRequest;
use neap_spec::text::{OsText, printable};
use neap_spec::units::{format_duration, format_size, parse_duration};
use neap_spec::warning::Warning;

const HANG_UP_AFTER: RangeInclusive<Duration> = Duration::from_secs(2)..=Duration::from_secs(3600);
/// What a job that runs nothing shows as its command, and so as its name.
const ALLOCATION: &str = "allocation";

pub fn resolve_program(mut request: JobRequest, work: Work) -> Result<Program, String> {
    check_choices(request.env.len() + request.chosen.set.len() + request.chosen.kept.len())?;
    request.apply_env()?;
    check_placement_of_command(&mut request)?;
    let program = Program {
        stdin: attached_input(&request)?.map(Box::new),
        terminal: terminal(&request)?.map(Box::new),
        warning: warning(&request, work)?.map(Box::new),
        options: request.task_options().into(),
        command: request.command.unwrap_or_default(),
        script: request.script,
        directory: request.directory,
        environment: request.environment.map(Arc::new),
        chosen: request.chosen.into(),
        umask: request.umask,
        has_forgotten: false,
        is_attached: request.attached,
    };
    check_program(&program).map(|()| program)
}

pub fn check_program(program: &Program) -> Result<(), String> {
    let options = &program.options;
    let needs_command = options.image.is_none() || program.script.is_some();
    if program.command.first().map_or(needs_command, |word| word.0.is_empty()) {
        return Err("the job has no command; give one".to_owned());
    }
    match options.image_options() {
        Some(image) => image.check()?,
        None if options.mount.is_empty() && options.image_workdir.is_none() => {}
        None => return Err("--mount and --image-workdir are for an image; add --image, or leave them out".to_owned()),
    }
    // `NAME=VALUE program` could only fail, and would show the value, often a secret, in the job's name and message.
    if let Some((name, _)) = program.command.first().map(OsText::lossy).unwrap_or_default().split_once('=')
        && program.script.is_none()
        && name.chars().all(|letter| letter.is_ascii_alphanumeric() || letter == '_')
    {
        return Err(format!("the command starts with {name}=..., which only a shell understands; put `env` before it"));
    }
    if program.texts().any(|text| text.0.contains(&0)) {
        return Err("an argument, path or variable has a NUL byte, which no program can be given; remove it".to_owned());
    }
    if let Some((name, _)) = program.variables().find(|(name, _)| name.0.iter().skip(1).any(|&byte| byte == b'=')) {
        return Err(format!("the variable {:?} has `=` in its name; give its name and value apart", name.lossy()));
    }
    if program.directory.as_ref().is_some_and(|directory| !directory.0.starts_with(b"/")) {
        return Err("the working directory must be an absolute path".to_owned());
    }
    let files = [&program.options.output, &program.options.error, &program.options.input];
    files.into_iter().flatten().try_for_each(output_file::check)?;
    check_choices(program.chosen.set.len() + program.chosen.kept.len())?;
    if program.size() > Program::MAX_SIZE {
        let (size, most) = (format_size(program.size() as u64), format_size(Program::MAX_SIZE as u64));
        return Err(format!(
            "the command, script and environment take {size}, and the most is {most}; move some into a file"
        ));
    }
    Ok(())
}

pub fn check_choices(count: usize) -> Result<(), String> {
    if count > Program::MAX_CHOSEN {
        return Err(format!("--env takes at most {} variables; export the others", Program::MAX_CHOSEN));
    }
    Ok(())
}

pub fn name_after(program: &Program) -> String {
    let image = program.options.image.as_ref().and_then(|image| image.parse::<Reference>().ok());
    let path = match program.command.first().filter(|word| image.is_none() || !word.0.starts_with(b"-")) {
        Some(word) => word.lossy(),
        None => image.as_ref().map(Reference::short_name).unwrap_or_default().into(),
    };
    let name: String = printable(path.rsplit('/').next().unwrap_or_default()).chars().take(MAX_NAME_LENGTH).collect();
    if name.trim().is_empty() { "job".to_owned() } else { name.trim().to_owned() }
}

fn terminal(request: &JobRequest) -> Result<Option<Terminal>, String> {
    let Some(window) = request.terminal else { return Ok(None) };
    let JobRequest { kind, nodes, array, output, error, hang_up_after, .. } = request;
    if *kind == JobKind::Inference || nodes.is_some_and(|nodes| nodes > 1) || array.is_some() {
        return Err("--pty is for one task; submit the job without it, and enter any task with `neap exec`".to_owned());
    }
    if output.is_some() || error.is_some() {
        return Err("with --pty, the output goes to the terminal; leave out --output and --error".to_owned());
    }
    let hang_up_after = hang_up_after.as_deref().map_or(Ok(DEFAULT_HANG_UP_AFTER), parse_hang_up_after)?;
    Ok(Some(Terminal { window, hang_up_after }))
}

fn attached_input(request: &JobRequest) -> Result<Option<AttachedInput>, String> {
    if !request.stdin || request.terminal.is_some() {
        return Ok(None);
    }
    if request.kind == JobKind::Inference || request.array.is_some() {
        return Err("standard input is for one training job; give the others a file".to_owned());
    }
    Ok(Some(AttachedInput { hang_up_after: request.hang_up_after.as_deref().map(parse_hang_up_after).transpose()? }))
}

fn check_placement_of_command(request: &mut JobRequest) -> Result<(), String> {
    if request.kind == JobKind::Inference && (request.run_on.is_some() || request.signal_to.is_some()) {
        return Err("run_on and signal_to are for training; leave them out here".to_owned());
    }
    if request.signal_to.is_some() && request.signal.is_none() {
        return Err("--signal-to says who gets --signal; give that too".to_owned());
    }
    if request.run_on == Some(RunOn::None) {
        let command = request.command.get_or_insert_with(|| vec![ALLOCATION.into()]);
        if *command != [ALLOCATION.into()] || request.terminal.is_some() {
            return Err("with --run-on none, nothing runs; leave out the command, and start it with `neap step`".into());
        }
    }
    Ok(())
}

fn parse_hang_up_after(text: &str) -> Result<Duration, String> {
    let hang_up_after = parse_duration(text)?;
    if !HANG_UP_AFTER.contains(&hang_up_after) {
        let [least, most] = [*HANG_UP_AFTER.start(), *HANG_UP_AFTER.end()].map(format_duration);
        return Err(format!("--hang-up-after must be from {least} to {most}"));
    }
    Ok(hang_up_after)
}

fn warning(request: &JobRequest, work: Work) -> Result<Option<Warning>, String> {
    let Some(warning) = request.signal.as_deref().map(str::parse::<Warning>).transpose()? else { return Ok(None) };
    match work {
        Work::Training { time_limit: Some(limit), .. } if warning.before >= limit => Err(format!(
            "--signal {warning} would come before the job began, as its time limit is {}; give less notice",
            format_duration(limit)
        )),
        Work::Training { .. } => Ok(Some(warning)),
        Work::Inference(_) => Err("signal is for training; leave it out here".to_owned()),
    }
}
