//! Cores named by position, as in rankfiles and `--cpu-set`: `0,2-3`, `1:0-2`, `0:*;1:0`.

use std::{fmt, str::FromStr};

use super::{Level, MAX_CPUS, PolicyError, layout::Layout, text::stored_as_text};
use crate::CpuSet;

/// A list of cores, in the order written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct SlotList(Vec<Path>);

/// `CORES`, `PACKAGES:CORES` or `PACKAGES:CORES:THREADS`, where `None` is `*`.
type Path = Vec<Option<CpuSet>>;

impl SlotList {
    /// The threads of each `unit` listed, or `None` if the node lacks one of them.
    pub(super) fn resolve(&self, layout: &Layout, unit: Level) -> Option<Vec<Vec<u32>>> {
        let mut listed = Vec::new();
        for path in &self.0 {
            let levels: &[Level] = match path.len() {
                1 => &[unit],
                2 => &[Level::Package, unit],
                _ => &[Level::Package, Level::Core, Level::Hwthread],
            };
            let mut found = vec![layout.objects(Level::Board).first()?];
            for (&level, chosen) in levels.iter().zip(path) {
                for parent in std::mem::take(&mut found) {
                    let children: Vec<_> = layout.inside(parent, level).collect();
                    match chosen {
                        None => found.extend(children),
                        Some(chosen) => {
                            for position in chosen.iter() {
                                found.push(children.get(position as usize)?);
                            }
                        }
                    }
                }
            }
            listed.extend(found.iter().map(|object| object.threads.clone()));
            if listed.len() > MAX_CPUS as usize {
                return None;
            }
        }
        Some(listed)
    }
}

impl FromStr for SlotList {
    type Err = PolicyError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let step = |step: &str| match step.trim().trim_start_matches(['s', 'S', 'c', 'C']) {
            "*" => Ok(None),
            numbers => match numbers.parse::<CpuSet>() {
                Ok(set) if !set.is_empty() => Ok(Some(set)),
                _ => Err(PolicyError::SlotList(text.into())),
            },
        };
        let mut paths = Vec::new();
        for group in text.split(';') {
            // In `1:0,2` the package holds for both cores.
            let mut parents = Path::new();
            for item in group.split(',') {
                let mut path = item.split(':').map(step).collect::<Result<Path, _>>()?;
                match path.len() {
                    1 => path = [parents.clone(), path].concat(),
                    2 | 3 => parents = path[..path.len() - 1].to_vec(),
                    _ => return Err(PolicyError::SlotList(text.into())),
                }
                paths.push(path);
            }
        }
        Ok(Self(paths))
    }
}

impl fmt::Display for SlotList {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut separator = "";
        for path in &self.0 {
            for step in path {
                match step {
                    Some(numbers) => write!(f, "{separator}{numbers}")?,
                    None => write!(f, "{separator}*")?,
                }
                separator = ":";
            }
            separator = if path.len() == 1 { "," } else { ";" };
        }
        Ok(())
    }
}

stored_as_text!(SlotList, "1:0-2");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_names_threads_in_the_order_written() {
        let layout = Layout::new(&"package:2 core:2 pu:2".parse().unwrap(), None);
        for (text, threads) in [
            ("3,0", Some(vec![6, 7, 0, 1])),
            ("1:0,1", Some(vec![4, 5, 6, 7])),
            ("0:1,1:0", Some(vec![2, 3, 4, 5])),
            ("1:1;0", Some(vec![6, 7, 0, 1])),
            ("*:0:1", Some(vec![1, 5])),
            ("0:2", None),
            ("0-4000000000", None),
        ] {
            let list: SlotList = text.parse().unwrap();
            assert_eq!(list.resolve(&layout, Level::Core).map(|all| all.concat()), threads);
            assert_eq!(list.to_string().parse(), Ok(list));
        }
    }
}
