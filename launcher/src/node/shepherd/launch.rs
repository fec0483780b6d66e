//! Starts ranks: prepares each program once, then gives each rank its pipes, sockets and place.

use std::{
    collections::{BTreeMap, btree_map},
    ffi::{CString, OsStr, OsString},
    io,
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
    rc::Rc,
};

use forte_statemachine::{App, CpuSet, Exit, JobSpec, Rank, Stdin};
use rustix::{
    net::{AddressFamily, SocketFlags, SocketType, socketpair},
    process::{Pid, Resource, getrlimit},
};

use super::{
    capture::Capture,
    environment::Environment,
    feed::Feed,
    program::{self, Refusal},
    roster::Member,
    spawn::{Command, Image, PMI_FD, Spawner, Step},
    streams::{Ends, Streams},
    watchdog::Watchdog,
};
use crate::{
    node::{tree, wire::Start},
    pmi,
    resources::{self, RankLimits},
    system::ProcessTable,
    torch,
};

/// Descriptors that a shepherd needs besides those of its ranks.
const OWN_DESCRIPTORS: u64 = 32;

/// The parts of a run that a starting rank is connected to.
pub(super) struct Launch<'a> {
    pub start: &'a Start,
    pub capture: &'a mut Capture,
    pub feed: &'a mut Feed,
    pub pmi: &'a mut pmi::Server,
    pub watchdog: Option<&'a Watchdog>,
    pub master_port: &'a torch::MasterPort,
}

/// A program, ready for its ranks to start.
struct Program {
    image: Rc<Image>,
    file: PathBuf,
    directory: PathBuf,
    streams: Streams,
}

impl Launch<'_> {
    /// Starts `ranks`, and returns once each is executing or has failed to.
    pub fn start_all(&mut self, ranks: &[(Rank, &Member)]) -> Vec<(Rank, Result<Pid, Refusal>)> {
        let mut results = Vec::new();
        let mut programs = BTreeMap::new();
        let mut spawner = Spawner::new(ranks.len());
        let affordable = self.check_descriptors(ranks).and_then(|()| self.check_process_table());
        let spec = &self.start.assignment.spec;
        // A PyTorch job has one program, and some of its workers' variables depend on that one's.
        let for_torch = spec.torch.as_ref().and(spec.apps.first());
        let for_torch = for_torch.map(|app| Environment::submitted(spec, app)).unwrap_or_default();
        for &(rank, member) in ranks {
            let own = self.environment_of(rank, member, &for_torch);
            // Ranks share a program unless one of them has a window or other variables.
            let windowed = self.start.assignment.spec.debug.xterm.contains(rank).then_some(rank);
            let key = (self.app_of(rank), windowed, own.names());
            let program = match programs.entry(key) {
                btree_map::Entry::Occupied(known) => known.into_mut(),
                btree_map::Entry::Vacant(unknown) => {
                    let prepared =
                        affordable.clone().and_then(|()| self.prepare(rank, member, &own));
                    unknown.insert(prepared.map(Rc::new))
                }
            };
            let started = program
                .clone()
                .and_then(|program| self.start_one(&mut spawner, rank, member, &own, program));
            results.extend(started.err().map(|refusal| (rank, Err(refusal))));
        }
        results.extend(spawner.finish().into_iter().map(|((rank, program), outcome)| {
            let explain = |(step, error): (Step, io::Error)| {
                program::explain(step, &error, &program.file, &program.directory)
            };
            (rank, outcome.map_err(explain))
        }));
        results
    }

    fn check_descriptors(&self, ranks: &[(Rank, &Member)]) -> Result<(), Refusal> {
        let io = &self.start.assignment.spec.io;
        let streams = if io.merge_stderr { 1 } else { 2 };
        let files = if io.output_filename.is_some() { streams } else { 0 };
        // A PMI socket, and the PMIx connection that the rank may open.
        let each = streams + files + u64::from(io.stdin == Stdin::All) + 2;
        let needed = OWN_DESCRIPTORS + each * ranks.len() as u64;
        match getrlimit(Resource::Nofile).current {
            Some(limit) if limit < needed => Err(Refusal(
                Exit::Refused,
                format!(
                    "{} ranks on one node need {needed} open files, but the hard limit is {limit}; \
                     raise it (ulimit -Hn {needed}) or use more nodes",
                    ranks.len()
                ),
            )),
            _ => Ok(()),
        }
    }

    fn check_process_table(&self) -> Result<(), Refusal> {
        let is_needed =
            self.watchdog.is_some() || self.start.assignment.spec.debug.stacks_on_timeout;
        match is_needed && !*tree::HAS_PROC {
            true => Err(Refusal(Exit::Refused, ProcessTable::UNUSABLE.into())),
            false => Ok(()),
        }
    }

    /// The job, if this node is a standalone run's, and so has no other user.
    fn sole_job(&self) -> Option<&JobSpec> {
        self.start.home.is_none().then_some(&*self.start.assignment.spec)
    }

    fn app_of(&self, rank: Rank) -> usize {
        self.start.assignment.world.app_of(rank) as usize
    }

    fn environment_of(&self, rank: Rank, member: &Member, for_torch: &Environment) -> Environment {
        let mut environment = Environment::of_rank(rank, member.incarnation, &member.seat);
        let local = member.seat.ranks.position(rank).unwrap_or_default();
        environment.extend(resources::device_environment(&member.seat, local, self.sole_job()));
        environment.extend(self.pmi.rank_environment(rank));
        let progress = self.watchdog.and_then(|watchdog| watchdog.progress_file(rank));
        environment.extend(progress.map(|file| ("FORTE_PROGRESS", file)));
        let assignment = &self.start.assignment;
        let (port, submitted) = (self.master_port, for_torch.all());
        if let Some(own) = torch::environment(assignment, port, rank, &member.seat, submitted) {
            environment.hide_mpi();
            environment.extend(own);
        }
        environment
    }

    /// Prepares the program of `rank`, leaving out the variables that are the rank's `own`.
    fn prepare(
        &mut self,
        rank: Rank,
        member: &Member,
        own: &Environment,
    ) -> Result<Program, Refusal> {
        let spec = &*self.start.assignment.spec;
        let app = spec.apps.get(self.app_of(rank));
        let app = app.ok_or_else(|| io::Error::other("the job has no program for this rank"))?;
        let mut environment = Environment::submitted(spec, app);
        let (seat, variables) = (&member.seat, environment.all());
        let of_app =
            seat.ranks.iter().zip(0..).filter(|&(it, _)| self.app_of(it) == self.app_of(rank));
        let local_ranks = of_app.map(|(_, local_rank)| local_rank);
        torch::check_gpus(spec, seat.ranks.len(), variables)
            .and_then(|()| resources::check_devices(seat, local_ranks, variables, self.sole_job()))
            .map_err(|cause| Refusal(Exit::Refused, cause))?;
        let (directory, moved) = program::directory(spec, app)?;
        let (files, files_moved) = program::output_directory(spec, &directory);
        environment.enter(&directory);
        let RankLimits { changes: limits, shortfalls } = RankLimits::on_this_node(&spec.limits);
        let notices = moved.into_iter().chain(files_moved).chain(shortfalls);
        for notice in notices.filter(|_| member.incarnation == 0) {
            self.capture.say(rank, &format!("on {}, {notice}", self.start.assignment.node));
        }

        let find = |name: &OsStr| program::find(name, environment.get("PATH"), &directory);
        let mut arguments: Vec<OsString> = app.argv.iter().map(|it| it.to_os_string()).collect();
        let mut file = find(arguments.first().map_or(OsStr::new(""), |name| name))?;
        let executable = directory.join(&file);
        if spec.debug.xterm.contains(rank) {
            let xterm = directory.join(find(OsStr::new("xterm"))?);
            arguments = self.in_xterm(rank, &xterm, &executable, app);
            file = "/bin/sh".into();
        } else if program::is_bare_script(&executable) {
            arguments.splice(..1, ["sh".into(), executable.clone().into()]);
            file = "/bin/sh".into();
        }

        let tuned_before = self.pmi.tuned().len();
        let command = pmi::Command {
            file: &executable,
            arguments: app.argv.iter().skip(1).map(|it| it.to_string_lossy().into()).collect(),
            directory: &directory,
            variables: environment.all(),
        };
        let for_mpi = self.pmi.job_environment(&command);
        let streams = Streams::new(&self.start.assignment, &command, files.as_deref())?;
        for (name, value) in self.pmi.tuned().iter().skip(tuned_before).filter(|_| spec.verbose) {
            self.capture
                .say(rank, &format!("on {}, set {name}={value}", self.start.assignment.node));
        }
        environment.extend(for_mpi);
        environment.add_run(self.start);
        if spec.torch.is_some() {
            environment.hide_mpi();
        }
        environment.subtract(own);
        let debug = &spec.debug;
        let image = Image {
            path: c_string(&file)?,
            arguments: arguments.iter().map(c_string).collect::<io::Result<_>>()?,
            environment: environment.entries(),
            directory: c_string(&directory)?,
            limits,
            umask: spec.umask.map(|mask| u32::from(mask).into()),
            own_session: self.watchdog.is_some() || debug.stacks_on_timeout,
            debuggable: debug.stop_at_start || debug.stacks_on_timeout,
            stop_at_start: debug.stop_at_start,
        };
        Ok(Program { image: Rc::new(image), file, directory, streams })
    }

    fn in_xterm(&self, rank: Rank, xterm: &Path, executable: &Path, app: &App) -> Vec<OsString> {
        let assignment = &self.start.assignment;
        let title = format!("job {} rank {rank} on {}", assignment.run.job, assignment.node);
        let hold = if assignment.spec.debug.xterm_hold { "-hold" } else { "" };
        let shell = ["sh", "-c", include_str!("window.sh"), "forte-window"].map(OsString::from);
        let window = [xterm.into(), title.into(), hold.into(), executable.into()];
        let arguments = app.argv.iter().skip(1).map(|it| it.to_os_string());
        shell.into_iter().chain(window).chain(arguments).collect()
    }

    fn start_one(
        &mut self,
        spawner: &mut Spawner<(Rank, Rc<Program>)>,
        rank: Rank,
        member: &Member,
        own: &Environment,
        program: Rc<Program>,
    ) -> Result<(), Refusal> {
        let assignment = &self.start.assignment;
        // An attached client sends its input again to each attempt.
        let is_resent = assignment.run.attempt.0 == 0 || assignment.spec.io.attached;
        let is_sent_input = member.incarnation == 0 && is_resent;
        let set_aside = &|kept| spawner.set_aside(kept);
        let ends = Ends { capture: self.capture, feed: self.feed, set_aside };
        let mut descriptors = program.streams.open(&assignment.spec, rank, is_sent_input, ends)?;
        let (ours, pmi) =
            socketpair(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
        self.pmi.attach(rank, spawner.set_aside(ours))?;
        descriptors.push((pmi.into(), PMI_FD));

        let local = member.seat.ranks.position(rank).unwrap_or_default();
        let command = Command {
            image: program.image.clone(),
            environment: own.entries(),
            cpus: member.seat.cpus(local).as_ref().map(cpu_mask).unwrap_or_default(),
            binding_required: member.seat.binding_required,
        };
        spawner.start((rank, program), command, descriptors);
        Ok(())
    }
}

pub(super) fn c_string(text: impl AsRef<OsStr>) -> io::Result<CString> {
    Ok(CString::new(text.as_ref().as_bytes())?)
}

fn cpu_mask(cpus: &CpuSet) -> Vec<libc::c_ulong> {
    let bits = libc::c_ulong::BITS;
    let mut mask = vec![0; cpus.last().map_or(0, |last| (last / bits) as usize + 1)];
    cpus.iter().for_each(|cpu| mask[(cpu / bits) as usize] |= 1 << (cpu % bits));
    mask
}
