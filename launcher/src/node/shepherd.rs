//! The shepherd: the process that owns one run's ranks on one node.
//!
//! It holds their pipes, PMI sockets, exit codes and spool, so its agent can restart without
//! harming them, and it is a subreaper, so it can always remove their whole process tree. It is
//! one thread around one `poll`. Once a run is released the shepherd is idle, and takes the next,
//! which saves a fork for each job. One that keeps processes which may outlive their job takes no
//! other run, so they are never mistaken for another job's.
//!
//! If its agent goes, a shepherd with a [`Home`] carries on and waits to be adopted, for as long
//! as its home exists. Any other ends its run and exits.

mod alarm;
mod capture;
mod connection;
mod environment;
mod feed;
mod inspect;
mod launch;
mod lines;
mod memory;
mod outlet;
mod output_files;
mod program;
mod refusal;
mod roster;
mod run;
mod spawn;
mod stacks;
mod streams;
mod watchdog;

use std::{
    fs::{self, Permissions},
    io,
    os::unix::{
        fs::PermissionsExt,
        net::{UnixListener, UnixStream},
    },
    path::PathBuf,
    rc::Rc,
    time::{Duration, Instant},
};

use rustix::event::{PollFd, PollFlags, Timespec, poll};

pub(super) use self::refusal::refuse;
use self::{connection::Connection, run::Run};
use super::{
    litter::Litter,
    nursery::ChildSignals,
    shared_buffer::SharedBuffer,
    socket, tree,
    wire::{self, FromShepherd, Home, Order, Start, ToShepherd},
};

/// How often a shepherd without an agent checks that it could still be adopted.
const ORPHAN_CHECK: Duration = Duration::from_secs(1);

struct Shepherd {
    agent: Option<Connection>,
    /// Kept open, because whoever hung up may be waiting for the run to be cleared away.
    former_agent: Option<Connection>,
    listener: Option<(UnixListener, PathBuf)>,
    signals: Rc<ChildSignals>,
    litter: Litter,
    run: Option<Run>,
    /// Processes of the last run are alive, and it is not yet known whether they may live on.
    is_keeping: bool,
}

#[derive(Clone, Copy)]
enum Source {
    Children,
    Output,
    Pmi,
    Agent,
    Listener,
    Input,
}

/// Runs a shepherd to its end. After an error, its nursery cleans up.
pub(super) fn serve(
    agent: UnixStream,
    buffer: Option<SharedBuffer>,
    litter: Litter,
) -> io::Result<()> {
    let mut shepherd = Shepherd {
        agent: Some(Connection::new(agent).with_buffer(buffer)),
        former_agent: None,
        listener: None,
        signals: ChildSignals::new()?.into(),
        litter,
        run: None,
        is_keeping: false,
    };
    while shepherd.is_wanted() {
        shepherd.turn()?;
    }
    if let Some(run) = &mut shepherd.run {
        run.release(Instant::now());
    }
    if shepherd.is_keeping || shepherd.run.is_some_and(|run| run.is_keeping()) {
        tree::sweep(|_| false);
    }
    Ok(())
}

impl Shepherd {
    fn is_wanted(&self) -> bool {
        let adoptable = || self.listener.as_ref().is_some_and(|(_, path)| path.exists());
        self.agent.is_some() || self.run.is_some() && adoptable()
    }

    fn turn(&mut self) -> io::Result<()> {
        let ready = self.wait()?;
        let now = Instant::now();
        for source in ready {
            match (source, &mut self.run) {
                (Source::Children, Some(run)) => run.reap(now),
                (Source::Children, None) => self.reap_kept()?,
                (Source::Output, Some(run)) => run.capture.read_ready(now),
                (Source::Pmi, Some(run)) => run.serve_pmi(now),
                (Source::Agent, _) => self.hear(now)?,
                (Source::Listener, _) => self.be_adopted(now)?,
                _ => {}
            }
        }
        let now = Instant::now();
        self.run.iter_mut().for_each(|run| run.advance(now));
        self.tell(now)
    }

    /// Sleeps until there is something to do. Exits come first, so that a rank that has failed is
    /// not taken for one that was stopped.
    fn wait(&self) -> io::Result<Vec<Source>> {
        let now = Instant::now();
        let mut watched = vec![(Source::Children, PollFd::new(&*self.signals, PollFlags::IN))];
        let mut due = self.agent.is_none().then(|| now + ORPHAN_CHECK);
        if let Some(run) = &self.run {
            let output =
                run.capture.readiness().map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN));
            watched.extend(output.map(|fd| (Source::Output, fd)));
            watched.extend(run.pmi_readiness().map(|fd| (Source::Pmi, fd)));
            watched.extend(
                run.feed.full_pipes().map(|fd| (Source::Input, PollFd::new(fd, PollFlags::OUT))),
            );
            let may_report = self.agent.as_ref().is_some_and(|agent| !agent.is_backed_up());
            due = due.into_iter().chain(run.due(may_report)).min();
        }
        watched.extend(self.agent.iter().map(|agent| {
            let out = if agent.is_backed_up() { PollFlags::OUT } else { PollFlags::empty() };
            (Source::Agent, PollFd::new(agent, PollFlags::IN | out))
        }));
        watched.extend(
            self.listener.iter().map(|(it, _)| (Source::Listener, PollFd::new(it, PollFlags::IN))),
        );

        let (sources, mut fds): (Vec<_>, Vec<_>) = watched.into_iter().unzip();
        let timeout = due.and_then(|due| Timespec::try_from(due.duration_since(now)).ok());
        rustix::io::retry_on_intr(|| poll(&mut fds, timeout.as_ref()))?;
        let ready = sources.into_iter().zip(&fds).filter(|(_, fd)| !fd.revents().is_empty());
        Ok(ready.map(|(source, _)| source).collect())
    }

    fn reap_kept(&mut self) -> io::Result<()> {
        let any_left = tree::reap(&self.signals, |_, _| {});
        if !any_left && std::mem::take(&mut self.is_keeping) {
            self.agent.iter_mut().try_for_each(|agent| agent.queue(&FromShepherd::Idle))?;
        }
        Ok(())
    }

    fn hear(&mut self, now: Instant) -> io::Result<()> {
        let Some(Ok(messages)) = self.agent.as_mut().map(Connection::receive) else {
            self.lose_agent();
            return Ok(());
        };
        for message in messages {
            match (message, &mut self.run) {
                (ToShepherd::Start(start), None) => self.start(start)?,
                (ToShepherd::Order(order), Some(run)) => run.obey(order, now),
                (ToShepherd::Hold(hold), Some(run)) => run.capture.outlet.set_hold(hold),
                (ToShepherd::Room(room), Some(run)) => run.capture.outlet.set_room(room),
                (ToShepherd::Input(input), Some(run)) => run.feed.offer(input),
                (ToShepherd::Spare, None) => self.is_keeping = false,
                _ => {}
            }
        }
        Ok(())
    }

    fn start(&mut self, start: Box<Start>) -> io::Result<()> {
        let ranks = start.assignment.share.ranks.clone();
        let listening = start.home.as_ref().map_or(Ok(()), |home| self.listen(home));
        let run =
            listening.and_then(|()| Run::new(start, self.litter.clone(), self.signals.clone()));
        let error = match run {
            Ok(run) => {
                self.run = Some(run);
                return Ok(());
            }
            Err(error) => error,
        };
        if let Some(agent) = &mut self.agent {
            agent.queue(&FromShepherd::Report(wire::not_started(ranks, &error)))?;
            agent.flush()?;
        }
        Err(error)
    }

    fn listen(&mut self, home: &Home) -> io::Result<()> {
        if self.listener.is_none() {
            let _ = fs::remove_file(&home.socket);
            let listener = socket::at(&home.socket, UnixListener::bind)?;
            fs::set_permissions(&home.socket, Permissions::from_mode(0o600))?;
            listener.set_nonblocking(true)?;
            self.listener = Some((listener, home.socket.clone()));
            // A successor may have looked for this socket already, and reported the run lost.
            if self.agent.as_ref().is_none_or(Connection::is_hung_up) {
                return Err(io::ErrorKind::ConnectionAborted.into());
            }
        }
        Ok(())
    }

    fn be_adopted(&mut self, now: Instant) -> io::Result<()> {
        let Some(Ok((socket, _))) = self.listener.as_ref().map(|(it, _)| it.accept()) else {
            return Ok(());
        };
        let hello =
            FromShepherd::Hello { version: wire::VERSION, run: self.run.as_ref().map(Run::id) };
        self.agent.insert(Connection::new(socket)).queue(&hello)?;
        if let Some(run) = &mut self.run {
            run.repeat_news(now);
            run.obey(Order::Resend, now);
        }
        Ok(())
    }

    fn tell(&mut self, now: Instant) -> io::Result<()> {
        let exchanges = self.run.as_mut().map(Run::take_exchanges);
        let Some(agent) = &mut self.agent else { return Ok(()) };
        let is_connected = agent.flush().is_ok();
        let is_keeping_up = is_connected && !agent.is_backed_up();
        exchanges.into_iter().flatten().try_for_each(|message| agent.queue(&message))?;
        if let Some(run) = self.run.as_mut().filter(|_| is_keeping_up) {
            run.take_news(now).try_for_each(|message| agent.queue(&message))?;
            if run.is_finished() {
                run.capture.outlet.complete();
                let message = run.last_message();
                self.is_keeping = matches!(message, FromShepherd::Keeping(_));
                agent.queue(&message)?;
                self.run = None;
            }
        }
        // Emptying a backlog here would leave nothing to wake up for the news that it held back.
        if !is_connected || is_keeping_up && agent.flush().is_err() {
            self.lose_agent();
        }
        Ok(())
    }

    fn lose_agent(&mut self) {
        self.former_agent = self.agent.take();
    }
}
