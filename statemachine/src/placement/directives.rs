//! The whole text of `--map-by` and `--bind-to`, modifiers included.

use super::{BindTo, Level, Mapper, Plan, Policy, PolicyError, policy::unknown};

/// What `--map-by` says beyond one program's policy.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct MapModifiers {
    oversubscribe: Option<bool>,
    hwthreads: Option<bool>,
    /// Leave out the launcher's machine.
    pub no_local: bool,
    /// The input of the sequential or rankfile mapper, for the caller to read.
    pub file: Option<String>,
}

impl MapModifiers {
    /// Sets what they say of the whole job.
    pub fn apply_to(&self, plan: &mut Plan) {
        plan.oversubscribe = self.oversubscribe.or(plan.oversubscribe);
        plan.hwthreads = self.hwthreads.unwrap_or(plan.hwthreads);
    }
}

impl Policy {
    /// Reads text such as `ppr:2:package:PE=4` or `:OVERSUBSCRIBE`.
    pub fn set_map_by(&mut self, text: &str) -> Result<MapModifiers, PolicyError> {
        let mut words = words(text).peekable();
        // In `:OVERSUBSCRIBE` and `pe-list=0,1` there are only modifiers.
        let first = words.next_if(|word| !word.contains('=')).unwrap_or("");
        if !first.is_empty() {
            (self.mapper, self.map_by, self.per_resource, self.span) = (None, None, None, false);
            if first.eq_ignore_ascii_case("ppr") {
                self.per_resource = Some(count(words.next().unwrap_or(""))?);
                self.map_by = Some(words.next().unwrap_or("").parse()?);
            } else if let Ok(mapper) = first.parse() {
                self.mapper = Some(mapper);
            } else {
                self.map_by = Some(first.parse()?);
            }
        }
        let mut modifiers = MapModifiers::default();
        let reads_file = matches!(self.mapper, Some(Mapper::Sequential | Mapper::Rankfile));
        for word in words.filter(|word| !word.is_empty()) {
            let (name, value) = word.split_once('=').map_or((word, None), |(k, v)| (k, Some(v)));
            match (name.to_ascii_lowercase().as_str(), value) {
                ("pe", Some(cpus)) => self.cpus_per_rank = Some(count(cpus)?),
                ("pe-list", Some(list)) => self.cpu_list = Some(list.parse()?),
                ("file", Some(path)) if reads_file => modifiers.file = Some(path.into()),
                ("span", None) => self.span = true,
                ("ordered", None) => self.ordered = true,
                ("oversubscribe", None) => modifiers.oversubscribe = Some(true),
                ("nooversubscribe", None) => modifiers.oversubscribe = Some(false),
                ("hwtcpus", None) => modifiers.hwthreads = Some(true),
                ("corecpus", None) => modifiers.hwthreads = Some(false),
                ("nolocal", None) => modifiers.no_local = true,
                // Child jobs always inherit the plan.
                ("inherit", None) => {}
                _ => {
                    let choices = "PE=N, SPAN, OVERSUBSCRIBE, NOOVERSUBSCRIBE, NOLOCAL, HWTCPUS, \
                                   CORECPUS, ORDERED, and FILE=FILE after seq or rankfile";
                    return Err(unknown(word, "mapping modifier", choices));
                }
            }
        }
        Ok(modifiers)
    }

    /// Reads text such as `core:overload-allowed`, and says whether it asks for a report.
    pub fn set_bind_to(&mut self, text: &str) -> Result<bool, PolicyError> {
        let (lower, mut report) = (text.to_ascii_lowercase(), false);
        let mut words = words(&lower);
        match words.next().unwrap_or("") {
            "" if !text.is_empty() => {}
            "cpu-list" | "cpulist" => self.bind_to = Some(BindTo::Object(Level::Core)),
            object => self.bind_to = Some(object.parse()?),
        }
        for word in words {
            match word {
                "overload-allowed" | "overload" | "oversubscribe-allowed" => self.overload = true,
                "no-overload" => self.overload = false,
                "if-supported" => self.if_supported = true,
                "ordered" => self.ordered = true,
                "report" => report = true,
                // Hydra's core:2.
                _ if word.parse::<u32>().is_ok() => self.cpus_per_rank = Some(count(word)?),
                _ => {
                    let choices = "overload-allowed, no-overload, if-supported, ordered, report";
                    return Err(unknown(word, "binding modifier", choices));
                }
            }
        }
        Ok(report)
    }
}

/// Open MPI 4 separates modifiers by commas, which lists of cores also have.
fn words(text: &str) -> impl Iterator<Item = &str> {
    text.split(':').flat_map(|part| {
        let lower = part.to_ascii_lowercase();
        let is_list = lower.starts_with("pe-list=") || lower.starts_with("file=");
        part.split(move |letter| letter == ',' && !is_list)
    })
}

fn count(word: &str) -> Result<u32, PolicyError> {
    word.parse().ok().filter(|&count| count > 0).ok_or_else(|| PolicyError::Count(word.into()))
}
