//! A request's options as command-line flags, and the parsers of their values.

use std::os::unix::ffi::OsStrExt;

use clap::builder::{OsStringValueParser, PathBufValueParser, PossibleValuesParser, TypedValueParser};
use clap::{Arg, ArgGroup, Args, Command};

use super::{JobName, JobRequest, Purpose};
use crate::environment::Setting;
use crate::output_file;
use crate::text::OsText;
use crate::units::parse_duration;

/// The group that has every flag which [`add_to`] adds.
pub const GROUP: &str = "request";

/// Adds the flags that `purpose` takes. `JobRequest::from_arg_matches` reads them.
pub fn add_to(mut command: Command, purpose: Purpose) -> Command {
    let all = JobRequest::augment_args(Command::new(GROUP));
    let mut offered = ArgGroup::new(GROUP).multiple(true);
    for flag in all.get_arguments() {
        let id = flag.get_id();
        if purpose.takes(field_of(&all, flag)) {
            offered = offered.arg(id);
            command = command.arg(flag.clone().display_order(None));
        } else {
            // clap's derived reader asks for every id, and an empty group answers "absent".
            command = command.group(ArgGroup::new(id));
        }
    }
    command.group(offered)
}

/// The flags of `totals`, `range` and `serving` are in groups of those names.
fn field_of<'a>(all: &'a Command, flag: &'a Arg) -> &'a str {
    let group = all.get_groups().find(|group| group.get_args().any(|id| id == flag.get_id()));
    group.map_or(flag.get_id(), ArgGroup::get_id).as_str()
}

/// A parser that keeps the text as it was written, once `parse` has accepted it.
pub fn checked<T>(
    parse: impl Fn(&str) -> Result<T, String> + Clone,
) -> impl Fn(&str) -> Result<String, String> + Clone {
    move |text| parse(text).map(|_| text.to_owned())
}

pub fn gpu_count(text: &str) -> Result<u32, &'static str> {
    text.parse().map_err(|_| "give a whole number from 0, or for a part of a GPU, a size like --gpu-memory 10G")
}

/// A parser for one of the values of `words!`.
pub fn one_of<T: Copy + Send + Sync + 'static, const N: usize>(
    all: [T; N],
    word: fn(T) -> &'static str,
) -> impl TypedValueParser<Value = T> {
    let find = move |text: String| all.into_iter().find(|&each| word(each) == text).ok_or("it is not a choice");
    PossibleValuesParser::new(all.map(word)).try_map(find)
}

pub fn duration(text: &str) -> Result<String, String> {
    checked(parse_duration)(text)
}

pub(super) fn job_name(text: &str) -> Result<JobName, &'static str> {
    if text.is_empty() || text.contains(':') {
        return Err("give only ids, like --after 7,8; the flag itself says how they must end");
    }
    Ok(JobName::Text(text.to_owned()))
}

pub(super) fn path() -> impl TypedValueParser<Value = OsText> {
    PathBufValueParser::new().map(|path| path.into_os_string().into())
}

pub(super) fn file_pattern() -> impl TypedValueParser<Value = OsText> {
    OsStringValueParser::new().map(OsText::from).try_map(|pattern| output_file::check(&pattern).map(|()| pattern))
}

pub fn variable() -> impl TypedValueParser<Value = Setting> {
    OsStringValueParser::new().try_map(|text| {
        let mut parts = text.as_bytes().splitn(2, |&byte| byte == b'=').map(|part| OsText(part.to_vec()));
        let name = parts.next().filter(|name| !name.0.is_empty()).ok_or("write it like NAME=VALUE")?;
        Ok::<_, &str>((name, parts.next()))
    })
}
