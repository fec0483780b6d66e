//! Hostfiles in Open MPI's dialect (`node1 slots=4`) and Hydra's (`node1:4`), and lists of
//! fault groups. Keywords and host names are read in any letter case.

use std::collections::{BTreeMap, BTreeSet};

use super::{
    DeclaredNode, GPU, InputError, LineError,
    hostlist::{self, MAX_HOSTS},
    input::{each_line, tightened},
};
use crate::NodeName;

/// What a hostfile says.
#[derive(Debug, Default, PartialEq)]
pub struct Hostfile {
    /// One for each host of each line, in order, whether it is excluded or not.
    entries: Vec<DeclaredNode>,
    /// The names on lines that start with `^`.
    excluded: BTreeSet<NodeName>,
}

impl Hostfile {
    /// Whether it has no line that names a host to use.
    pub fn lists_no_host(&self) -> bool {
        self.entries.is_empty()
    }

    /// Its entries that are not excluded.
    pub fn hosts(&self, is_this_host: impl Fn(&str) -> bool) -> Vec<DeclaredNode> {
        self.allowed(self.entries.clone(), is_this_host)
    }

    /// Those of `nodes` that it does not exclude under any of their names.
    pub fn allowed(
        &self,
        mut nodes: Vec<DeclaredNode>,
        is_this_host: impl Fn(&str) -> bool,
    ) -> Vec<DeclaredNode> {
        let mut excluded = BTreeSet::from_iter(&self.excluded);
        for entry in &self.entries {
            let names = || entry.aliases.iter().chain([&entry.host.name]);
            if names().any(|name| self.excluded.contains(name)) {
                excluded.extend(names());
            }
        }
        let excludes_this_host = excluded.iter().any(|name| is_this_host(name.as_str()));
        nodes.retain(|node| !excluded.contains(&node.host.name));
        nodes.retain(|node| !(excludes_this_host && is_this_host(node.host.name.as_str())));
        nodes
    }
}

/// A host named once with no count has no slots set, which means all that it has; a host named
/// again has one for each bare line.
pub fn parse(text: &str) -> Result<Hostfile, LineError> {
    let mut entries: Vec<DeclaredNode> = Vec::new();
    let mut seen = BTreeMap::<NodeName, Seen>::new();
    let mut excluded = BTreeSet::new();
    each_line(text, |line, _| {
        let line = tightened(line, &['=', ',', ':']);
        if let Some(hosts) = line.strip_prefix('^') {
            excluded.extend(hostlist::expand(hosts)?);
            return if excluded.len() > MAX_HOSTS { Err(InputError::TooManyHosts) } else { Ok(()) };
        }
        let (hosts, settings) = line.split_once(' ').unwrap_or((&line, ""));
        for mut entry in hostlist::entries(hosts, None)? {
            let mut keyed_slots = false;
            for setting in settings.split_whitespace() {
                keyed_slots |= apply(&mut entry, setting)? == "slots";
            }
            let earlier = seen.entry(entry.host.name.clone()).or_default();
            earlier.add(&mut entry, keyed_slots)?;
            if entries.len() == MAX_HOSTS {
                return Err(InputError::TooManyHosts);
            }
            entries.push(entry);
        }
        Ok(())
    })?;
    for host in entries.iter_mut().map(|entry| &mut entry.host) {
        if seen.get(&host.name).is_some_and(|seen| seen.lines > 1) {
            host.slots.get_or_insert(1);
        }
    }
    Ok(Hostfile { entries, excluded })
}

/// What earlier lines said of one host.
#[derive(Default)]
struct Seen {
    lines: u32,
    slots: u32,
    max_slots: Option<u32>,
    user: Option<String>,
}

impl Seen {
    fn add(&mut self, entry: &mut DeclaredNode, keyed_slots: bool) -> Result<(), InputError> {
        let host = entry.host.name.clone();
        let differs = |key, differs| match differs {
            true => Err(InputError::Redefined { key, host: host.clone() }),
            false => Ok(()),
        };
        differs("slots", keyed_slots && self.lines > 0)?;
        differs(
            "max_slots",
            self.max_slots.zip(entry.host.max_slots).is_some_and(|(a, b)| a != b),
        )?;
        differs("user", self.user.as_ref().zip(entry.user.as_ref()).is_some_and(|(a, b)| a != b))?;
        if self.lines == 0 {
            entry.host.slots = entry.host.slots.or(entry.host.max_slots);
        }
        self.lines += 1;
        self.slots = self.slots.saturating_add(entry.host.slots.unwrap_or(1));
        self.max_slots = self.max_slots.or(entry.host.max_slots);
        self.user = self.user.take().or_else(|| entry.user.clone());
        match self.max_slots {
            Some(max_slots) if max_slots < self.slots => {
                Err(InputError::MaxBelowSlots { host, slots: self.slots, max_slots })
            }
            _ => Ok(()),
        }
    }
}

/// Applies one `KEY=VALUE`, and gives the key's usual name.
fn apply(entry: &mut DeclaredNode, setting: &str) -> Result<&'static str, InputError> {
    let (written, value) =
        setting.split_once('=').ok_or_else(|| InputError::NotASetting(setting.into()))?;
    let bad = |takes| InputError::Value { key: written.into(), value: value.into(), takes };
    let number = || value.parse::<u32>().map_err(|_| bad("a whole number"));
    let lower = written.to_ascii_lowercase();
    let (key, repeated) = match lower.replace('-', "_").as_str() {
        "slots" | "slot" | "count" | "cpu" => {
            let slots = hostlist::slot_count(written, value)?;
            ("slots", std::mem::replace(&mut entry.host.slots, slots).is_some())
        }
        "max_slots" | "slots_max" | "max_count" | "count_max" | "max_cpu" | "cpu_max" => {
            // To Open MPI, a limit of zero is none.
            let limit = Some(number()?).filter(|&limit| limit > 0);
            ("max_slots", std::mem::replace(&mut entry.host.max_slots, limit).is_some())
        }
        "user" | "username" | "user_name" => {
            ("user", entry.user.replace(hostlist::user_name(value)?).is_some())
        }
        "port" => ("port", entry.port.replace(value.parse().map_err(|_| bad("a port"))?).is_some()),
        "alias" | "aliases" | "ifhn" => {
            for alias in value.split(',') {
                entry.aliases.push(hostlist::host_name(alias)?);
            }
            ("alias", false)
        }
        "cpuset" | "cpu_set" => {
            let cpus = value.parse().ok().filter(|_| !value.is_empty());
            ("cpuset", entry.cpus.replace(cpus.ok_or_else(|| bad("CPUs such as 0-3,8"))?).is_some())
        }
        "gpus" | "gpu" => ("gpus", entry.resources.insert(GPU.into(), number()?).is_some()),
        _ => match lower.strip_prefix("resource.").filter(|name| !name.is_empty()) {
            Some(name) => ("a resource", entry.resources.insert(name.into(), number()?).is_some()),
            None => return Err(InputError::UnknownSetting(written.into())),
        },
    };
    match repeated {
        true => Err(InputError::Redefined { key, host: entry.host.name.clone() }),
        false => Ok(key),
    }
}

/// One entry for each host, in the order of their first, with the slots of repeats added up.
pub fn merge(entries: impl IntoIterator<Item = DeclaredNode>) -> Vec<DeclaredNode> {
    let mut merged: Vec<DeclaredNode> = Vec::new();
    let mut positions = BTreeMap::new();
    for entry in entries {
        let position = *positions.entry(entry.host.name.clone()).or_insert(merged.len());
        let Some(first) = merged.get_mut(position) else {
            merged.push(entry);
            continue;
        };
        let slots = first.host.slots.zip(entry.host.slots);
        first.host.slots = slots.map(|(first, more)| first.saturating_add(more));
        first.host.max_slots = first.host.max_slots.into_iter().chain(entry.host.max_slots).min();
        first.user = first.user.take().or(entry.user);
        first.port = first.port.or(entry.port);
        first.cpus = first.cpus.take().or(entry.cpus);
        first.resources.extend(entry.resources);
        for alias in entry.aliases {
            if !first.aliases.contains(&alias) {
                first.aliases.push(alias);
            }
        }
    }
    merged
}

/// Reads a list of hosts that fail together from each line.
pub fn parse_fault_groups(text: &str) -> Result<Vec<Vec<NodeName>>, LineError> {
    let (mut groups, mut count) = (Vec::new(), 0);
    each_line(text, |line, _| {
        let group = hostlist::expand(line)?;
        count += group.len();
        groups.push(group);
        if count > MAX_HOSTS { Err(InputError::TooManyHosts) } else { Ok(()) }
    })?;
    Ok(groups)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::placement::{Host, rankfile, tests::seeded};

    fn parse(text: &str) -> Result<Vec<DeclaredNode>, LineError> {
        Ok(super::parse(text)?.hosts(|_| false))
    }

    #[test]
    fn a_file_as_people_save_it_reads_as_a_clean_one() {
        let clean = parse("a slots=2\nb slots=4\n").unwrap();
        for text in [
            "a slots=2\r\nb slots=4\r\n",
            "a slots=2\rb slots=4\r",
            "\u{feff}a slots=2\n\u{feff}b slots=4",
            "\n\ta\tslots = 2 # first\n\n// second\nb\u{a0}slots=4  \n",
            "A SLOTS=2\nB Slots=4\n",
            "a:2\nb : 4\n",
            "a count=2\nc\nb cpu=4\n^c\n",
        ] {
            assert_eq!(parse(text).as_ref(), Ok(&clean), "{text:?}");
        }
    }

    #[test]
    fn repeats_add_up_and_domains_stay_distinct() {
        let nodes = merge(parse("n.x:2\nn.y\nn.x\nm max-slots=3\nn.x:2\n").unwrap());
        let hosts: Vec<Host> = nodes.into_iter().map(|node| node.host).collect();
        let limited = Host { max_slots: Some(3), ..Host::new("m", Some(3)) };
        assert_eq!(hosts, [Host::new("n.x", Some(5)), Host::new("n.y", None), limited]);
    }

    #[test]
    fn a_line_can_describe_a_whole_node() {
        let line = "Me@n[1-2] port=2222 alias=x,y cpuset=0-3 gpus=2 resource.fpga=1";
        let node = &parse(line).unwrap()[1];
        assert_eq!((node.host.name.as_str(), node.user.as_deref()), ("n2", Some("Me")));
        assert_eq!(
            (node.port, node.aliases.len(), &node.cpus),
            (Some(2222), 2, &Some((0..4).into()))
        );
        assert_eq!(node.resources, [("fpga".into(), 1), ("gpu".into(), 2)].into());
    }

    #[test]
    fn anything_ambiguous_names_its_line_and_cause() {
        for (second_line, says) in [
            ("b 4", "give each host its own line"),
            ("b slot_s=4", "not a setting"),
            ("b slots=-1", "whole number"),
            ("b:2 slots=4", "slots is given twice"),
            ("me@a slots=4", "slots is given twice"),
            ("you@a", "user is given twice"),
            ("b slots=4 max_slots=2", "more than its max_slots"),
            ("b[1-9999999999]", "hosts are named"),
        ] {
            let error = parse(&format!("me@a\r\n{second_line}\r\n")).unwrap_err();
            assert!(error.line == 2 && error.to_string().contains(says), "{second_line}: {error}");
        }
    }

    proptest! {
        #![proptest_config(seeded())]

        #[test]
        fn only_plain_names_come_out_of_any_text(
            text in "(rank |slots?|[ab01]|[-=:,@^#;*+ \n\r\\[\\]é]){0,14}",
        ) {
            let hosts = parse(&text).unwrap_or_default().into_iter().map(|entry| entry.host.name);
            let ranks = rankfile::parse(&text).unwrap_or_default().into_iter();
            let named = ranks.filter(|line| line.relative_host().is_none()).map(|line| line.host);
            for name in hosts.chain(named) {
                prop_assert!(!name.as_str().starts_with('-'));
                prop_assert!(name.as_str().chars().all(|c| c.is_ascii_alphanumeric() || "-:".contains(c)));
            }
        }
    }
}
