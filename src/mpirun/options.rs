//! The table of options, and the means to read their values.

mod environment;
mod job;
mod placement;

use std::{error::Error, ffi::OsString, fmt::Write, path::PathBuf, str::FromStr};

pub use self::{
    environment::{NAME_AND_VALUE, apply_environment},
    job::port_range,
    placement::resource_count,
};
use super::{Flavor, draft::Draft, error::BadValue};

const SECTIONS: [(&str, &[Opt]); 10] = [
    ("Programs", job::PROGRAMS),
    ("Hosts", placement::HOSTS),
    ("Mapping and binding", placement::MAPPING),
    ("Environment", environment::ENVIRONMENT),
    ("Input and output", job::OUTPUT),
    ("Ending and recovery", job::ENDING),
    ("Clusters and other hosts", job::CLUSTER),
    ("Looking and debugging", job::DEBUGGING),
    ("Open MPI's other spellings of --map-by and --bind-to", placement::SHORTHANDS),
    ("General", job::GENERAL),
];

type Applied = Result<(), BadValue>;

/// One option.
pub struct Opt {
    /// Its spellings, the usual one first, separated by spaces. Each takes one dash or two.
    names: &'static str,
    /// A word for each value that follows it.
    pub values: &'static str,
    help: &'static str,
    pub apply: fn(&mut Draft, Values) -> Applied,
}

const fn opt(
    names: &'static str,
    values: &'static str,
    help: &'static str,
    apply: fn(&mut Draft, Values) -> Applied,
) -> Opt {
    Opt { names, values, help, apply }
}

impl Opt {
    pub fn is_named(&self, name: &str) -> bool {
        self.names.split(' ').any(|own| own == name)
    }
}

fn all() -> impl Iterator<Item = &'static Opt> {
    SECTIONS.into_iter().flat_map(|(_, options)| options)
}

/// Each option's section, spellings, values and help, for completions and manual pages.
pub fn described() -> impl Iterator<Item = (&'static str, &'static str, &'static str, &'static str)>
{
    SECTIONS.into_iter().flat_map(|(title, options)| {
        options.iter().map(move |option| (title, option.names, option.values, option.help))
    })
}

pub fn find(name: &str) -> Option<&'static Opt> {
    all().find(|option| option.is_named(name))
}

/// The spelling that is most like `name`.
pub fn nearest(name: &str) -> String {
    let name: String = name.chars().take(64).collect();
    let likeness = |known: &&str| (strsim::jaro_winkler(&name, known) * 1e6) as u32;
    dashed(all().flat_map(|option| option.names.split(' ')).max_by_key(likeness).unwrap_or("help"))
}

fn dashed(name: &str) -> String {
    format!("{}{name}", if name.len() <= 2 { "-" } else { "--" })
}

pub fn help(flavor: Flavor) -> String {
    let (command, binding) = match flavor {
        Flavor::Run | Flavor::Torchrun => ("run", "Ranks are bound only if an option asks for it."),
        Flavor::Mpirun => ("mpirun", "Ranks are bound as under Open MPI."),
    };
    let mut text = format!(
        "Run a parallel job. {binding}\n\n\
         Usage: forte {command} [OPTIONS] PROGRAM [ARGS] [: [OPTIONS] PROGRAM [ARGS]]...\n\n\
         Every option takes one dash or two. Write '\\:' for an argument that is only a colon.\n\
         A DURATION is seconds, or has units as in 1h30m. RANKS is a list such as 0,4-7.\n"
    );
    for (title, options) in SECTIONS {
        let _ = write!(text, "\n{title}:\n");
        for Opt { names, values, help, .. } in options {
            let names: Vec<_> = names.split(' ').map(dashed).collect();
            let usage = format!("{} {values}", names.join(", "));
            let gap = if usage.len() > 32 {
                format!("\n{:35}", "")
            } else {
                " ".repeat(33 - usage.len())
            };
            let usage = if usage.len() > 32 { usage.trim_end() } else { &usage };
            let _ = writeln!(text, "  {usage}{gap}{}", help.replace('\n', &format!("\n{:35}", "")));
        }
    }
    text
}

/// The values that followed an option.
#[derive(Clone, Copy)]
pub struct Values<'a>(pub &'a [OsString]);

impl<'a> Values<'a> {
    fn raw(self) -> OsString {
        self.0.first().cloned().unwrap_or_default()
    }

    fn path(self) -> Result<PathBuf, BadValue> {
        Some(self.raw())
            .filter(|path| !path.is_empty())
            .map(PathBuf::from)
            .ok_or(expected("", "a path"))
    }

    fn text(self) -> Result<&'a str, BadValue> {
        self.0.first().and_then(|value| value.to_str()).ok_or_else(|| expected(self.raw(), "text"))
    }

    fn parse<T: FromStr<Err: Error + Send + Sync + 'static>>(self) -> Result<T, BadValue> {
        self.text()?.parse().map_err(|error| BadValue::Unparsed(Box::new(error)))
    }

    fn number(self) -> Result<u32, BadValue> {
        self.text()?.trim().parse().map_err(|_| expected(self.raw(), "a whole number"))
    }

    fn count(self) -> Result<u32, BadValue> {
        let count = self.number().ok().filter(|&count| count > 0);
        count.ok_or_else(|| expected(self.raw(), "a number from 1 up"))
    }
}

fn truth(text: &str) -> Result<bool, BadValue> {
    match text.to_ascii_lowercase().as_str() {
        "1" | "true" | "t" | "yes" | "y" | "enabled" => Ok(true),
        "0" | "false" | "f" | "no" | "n" | "disabled" | "" => Ok(false),
        _ => Err(expected(text, "true or false")),
    }
}

pub fn expected(value: impl Into<OsString>, expected: &'static str) -> BadValue {
    BadValue::Expected { value: value.into().display().to_string(), expected }
}

fn set<T>(field: &mut T, value: impl Into<T>) -> Applied {
    *field = value.into();
    Ok(())
}

/// Applies the option `name` on behalf of another. For a switch, `value` says whether to.
fn forward(draft: &mut Draft, name: &str, value: &str) -> Applied {
    match find(name) {
        Some(option) if option.values.is_empty() && !truth(value)? => Ok(()),
        Some(option) => (option.apply)(draft, Values(&[value.into()])),
        None => Err(expected(name, "an option")),
    }
}

/// Applies a list of Open MPI 5's directives, such as `tag,dir=out`. Each of `known` pairs a
/// directive's spellings with the option that it stands for.
fn directives(
    draft: &mut Draft,
    list: &str,
    known: &[(&str, &str)],
    kind: &'static str,
) -> Applied {
    for directive in list.split(',') {
        let (name, value) = directive.split_once('=').unwrap_or((directive, "true"));
        let is_it = |names: &str| names.split(' ').any(|own| own.eq_ignore_ascii_case(name));
        let (_, option) =
            known.iter().find(|(names, _)| is_it(names)).ok_or(expected(name, kind))?;
        if !directive.contains('=') && find(option).is_some_and(|option| !option.values.is_empty())
        {
            return Err(expected(directive, "complete without =VALUE"));
        }
        forward(draft, option, value)?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_two_options_share_a_spelling() {
        let mut names: Vec<_> = all().flat_map(|option| option.names.split(' ')).collect();
        names.sort_unstable();
        assert_eq!(names.windows(2).find(|pair| pair[0] == pair[1]), None);
    }

    #[test]
    fn the_help_fits_a_wide_terminal() {
        assert_eq!(help(Flavor::Run).lines().find(|line| line.len() > 100), None);
    }
}
