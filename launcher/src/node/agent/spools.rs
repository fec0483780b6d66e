//! The spools on a node: finding them, following their growth, and reading them.

mod holds;
mod retention;
mod spool;

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::PathBuf,
    time::Instant,
};

use bytes::Bytes;
use forte_statemachine::{JobId, RunId};

use self::{holds::Holds, retention::Retention, spool::Spool};
use crate::{
    node::{Hold, OutputShare, wire::SpoolPath},
    output::{Gap, Page},
};

/// How many runs that wrote nothing are remembered as such.
const SILENT_REMEMBERED: usize = 4096;

#[derive(Debug, Default)]
pub(super) struct Spools {
    /// A standalone agent has none, and keeps all output in memory.
    directory: Option<PathBuf>,
    spools: BTreeMap<RunId, Spool>,
    /// The runs that have a shepherd.
    live: BTreeSet<RunId>,
    pub holds: Holds,
    silent: BTreeSet<RunId>,
    retention: Retention,
}

impl Spools {
    /// Takes stock of `directory`, in which the spools of `live` may still be growing.
    pub fn open(
        directory: Option<PathBuf>,
        share: OutputShare,
        live: &[RunId],
        now: Instant,
    ) -> io::Result<Self> {
        let mut found = BTreeSet::new();
        for entry in directory.as_ref().map(fs::read_dir).transpose()?.into_iter().flatten() {
            found.extend(entry?.file_name().to_str().and_then(SpoolPath::run_of));
        }
        let mut spools = Self { directory, retention: Retention::new(share), ..Self::default() };
        for &run in live {
            // Its shepherd may be holding for a reader, who gets the usual time to come back.
            spools.begin(run, true, now);
        }
        for run in found {
            if live.contains(&run) {
                spools.update_files(run, Spool::find_files);
            } else {
                spools.spools.insert(run, Spool::default());
                spools.end(run, false);
            }
        }
        spools.measure_room();
        Ok(spools)
    }

    /// A shepherd is about to start `run`.
    pub fn begin(&mut self, run: RunId, attached: bool, now: Instant) {
        // A cluster that was restored from a backup gives out some job ids again.
        if let Some(path) = self.forget(run) {
            retention::delete_spool(&path);
        }
        self.spools.insert(run, Spool::live());
        self.live.insert(run);
        if attached || self.directory.is_none() {
            self.holds.expect_reader(run, now);
        }
    }

    /// The shepherd has written up to `end`, and has started files at these offsets.
    pub fn grew(&mut self, run: RunId, end: u64, new_files: &[u64]) {
        self.spools.entry(run).or_default().grow_to(end);
        for &start in new_files {
            self.update_files(run, |spool, path| spool.add_file(path, start));
        }
    }

    /// The shepherd has sent records that are not on disk.
    pub fn add_page(&mut self, run: RunId, offset: u64, records: Bytes) {
        self.spools.entry(run).or_default().add_page(offset, records, self.holds.oldest(run));
    }

    /// Nothing more will be written. Unless the shepherd `finished`, some may have gone with it.
    pub fn end(&mut self, run: RunId, finished: bool) {
        self.update_files(run, if finished { Spool::measure } else { Spool::find_files });
        self.live.remove(&run);
        let spool = self.spools.entry(run).or_default();
        spool.live = false;
        spool.complete = finished;
        if spool.is_empty() {
            self.forget(run);
            if self.silent.len() == SILENT_REMEMBERED {
                self.silent.pop_first();
            }
            self.silent.insert(run);
        } else {
            self.retention.run_ended(run, spool, self.directory.is_some());
        }
    }

    /// Notes a reader's claim.
    pub fn hold(&mut self, run: RunId, hold: Hold, now: Instant) {
        if self.spools.contains_key(&run) {
            self.holds.claim(run, hold, now);
        }
    }

    /// Whether the run has been here and is over.
    pub fn has_ended(&self, run: RunId) -> bool {
        self.spools.get(&run).map_or_else(|| self.silent.contains(&run), |spool| !spool.live)
    }

    /// Reads at `offset`. `over` says that the run has ended, and `expired` which jobs' spools may
    /// have been deleted.
    pub fn read(&self, run: RunId, offset: u64, over: bool, expired: JobId) -> Result<Page, Gap> {
        match self.spools.get(&run) {
            Some(spool) => spool.read(self.path(run).as_ref(), offset),
            None if self.silent.contains(&run) => {
                Ok(Page { offset, last: true, ..Page::default() })
            }
            None if over && run.job <= expired => Err(Gap::Expired),
            None => Ok(Page { offset, last: over, ..Page::default() }),
        }
    }

    /// Checks that the spool of an ended run is whole. `bytes` is the size that the log has.
    pub fn check(&self, run: RunId, bytes: Option<u64>, expired: JobId) -> Result<Page, Gap> {
        match self.spools.get(&run) {
            Some(spool) => spool.check(self.path(run).as_ref(), bytes),
            None => self.read(run, 0, true, expired),
        }
    }

    /// An offset about `bytes` before the end of a spool.
    pub fn tail(&self, run: RunId, bytes: u64) -> u64 {
        self.spools.get(&run).map_or(0, |spool| spool.tail(self.path(run).as_ref(), bytes))
    }

    pub fn has_disk(&self) -> bool {
        self.directory.is_some()
    }

    fn path(&self, run: RunId) -> Option<SpoolPath> {
        Some(SpoolPath(self.directory.as_ref()?.join(run.to_string())))
    }

    /// Changes what is known of a spool's files, and keeps the total of their sizes right.
    fn update_files<T>(
        &mut self,
        run: RunId,
        update: impl FnOnce(&mut Spool, &SpoolPath) -> T,
    ) -> Option<T> {
        let path = self.path(run)?;
        let spool = self.spools.get_mut(&run)?;
        self.retention.disk_bytes -= spool.disk_bytes();
        let outcome = update(spool, &path);
        self.retention.disk_bytes += spool.disk_bytes();
        Some(outcome)
    }

    /// Forgets a spool, and says where its files are.
    fn forget(&mut self, run: RunId) -> Option<SpoolPath> {
        let spool = self.spools.remove(&run)?;
        self.holds.release_all(run);
        self.retention.disk_bytes -= spool.disk_bytes();
        self.path(run)
    }
}
