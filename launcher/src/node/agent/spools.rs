//! The spools on a node: reading them, keeping them for attached readers, and deleting old ones.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    time::{Duration, Instant},
};

use forte_statemachine::{JobId, RunId};
use uuid::Uuid;

use crate::{
    node::{Answer, Hold},
    output::{Gap, Page, spool},
};

/// How long a silent reader holds ranks back. Time without any server does not count.
const READER_PATIENCE: Duration = Duration::from_secs(30);

/// What even the smallest spool counts as, which bounds their number too.
const LEAST_BYTES: u64 = 16 << 10;

/// How many runs that wrote nothing are remembered as such.
const SILENT_REMEMBERED: usize = 4096;

/// Stands for the reader that a job was submitted with, until that reader's first call.
const EXPECTED_READER: Uuid = Uuid::nil();

#[derive(Debug, Default)]
struct Spool {
    /// A shepherd may still write to it.
    live: bool,
    /// It has records.
    written: bool,
    /// The part that is not on disk.
    memory: Option<File>,
}

#[derive(Debug, Default)]
pub(super) struct Spools {
    directory: Option<PathBuf>,
    spools: BTreeMap<RunId, Spool>,
    /// For each reader of a run: its offset, and when it was last heard.
    holds: BTreeMap<RunId, BTreeMap<Uuid, (u64, Instant)>>,
    /// Ended runs' spools with their sizes, oldest first.
    ended: VecDeque<(RunId, u64)>,
    ended_bytes: u64,
    silent: BTreeSet<RunId>,
}

impl Spools {
    /// Takes stock of `directory`, in which the spools of `live` may still be growing.
    pub fn open(directory: Option<PathBuf>, live: &[RunId], now: Instant) -> io::Result<Self> {
        let mut found = Vec::new();
        for entry in directory.as_ref().map(fs::read_dir).transpose()?.into_iter().flatten() {
            let entry = entry?;
            let run = entry.file_name().to_str().and_then(RunId::parse);
            found.extend(run.zip(entry.metadata()?.modified().ok()));
        }
        found.sort_by_key(|(_, modified)| *modified);
        let mut spools = Self { directory, ..Self::default() };
        for (run, _) in found {
            spools.spools.insert(run, Spool { written: true, ..Spool::default() });
            if !live.contains(&run) {
                spools.end(run);
            }
        }
        for &run in live {
            spools.spools.entry(run).or_default().live = true;
            // Its shepherd may be holding for a reader, who gets the usual time to come back.
            spools.holds.insert(run, [(EXPECTED_READER, (0, now))].into());
        }
        Ok(spools)
    }

    pub fn begin(&mut self, run: RunId, attached: bool, now: Instant) {
        self.spools.insert(run, Spool { live: true, ..Spool::default() });
        if attached {
            self.holds.entry(run).or_insert_with(|| [(EXPECTED_READER, (0, now))].into());
        }
    }

    /// The shepherd has written more, perhaps to `memory`.
    pub fn grew(&mut self, run: RunId, memory: Option<&Path>) {
        let spool = self.spools.entry(run).or_default();
        spool.written = true;
        if spool.memory.is_none() {
            spool.memory = memory.and_then(|path| File::open(path).ok());
        }
    }

    /// Nothing more will be written.
    pub fn end(&mut self, run: RunId) {
        let on_disk = self.path(run).and_then(|path| path.metadata().ok());
        let spool = self.spools.entry(run).or_default();
        (spool.live, spool.written) = (false, spool.written || on_disk.is_some());
        if spool.written {
            let in_memory = spool.memory.as_ref().and_then(|file| file.metadata().ok());
            let sizes = on_disk.into_iter().chain(in_memory).map(|metadata| metadata.len());
            let bytes = sizes.sum::<u64>().max(LEAST_BYTES);
            self.ended.push_back((run, bytes));
            self.ended_bytes += bytes;
        } else {
            self.spools.remove(&run);
            self.holds.remove(&run);
            if self.silent.len() == SILENT_REMEMBERED {
                self.silent.pop_first();
            }
            self.silent.insert(run);
        }
    }

    /// Deletes the oldest ended spools that nobody holds, down to `limit` bytes, and returns the
    /// newest job among them.
    pub fn trim(&mut self, limit: u64) -> Option<JobId> {
        let mut newest = None;
        while self.ended_bytes > limit
            && let Some(index) =
                self.ended.iter().position(|(run, _)| !self.holds.contains_key(run))
            && let Some((run, bytes)) = self.ended.remove(index)
        {
            let _ = self.path(run).map(fs::remove_file);
            self.spools.remove(&run);
            self.ended_bytes -= bytes;
            newest = newest.max(Some(run.job));
        }
        newest
    }

    /// Notes a reader's claim, which only ever moves forwards.
    pub fn hold(&mut self, run: RunId, Hold { reader, offset }: Hold, now: Instant) {
        if self.spools.contains_key(&run) {
            let holds = self.holds.entry(run).or_default();
            holds.remove(&EXPECTED_READER);
            let (held, heard) = holds.entry(reader).or_insert((offset, now));
            (*held, *heard) = (offset.max(*held), now);
        }
    }

    /// The oldest offset that any reader needs.
    pub fn held(&self, run: RunId) -> Option<u64> {
        self.holds.get(&run)?.values().map(|(offset, _)| *offset).min()
    }

    /// Forgets readers that have been silent for too long, and returns the runs that they held.
    /// While `cut_off` from every server, no reader can speak, so their time starts afresh.
    pub fn forget_readers(&mut self, cut_off: bool, now: Instant) -> Vec<RunId> {
        let mut changed = Vec::new();
        // A standalone job's reader cannot go away without it.
        if self.directory.is_some() {
            self.holds.retain(|run, holds| {
                holds.values_mut().filter(|_| cut_off).for_each(|(_, heard)| *heard = now);
                let silent = holds.extract_if(.., |_, (_, heard)| now - *heard > READER_PATIENCE);
                changed.extend((silent.count() > 0).then_some(*run));
                !holds.is_empty()
            });
        }
        changed
    }

    /// The reader has been given the end of the spool, and in standalone cannot lose it.
    pub fn delivered(&mut self, run: RunId) {
        if self.directory.is_none() {
            self.holds.remove(&run);
        }
    }

    /// Whether the run has been here and is over.
    pub fn has_ended(&self, run: RunId) -> bool {
        self.spools.get(&run).map_or_else(|| self.silent.contains(&run), |spool| !spool.live)
    }

    /// Reads at `offset`. `over` says that the run has ended, and `expired` which jobs' spools may
    /// have been deleted.
    pub fn read(&self, run: RunId, offset: u64, over: bool, expired: JobId) -> Answer {
        let nothing = |last| Answer::Page(Page { offset, last, ..Page::default() });
        let spool = match self.spools.get(&run) {
            Some(spool) if spool.written => spool,
            Some(_) => return nothing(false),
            None if self.silent.contains(&run) => return nothing(true),
            None if over && run.job <= expired => return Answer::Gap(Gap::Expired),
            None => return nothing(over),
        };
        let on_disk =
            || spool::read(&File::open(self.path(run).ok_or(io::ErrorKind::NotFound)?)?, offset);
        let page = match spool.memory.as_ref().map(|memory| spool::read(memory, offset)) {
            None => on_disk(),
            // What came before the disk failed is still there.
            Some(Ok(later)) if later.offset > offset => match on_disk() {
                Ok(page) if !page.records.is_empty() => {
                    Ok(Page { remaining: later.offset.saturating_sub(offset), ..page })
                }
                _ => Ok(later),
            },
            Some(page) => page,
        };
        match page {
            Ok(page) if page.records.is_empty() && !page.last && !spool.live => {
                Answer::Gap(Gap::CutShort)
            }
            Ok(page) => Answer::Page(page),
            // Its shepherd is only just creating it.
            Err(error) if spool.live && error.kind() == io::ErrorKind::UnexpectedEof => {
                nothing(false)
            }
            Err(_) => Answer::Gap(Gap::Unreadable),
        }
    }

    /// An offset about `bytes` before the end of a spool.
    pub fn tail(&self, run: RunId, bytes: u64) -> u64 {
        let on_disk = || File::open(self.path(run)?).ok();
        let in_memory =
            self.spools.get(&run).and_then(|spool| spool.memory.as_ref()?.try_clone().ok());
        in_memory
            .or_else(on_disk)
            .and_then(|file| spool::tail(&file, bytes).ok())
            .unwrap_or_default()
    }

    fn path(&self, run: RunId) -> Option<PathBuf> {
        Some(self.directory.as_ref()?.join(run.to_string()))
    }
}

#[cfg(test)]
mod tests {
    use forte_statemachine::Attempt;

    use super::*;

    fn run(job: u64) -> RunId {
        RunId { job: JobId(job), attempt: Attempt(0) }
    }

    #[test]
    fn a_silent_reader_stops_holding_but_not_while_the_servers_are_away() {
        let (directory, start) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut spools = Spools::open(Some(directory.path().into()), &[], start).unwrap();
        spools.begin(run(1), true, start);
        spools.hold(run(1), Hold { reader: Uuid::max(), offset: 9 }, start);
        assert_eq!(spools.forget_readers(true, start + 2 * READER_PATIENCE), []);
        assert_eq!(spools.forget_readers(false, start + 3 * READER_PATIENCE), []);
        assert_eq!(spools.held(run(1)), Some(9));
        assert_eq!(spools.forget_readers(false, start + 4 * READER_PATIENCE), [run(1)]);
        assert_eq!(spools.held(run(1)), None);
    }

    #[test]
    fn old_spools_make_room_unless_held_and_their_loss_is_told() {
        let (directory, now) = (tempfile::tempdir().unwrap(), Instant::now());
        let mut spools = Spools::open(Some(directory.path().into()), &[], now).unwrap();
        for job in 1..=3 {
            spools.begin(run(job), job == 1, now);
            fs::write(spools.path(run(job)).unwrap(), "records").unwrap();
            spools.end(run(job));
        }
        assert_eq!(spools.trim(2 * LEAST_BYTES), Some(JobId(2)));
        assert_eq!(
            [1, 2, 3].map(|job| spools.path(run(job)).unwrap().exists()),
            [true, false, true]
        );
        assert_eq!(spools.read(run(2), 0, true, JobId(2)), Answer::Gap(Gap::Expired));
    }
}
