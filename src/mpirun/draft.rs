//! A job while its options are being read, and the rules that join them up afterwards.

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsString,
    path::PathBuf,
};

use forte_launcher::resources;
use forte_statemachine::{
    App, AutoPty, JobSpec, Rank, Stdin,
    placement::{DeclaredNode, GPU, MapBy, Policy},
};

use super::{
    ClientOptions, Flavor, Invocation, UsageError, hosts,
    options::{self, Values},
    words::{self, Segment},
};

pub type Variables = BTreeMap<OsString, OsString>;

#[derive(Default)]
pub struct Draft {
    pub spec: JobSpec,
    pub client: ClientOptions,
    /// The program whose options are being read.
    pub program: Program,
    pub programs: Vec<Program>,
    /// The submitter's environment, and the names to pass on if not all.
    pub inherited: Variables,
    pub inherit_only: Option<BTreeSet<OsString>>,
    /// What the options set for every program.
    pub variables: Variables,
    pub stdin: Option<Stdin>,
    pub app_file: Option<PathBuf>,
    /// Whether the options being read are on a program's line in an app file.
    pub on_app_line: bool,
    pub ssh_args: Option<String>,
    pub hosts: hosts::Options,
}

#[derive(Clone, Default)]
pub struct Program {
    pub app: App,
    pub variables: Variables,
    pub inherit_only: Option<BTreeSet<OsString>>,
    /// From `--host`.
    pub listed: Vec<DeclaredNode>,
    /// From `--hostfile`.
    pub filed: Vec<DeclaredNode>,
    /// The first program's is the job's, which the others start from.
    pub policy: Policy,
    /// From `--npernode` and its like, which outlast a later `--map-by`.
    pub counted: Option<(u32, MapBy)>,
}

impl Draft {
    pub fn read(flavor: Flavor, segments: &[Segment], env: Variables) -> Result<Self, UsageError> {
        let mut draft = Self { inherited: env, ..Self::default() };
        draft.spec.plan.bind_by_default = flavor == Flavor::Mpirun;
        if flavor == Flavor::Mpirun {
            draft.spec.io.auto_pty = AutoPty::PossiblyOpenMpi;
        }
        if flavor != Flavor::Torchrun {
            options::apply_environment(&mut draft)?;
        }
        for segment in segments {
            draft.apply(segment)?;
            match draft.app_file.take() {
                None => draft.end_program(segment)?,
                Some(path) if segments.len() == 1 && segment.argv.is_empty() => {
                    draft.read_app_file(path)?;
                }
                Some(_) => {
                    return Err(UsageError::Conflict(
                        "--app names all the programs; name no other",
                    ));
                }
            }
        }
        Ok(draft)
    }

    fn apply(&mut self, segment: &Segment) -> Result<(), UsageError> {
        segment.options.iter().try_for_each(|given| {
            (given.option.apply)(self, Values(&given.values))
                .map_err(|cause| UsageError::Value { option: given.spelling.clone(), cause })
        })
    }

    /// Options beside `--app` hold for every program in the file.
    fn read_app_file(&mut self, path: PathBuf) -> Result<(), UsageError> {
        let Program { app, variables, inherit_only, .. } = self.program.clone();
        words::read_app_file(&path, |segment| {
            self.on_app_line = !segment.argv.is_empty();
            self.apply(segment)?;
            if self.app_file.is_some() {
                return Err(UsageError::Conflict("an app file cannot name another"));
            } else if !segment.argv.is_empty() {
                self.end_program(segment)?;
                (self.program.app, self.program.variables) = (app.clone(), variables.clone());
                self.program.inherit_only.clone_from(&inherit_only);
            } else if !self.programs.is_empty() {
                return Err(UsageError::NoProgram(""));
            }
            Ok(())
        })?;
        if self.programs.is_empty() {
            Err(UsageError::NoProgram(" in the app file"))
        } else {
            Ok(())
        }
    }

    fn end_program(&mut self, segment: &Segment) -> Result<(), UsageError> {
        if segment.argv.is_empty() {
            return Err(UsageError::NoProgram(if self.programs.is_empty() {
                ""
            } else {
                " after ':'"
            }));
        }
        let mut program = std::mem::take(&mut self.program);
        program.app.argv = segment.argv.iter().cloned().map(Into::into).collect();
        match (program.counted, program.policy.map_by) {
            (Some((_, counted)), Some(MapBy::Object(level))) if counted != MapBy::Object(level) => {
                return Err(UsageError::Conflict(
                    "a count per node or package contradicts --map-by; use --map-by ppr:N:OBJECT",
                ));
            }
            (Some((count, map_by)), _) => {
                (program.policy.per_resource, program.policy.map_by) = (Some(count), Some(map_by));
            }
            (None, _) => {}
        }
        self.programs.push(program);
        self.program.policy = self.programs[0].policy.clone();
        Ok(())
    }

    pub fn finish(mut self) -> Result<Invocation, UsageError> {
        let client = &self.client;
        let on_cluster = client.replicated.is_none()
            && client.topology.is_none()
            && !self.hosts.only_here
            && (client.context.cluster_dir().is_some() || self.spec.beside);
        let conflicts = [
            (client.topology.is_some() && !client.dry_run, "--topology is for a --dry-run only"),
            (
                client.replicated.is_some() && client.context.cluster.is_some(),
                "--replicated starts a cluster and --cluster uses one; give only one of them",
            ),
            (
                client.detach && !client.dry_run && !on_cluster && client.replicated.is_none(),
                "--detach needs a cluster to keep the job; give --cluster DIR or --replicated DIR",
            ),
        ];
        if let Some((_, conflict)) = conflicts.into_iter().find(|&(holds, _)| holds) {
            return Err(UsageError::Conflict(conflict));
        }
        let mut nodes = hosts::resolve(&mut self, on_cluster)?;

        let Self { mut spec, mut client, programs, inherited, .. } = self;
        let lists: Vec<_> = programs
            .iter()
            .map(|it| it.inherit_only.clone().or(self.inherit_only.clone()))
            .collect();
        let is_passed_on =
            |name| lists.iter().any(|it| it.as_ref().is_none_or(|it| it.contains(name)));
        spec.env = Some(inherited.iter().filter(|(name, _)| is_passed_on(*name)).collect());
        let users = resources::user_variables(&inherited);
        spec.user_variables = users.map(|names| names.into_iter().map(Into::into).collect());
        spec.limits = resources::soft_limits();
        let cwd = std::env::current_dir().map_err(UsageError::NoDirectory)?;
        spec.plan.policy = programs.first().map(|first| first.policy.clone()).unwrap_or_default();
        for (Program { mut app, variables, policy, .. }, only) in programs.into_iter().zip(lists) {
            app.env_only = only.map(|names| names.into_iter().map(Into::into).collect());
            let own = Variables::from_iter(self.variables.clone().into_iter().chain(variables));
            app.env = (!own.is_empty()).then(|| own.into_iter().collect());
            app.cwd = app.cwd.map(|dir| cwd.join(&*dir).into());
            app.plan.policy = (policy != spec.plan.policy).then(|| policy.into());
            spec.apps.push(app);
        }
        spec.io.output_filename = spec.io.output_filename.map(|name| cwd.join(&*name).into());
        spec.cwd = Some(cwd.into());
        spec.cwd_or_home = true;
        // Setting the mask is the only call that tells it, and no other thread exists yet.
        let mask = rustix::process::umask(0o077.into());
        rustix::process::umask(mask);
        spec.umask = Some(mask.bits() as u16);
        spec.io.attached = !client.detach;
        spec.io.stdin = self.stdin.unwrap_or(Stdin::Rank(Rank(0)));
        if let Some(args) = self.ssh_args {
            let command = client.start.ssh_command.as_deref().unwrap_or("ssh");
            client.start.ssh_command = Some(format!("{command} {args}"));
        }
        spec.check()?;
        if let Some(gpus) = resources::users_gpus(&spec).filter(|_| client.replicated.is_none()) {
            for node in &mut nodes {
                node.resources.entry(GPU.into()).or_insert(gpus.len() as u32);
            }
        }

        let needs_hardware = nodes
            .iter()
            .any(|node| node.cpus.is_some() || !node.elastic && node.host.slots.is_none())
            || spec.apps.iter().any(|app| {
                app.procs.is_none()
                    || spec.plan.needs_topology(&app.plan)
                    || !spec.plan.policy_of(&app.plan).resources.is_empty()
            });
        Ok(Invocation { spec, nodes, needs_hardware, client })
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::ffi::OsStringExt;

    use forte_statemachine::placement::{BindTo, Level};

    use super::*;

    fn read(args: Vec<OsString>, env: &[(&str, &str)]) -> Result<Invocation, UsageError> {
        let env = env.iter().map(|&(name, value)| (name.into(), value.into())).collect();
        Draft::read(Flavor::Run, &words::split(&args)?, env)?.finish()
    }

    fn job(line: &str, env: &[(&str, &str)]) -> Result<JobSpec, UsageError> {
        Ok(read(line.split(' ').map(OsString::from).collect(), env)?.spec)
    }

    #[test]
    fn every_family_spells_the_same_job() {
        for spellings in [
            &["-n 4", "-np 4", "--np=4", "-n4", "-c 4", "--n 4"][..],
            &["-x A=1", "-genv A 1", "-genv A=1", "-env A 1", "--set-env A=1"],
            &["--map-by ppr:2:socket", "-npersocket 2", "--ppr 2:package", "--mapby PPR:2:Package"],
            &[
                "--oversubscribe",
                "--map-by :OVERSUBSCRIBE",
                "--rtos continuous=false -oversubscribe",
            ],
            &["--map-by slot:pe=2", "-byslot --cpus-per-proc 2", "--map-by slot,PE=2"],
            &["--timeout 90", "-timeout 1m30s", "--runtime-options timeout=90"],
            &["--merge-stderr-to-stdout --output-filename o", "--output merge,dir=o"],
        ] {
            let jobs: Vec<_> =
                spellings.iter().map(|line| job(&format!("{line} app"), &[]).unwrap()).collect();
            assert_ne!(jobs[0], job("app", &[]).unwrap());
            assert!(jobs.iter().all(|job| *job == jobs[0]), "{spellings:?}");
        }
    }

    #[test]
    fn arguments_are_kept_byte_for_byte_and_a_colon_can_be_escaped() {
        let raw = OsString::from_vec(vec![b'-', 0xff]);
        let mut args = ["--", "-a", "-n", "", r"\:", r"\\:", r"a\:"].map(OsString::from).to_vec();
        args.push(raw.clone());
        let argv = &read(args, &[]).unwrap().spec.apps[0].argv;
        assert_eq!(argv[..6], ["-a", "-n", "", ":", r"\:", r"a\:"].map(Into::into));
        assert_eq!(*argv[6], *raw);
    }

    #[test]
    fn the_first_programs_options_hold_for_the_job_and_later_ones_for_their_own() {
        let line = "--bind-to core -x A -env B 1 a : -x C=2 --bind-to none b : -envnone c";
        let spec = job(line, &[("A", "0"), ("D", "3")]).unwrap();
        let names = |app: &App| {
            app.env
                .iter()
                .flat_map(|env| env.iter())
                .map(|set| set.0.display().to_string())
                .collect()
        };
        assert_eq!(spec.apps.iter().map(names).collect::<Vec<String>>(), ["AB", "AC", "A"]);
        let limited = spec.apps.iter().map(|app| app.env_only.as_ref().map(Vec::len));
        assert_eq!(Vec::from_iter(limited), [None, None, Some(0)]);
        let bound = spec.apps.iter().map(|app| spec.plan.policy_of(&app.plan).bind_to.unwrap());
        let core = BindTo::Object(Level::Core);
        assert_eq!(bound.collect::<Vec<_>>(), [core, BindTo::None, core]);
    }

    #[test]
    fn mca_parameters_reach_the_ranks_and_those_for_the_launcher_take_effect() {
        let env = [
            ("OMPI_MCA_rmaps_base_oversubscribe", "1"),
            ("OMPI_MCA_hwloc_base_binding_policy", "core"),
        ];
        let spec = job("--mca btl self,vader -mca hwloc_base_binding_policy none a", &env).unwrap();
        assert_eq!(spec.apps[0].env.as_ref().unwrap().get("OMPI_MCA_btl").unwrap(), "self,vader");
        assert_eq!(
            (spec.plan.oversubscribe, spec.plan.policy.bind_to),
            (Some(true), Some(BindTo::None))
        );
    }

    #[test]
    fn a_mistake_is_named_with_what_to_try() {
        for (line, says) in [
            ("--hostfiel h a", "--hostfiel is not supported; the nearest is --hostfile"),
            ("-n", "-n must be followed by N"),
            ("-n 0 a", r#"-n: "0" is not a number of ranks"#),
            ("-n 4000000000 a", "is not a number of ranks"),
            ("--quiet=no a", "--quiet"),
            ("-n 2", "no program is named"),
            ("a :", "no program is named after ':'"),
            ("--map-by core:fast a", r#""fast" is not a mapping modifier"#),
            ("-N 2 --map-by numa a", "contradicts"),
            ("--topology core:2 a", "--dry-run"),
            ("--host a[1-9999999999] a", "hosts are named"),
        ] {
            let error = job(line, &[]).unwrap_err().to_string();
            assert!(error.contains(says), "{line}: {error}");
        }
    }
}
