//! Job files: TOML whose keys are the long flags, with `_` for `-`.
//!
//! Each key is parsed as its flag, so a new option needs nothing here.

use std::any::TypeId;
use std::error::Error;

use clap::{Arg, ArgAction, Command, FromArgMatches};
use neap_files::toml_reader::{Fields, Reader};
use neap_spec::job::JobKind;
use neap_spec::problem::Problem;
use neap_spec::request::{JobRequest, Purpose, flags};

pub fn parse(text: &str, kind: JobKind) -> Result<JobRequest, Vec<Problem>> {
    let (reader, mut request) = (Reader::new(text), JobRequest::default());
    let definition = flags::add_to(Command::new("file").no_binary_name(true), Purpose::Submit(kind));
    reader.read_document(|file| {
        // A list is run as it is, and one string is a line for the shell.
        let words =
            file.texts("command").map(|words| words.unwrap_or_else(|line| vec!["sh".into(), "-c".into(), line]));
        request.command = words.map(|words| words.iter().map(|word| word.as_str().into()).collect());
        request.env = file.pairs("env").iter().map(|(name, value)| ((**name).into(), Some((**value).into()))).collect();
        let mut parser = definition.clone();
        for flag in definition.get_arguments().filter(|flag| flag.get_id() != "env") {
            let Some(long) = flag.get_long() else { continue };
            let key = long.replace('-', "_");
            let words = values(file, &key, flag).into_iter().map(|value| format!("--{long}={value}"));
            let matches = parser.try_get_matches_from_mut(words);
            if let Err(error) = matches.and_then(|matches| request.update_from_arg_matches(&matches)) {
                let cause = error.source().map_or("a value is needed; give one".to_owned(), ToString::to_string);
                file.problem(&key, format!("in `{key}`, {cause}"));
            }
        }
    });
    reader.finish().map(|()| request)
}

/// The key's values as text, if they have the TOML type that the flag calls for.
fn values(file: &mut Fields, key: &str, flag: &Arg) -> Vec<String> {
    let parsed = flag.get_value_parser().type_id();
    if parsed == TypeId::of::<u32>() {
        file.number(key).iter().map(u32::to_string).collect()
    } else if parsed == TypeId::of::<bool>() {
        file.flag(key).iter().map(bool::to_string).collect()
    } else if matches!(flag.get_action(), ArgAction::Append) {
        file.texts(key).map_or_else(Vec::new, |texts| texts.unwrap_or_else(|text| vec![text]))
    } else {
        file.text(key).into_iter().collect()
    }
}
