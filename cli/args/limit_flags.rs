//! The flags of `neap limits set`: one for each limit.

use std::collections::BTreeMap;

use clap::{Arg, ArgGroup, ArgMatches, Args, Command, FromArgMatches};
use neap_policy::{Bound, Limit};

/// The new value of each limit whose flag was given. `None` returns the limit to the policy's defaults.
pub struct LimitFlags(pub BTreeMap<Limit, Option<Bound>>);

impl Args for LimitFlags {
    fn augment_args(command: Command) -> Command {
        let flag = |limit: Limit| {
            let name: &'static str = limit.key().replace('_', "-").leak();
            Arg::new(limit.key()).long(name).value_name("N").help(limit.help()).value_parser(parse_value)
        };
        let at_least_one = ArgGroup::new("limits").args(Limit::ALL.map(Limit::key)).multiple(true).required(true);
        command.args(Limit::ALL.map(flag)).group(at_least_one)
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for LimitFlags {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        Ok(Self(Limit::ALL.into_iter().filter_map(|limit| Some((limit, *matches.get_one(limit.key())?))).collect()))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        self.0.extend(Self::from_arg_matches(matches)?.0);
        Ok(())
    }
}

fn parse_value(text: &str) -> Result<Option<Bound>, String> {
    match text {
        "default" => Ok(None),
        "unlimited" => Ok(Some(Bound::Unlimited)),
        _ => match text.parse() {
            Ok(number) => Ok(Some(Bound::AtMost(number))),
            Err(_) => Err(format!("give a whole number up to {}, `unlimited` or `default`", u32::MAX)),
        },
    }
}
