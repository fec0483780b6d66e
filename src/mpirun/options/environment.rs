//! The options that set the ranks' environment, and Open MPI's MCA parameters.

use std::{
    collections::BTreeSet,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

use super::{Applied, BadValue, Draft, Opt, Values, expected, forward, opt, set, truth};
use crate::mpirun::{UsageError, draft::Variables};

/// The values of an option that also takes them joined by `=`.
pub const NAME_AND_VALUE: &str = "NAME VALUE";

#[rustfmt::skip]
pub const ENVIRONMENT: &[Opt] = &[
    opt("x set-env", "NAME[=VALUE]", "Set a variable; before the first program, for all of them", export),
    opt("genv", NAME_AND_VALUE, "Set a variable for every program", |d, v| assign(&mut d.variables, v)),
    opt("env", NAME_AND_VALUE, "Set a variable for this program",
        |d, v| assign(&mut d.program.variables, v)),
    opt("genvlist", "NAMES", "Pass on only these of the current variables",
        |d, v| set(&mut d.inherit_only, names(v)?)),
    opt("envlist", "NAMES", "The same, for this program",
        |d, v| set(&mut d.program.inherit_only, names(v)?)),
    opt("genvnone", "", "Pass on none of the current variables", |d, _| set(&mut d.inherit_only, BTreeSet::new())),
    opt("envnone", "", "The same, for this program",
        |d, _| set(&mut d.program.inherit_only, BTreeSet::new())),
    opt("genvall fwd-environment", "", "Pass on all of them, as is the default",
        |d, _| set(&mut d.inherit_only, None)),
    opt("envall", "", "The same, for this program",
        |d, _| set(&mut d.program.inherit_only, BTreeSet::from_iter(d.inherited.keys().cloned()))),
    opt("prefix", "DIR", "Put DIR/bin and DIR/lib first in PATH and LD_LIBRARY_PATH",
        |d, v| set(&mut d.program.app.prefix, Some(v.path()?.into()))),
    opt("path", "DIRS", "Put these first in this program's PATH", |d, v| {
        let mut path = v.path()?.into_os_string();
        path.extend(d.inherited.get(OsStr::new("PATH")).into_iter().flat_map(|rest| [":".as_ref(), &**rest]));
        d.program.variables.insert("PATH".into(), path);
        Ok(())
    }),
    opt("mca gmca omca gomca", "KEY VALUE", "Set one of Open MPI's parameters for the ranks",
        |d, v| parameter(d, "OMPI_MCA_", v)),
    opt("prtemca", "KEY VALUE", "The same, for PRRTE", |d, v| parameter(d, "PRTE_MCA_", v)),
    opt("pmixmca gpmixmca", "KEY VALUE", "The same, for PMIx", |d, v| parameter(d, "PMIX_MCA_", v)),
    opt("no-mpi-tuning", "", "Leave the MPI library's start-up settings alone",
        |d, _| set(&mut d.spec.no_mpi_tuning, true)),
];

/// The MCA parameters that speak to the launcher, and the option that each stands for.
const LAUNCHER_PARAMETERS: &[(&str, &str)] = &[
    ("rmaps", "mapper"),
    ("rmaps_base_mapping_policy rmaps_default_mapping_policy", "map-by"),
    ("rmaps_base_ranking_policy rmaps_default_ranking_policy", "rank-by"),
    ("hwloc_base_binding_policy hwloc_default_binding_policy", "bind-to"),
    ("rmaps_base_oversubscribe", "oversubscribe"),
    ("rmaps_base_no_oversubscribe", "nooversubscribe"),
    ("rmaps_base_no_schedule_local", "nolocal"),
    ("rmaps_base_display_map", "display-map"),
    ("rmaps_rank_file_path orte_rankfile", "rankfile"),
    ("rmaps_resilient_fault_grp_file", "fault-groups"),
    ("hwloc_base_use_hwthreads_as_cpus", "use-hwthread-cpus"),
    ("hwloc_base_cpu_list hwloc_base_cpu_set hwloc_default_cpu_list", "cpu-set"),
    ("hwloc_base_report_bindings", "report-bindings"),
    ("orte_default_hostfile prte_default_hostfile", "default-hostfile"),
    ("plm_rsh_agent plm_ssh_agent orte_rsh_agent", "ssh-command"),
    ("plm_rsh_args plm_ssh_args", "ssh-args"),
    ("plm_rsh_no_tree_spawn plm_ssh_no_tree_spawn", "no-tree-spawn"),
    ("orte_tag_output", "tag-output"),
    ("orte_timestamp_output", "timestamp-output"),
];

/// Applies what Open MPI's and Hydra's launchers read from their environment.
pub fn apply_environment(draft: &mut Draft) -> Result<(), UsageError> {
    let is_read = |name: &str| {
        ["OMPI_MCA_", "PRTE_MCA_", "MPIEXEC_TIMEOUT"].iter().any(|start| name.starts_with(start))
    };
    let texts =
        draft.inherited.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str()));
    let settings: Vec<(String, String)> = texts
        .filter(|&(name, value)| is_read(name) && !value.is_empty())
        .map(|(name, value)| (name.into(), value.into()))
        .collect();
    for (name, value) in settings {
        let applied = match name.split_once("_MCA_") {
            Some((_, key)) => heed(draft, key, &value),
            None if name == "MPIEXEC_TIMEOUT" => forward(draft, "timeout", &value),
            None => Ok(()),
        };
        applied.map_err(|cause| UsageError::Value { option: format!("${name}"), cause })?;
    }
    Ok(())
}

fn heed(draft: &mut Draft, key: &str, value: &str) -> Applied {
    match LAUNCHER_PARAMETERS.iter().find(|(keys, _)| keys.split(' ').any(|own| own == key)) {
        // A list of agents, of which Open MPI takes the first that it finds.
        Some((_, "ssh-command")) => {
            forward(draft, "ssh-command", value.split(" : ").next().unwrap_or(value))
        }
        Some((_, option)) => forward(draft, option, value),
        None if key == "orte_abort_on_non_zero_status" => {
            set(&mut draft.spec.ending.keep_going, !truth(value)?)
        }
        None => Ok(()),
    }
}

fn parameter(draft: &mut Draft, prefix: &str, values: Values) -> Applied {
    let (key, value) = (values.text()?, Values(&values.0[1..]));
    if key.is_empty() || !key.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_') {
        return Err(expected(key, "a parameter's name; write --mca KEY VALUE"));
    }
    draft.variables.insert(format!("{prefix}{key}").into(), value.raw());
    heed(draft, key, value.text()?)
}

/// `NAME VALUE`, `NAME=VALUE`, or `NAME` with no value.
fn variable(values: Values) -> Result<(OsString, Option<OsString>), BadValue> {
    let first = values.raw();
    let mut parts = first.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    let name = parts.next().filter(|name| !name.is_empty());
    let value = parts.next().map(OsString::from).or_else(|| values.0.get(1).cloned());
    Ok((name.ok_or_else(|| expected("", "a variable's name"))?.into(), value))
}

fn assign(variables: &mut Variables, values: Values) -> Applied {
    let (name, value) = variable(values)?;
    variables.insert(name, value.unwrap_or_default());
    Ok(())
}

/// A name alone passes on even a variable that would be left behind as specific to this host.
fn export(draft: &mut Draft, values: Values) -> Applied {
    let (name, value) = variable(values)?;
    let set = value.or_else(|| draft.inherited.get(&name).cloned()).map(|value| (name, value));
    let for_all = draft.programs.is_empty() && !draft.on_app_line;
    if for_all { &mut draft.variables } else { &mut draft.program.variables }.extend(set);
    Ok(())
}

fn names(values: Values) -> Result<BTreeSet<OsString>, BadValue> {
    Ok(values.text()?.split(',').map(OsString::from).collect())
}
