//! A machine's topology, as Linux shows it under `/sys/devices/system`.

use std::{fs, path::Path};

use forte_statemachine::{CpuSet, placement::Topology};

/// The objects that have any of `cpus`, reduced to those.
pub(super) fn topology(system: &Path, cpus: &CpuSet) -> Option<Topology> {
    let read = |path: &str| fs::read_to_string(system.join(path)).ok();
    // One file for each object, rather than for each CPU.
    let objects = |file: &str| {
        let (mut objects, mut left) = (Vec::new(), cpus.clone());
        while let Some(cpu) = left.first() {
            let mut object = read(&format!("cpu/cpu{cpu}/{file}"))?.parse::<CpuSet>().ok()?;
            object.insert(cpu);
            objects.push(object.intersection(&left));
            left.subtract(&object);
        }
        Some(objects)
    };
    let mut topology = Topology {
        cores: (objects("topology/thread_siblings_list"))
            .unwrap_or_else(|| cpus.iter().map(|cpu| CpuSet::from_iter([cpu])).collect()),
        packages: objects("topology/core_siblings_list").unwrap_or_default(),
        ..Topology::default()
    };

    let domains = read("node/online").and_then(|list| list.parse::<CpuSet>().ok());
    topology.numa = (domains.unwrap_or_default().iter())
        .filter_map(|domain| read(&format!("node/node{domain}/cpulist"))?.parse::<CpuSet>().ok())
        .map(|domain| domain.intersection(cpus))
        .filter(|domain| !domain.is_empty())
        .collect();

    let first = cpus.first()?;
    for index in 0.. {
        let property = |name: &str| read(&format!("cpu/cpu{first}/cache/index{index}/{name}"));
        let Some((level, kind)) = property("level").zip(property("type")) else { break };
        let caches = match (level.trim(), kind.trim()) {
            (_, "Instruction") => continue,
            ("1", _) => &mut topology.l1caches,
            ("2", _) => &mut topology.l2caches,
            ("3", _) => &mut topology.l3caches,
            _ => continue,
        };
        *caches = objects(&format!("cache/index{index}/shared_cpu_list")).unwrap_or_default();
    }
    Some(topology)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sibling_threads_and_a_mask_are_read_as_linux_numbers_them() {
        let system = tempfile::tempdir().unwrap();
        let write = |path: &str, text: &str| {
            let path = system.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        };
        for cpu in 0..8 {
            let package = ["0-1,4-5", "2-3,6-7"][cpu % 4 / 2];
            let core = format!("{},{}", cpu % 4, cpu % 4 + 4);
            write(&format!("cpu/cpu{cpu}/topology/thread_siblings_list"), &core);
            write(&format!("cpu/cpu{cpu}/topology/core_siblings_list"), package);
            for (index, level, kind) in [(0, "1", "Instruction"), (1, "3", "Unified")] {
                for (file, text) in [("level", level), ("type", kind), ("shared_cpu_list", package)]
                {
                    write(&format!("cpu/cpu{cpu}/cache/index{index}/{file}"), text);
                }
            }
        }
        write("node/online", "0,2");
        write("node/node0/cpulist", "0-7");
        write("node/node2/cpulist", "");

        let found = topology(system.path(), &"1-3,5-6".parse().unwrap()).unwrap();
        assert_eq!(format!("{:?}", found.cores), "[{1,5}, {2,6}, {3}]");
        assert_eq!(
            format!("{:?} {:?}", found.packages, found.numa),
            "[{1,5}, {2-3,6}] [{1-3,5-6}]"
        );
        assert_eq!((found.l3caches, found.l1caches), (found.packages, Vec::new()));
    }
}
