//! The options of `forte run` that `forte torchrun` takes too, and hands on as they were typed.

use std::ffi::OsString;

use clap::{Arg, ArgAction, ArgMatches, Args, Command, FromArgMatches, value_parser};

use crate::mpirun;

const NAMES: &str = "host hostfile replicated detach name wdir set-env timeout startup-timeout \
    progress-timeout memory-limit lease constrain oversubscribe starter ssh-command ssh-args \
    interface ports tag-output tag-host timestamp-output json-output display-map timing quiet";

/// Each use of an option, with its value unless it is a switch.
pub struct Passed(Vec<(&'static str, Option<OsString>)>);

/// Each option's name, the word for its value, and its help.
fn options() -> impl Iterator<Item = (&'static str, &'static str, &'static str)> {
    mpirun::described().filter_map(|(_, spellings, value, help)| {
        let name = spellings.split(' ').find(|name| NAMES.split(' ').any(|it| it == *name))?;
        Some((name, value, help))
    })
}

impl Passed {
    pub fn first_of(&self, names: &[&str]) -> Option<&'static str> {
        self.0.iter().map(|(name, _)| *name).find(|name| names.contains(name))
    }

    pub fn words(&self) -> impl Iterator<Item = OsString> {
        self.0.iter().map(|(name, value)| {
            let mut word = OsString::from(format!("--{name}"));
            word.extend(value.iter().flat_map(|value| ["=".into(), value.clone()]));
            word
        })
    }
}

impl Args for Passed {
    fn augment_args(command: Command) -> Command {
        command.args(options().map(|(name, value, help)| {
            let arg = Arg::new(name).long(name).help(help).help_heading("Forte's own options");
            match value {
                "" => arg.action(ArgAction::SetTrue),
                _ => arg
                    .value_name(value)
                    .value_parser(value_parser!(OsString))
                    .action(ArgAction::Append),
            }
        }))
    }

    fn augment_args_for_update(command: Command) -> Command {
        Self::augment_args(command)
    }
}

impl FromArgMatches for Passed {
    fn from_arg_matches(matches: &ArgMatches) -> Result<Self, clap::Error> {
        let mut given = Vec::new();
        for (name, value, _) in options() {
            if value.is_empty() {
                given.extend(matches.get_flag(name).then_some((name, None)));
            } else {
                let values = matches.get_many::<OsString>(name).into_iter().flatten();
                given.extend(values.map(|value| (name, Some(value.clone()))));
            }
        }
        Ok(Self(given))
    }

    fn update_from_arg_matches(&mut self, matches: &ArgMatches) -> Result<(), clap::Error> {
        Self::from_arg_matches(matches).map(|new| *self = new)
    }
}
