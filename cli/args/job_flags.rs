//! The arguments of `submit`, `run` and `rerun`. Their job options are defined by [`JobRequest`].

use std::ffi::OsString;
use std::marker::PhantomData;
use std::path::PathBuf;

use clap::builder::TypedValueParser;
use clap::{ArgMatches, Args, Command, FromArgMatches};
use neap_protocol::api::Rerun;
use neap_spec::environment::Setting;
use neap_spec::job::JobKind;
use neap_spec::request::{JobRequest, Purpose, flags};
use neap_spec::text::OsText;

use super::not_empty;
use crate::job_request;

/// A command that takes job options.
pub trait TakesOptions {
    const PURPOSE: Purpose;

    /// Changes the flags that mean something else to this command.
    fn adjust(command: Command) -> Command {
        command
    }
}

/// The flags of those job options that the command `C` takes.
pub struct Options<C>(pub JobRequest, PhantomData<C>);

impl<C: TakesOptions> Args for Options<C> {
    fn augment_args(command: Command) -> Command {
        C::adjust(flags::add_to(command, C::PURPOSE))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl<C> FromArgMatches for Options<C> {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(JobRequest::from_arg_matches(matches)?, PhantomData))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.update_from_arg_matches(matches)
    }
}

#[derive(Args)]
pub struct TrainingFlags {
    /// A job file: TOML whose keys are these flags, and `command`. Flags override it
    #[arg(short, long)]
    file: Option<PathBuf>,
    #[command(flatten)]
    options: Options<Self>,
    /// The program and its arguments, which no shell reads. Or a shell script, which runs as it is now
    #[arg(required_unless_present_any = ["file", "run_on", "image"], trailing_var_arg = true, value_name = "CMD")]
    command: Vec<OsString>,
}

impl TakesOptions for TrainingFlags {
    const PURPOSE: Purpose = Purpose::Submit(JobKind::Training);
}

impl TrainingFlags {
    pub fn request(self) -> anyhow::Result<JobRequest> {
        // clap does not say whether the command followed `--`.
        let follows_dashes = std::env::args_os().rev().nth(self.command.len()).is_some_and(|word| word == "--");
        let request = JobRequest { command: given_command(self.command), ..self.options.0 };
        job_request::training(request, self.file.as_deref(), follows_dashes)
    }
}

pub fn given_command(words: Vec<OsString>) -> Option<Vec<OsText>> {
    (!words.is_empty()).then(|| words.into_iter().map(Into::into).collect())
}

#[derive(Args)]
pub struct RerunFlags {
    /// An id, or an element like 7_3
    #[arg(value_parser = not_empty())]
    pub job: String,
    /// Of an array, only the elements that have failed or been cancelled
    #[arg(long)]
    failed: bool,
    #[command(flatten)]
    options: Options<Self>,
}

impl TakesOptions for RerunFlags {
    const PURPOSE: Purpose = Purpose::Rerun;

    fn adjust(command: Command) -> Command {
        let with_value = |setting: Setting| setting.1.is_some().then_some(setting).ok_or("write it like NAME=VALUE");
        let command = command.mut_arg("time", |flag| flag.help("Another time limit"));
        command.mut_arg("env", |flag| {
            flag.help("Set a variable. May be repeated").value_parser(flags::variable().try_map(with_value))
        })
    }
}

impl From<RerunFlags> for Rerun {
    fn from(RerunFlags { failed, options: Options(request, _), .. }: RerunFlags) -> Self {
        job_request::warn_of_overridden(&request.env);
        Self { request, failed, caller: None }
    }
}
