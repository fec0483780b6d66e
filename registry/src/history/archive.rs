//! History on disk. Everything here blocks.
//!
//! ```text
//! history/events/   segment files, in which a record's number is its event's seq
//! history/carried   the early events of jobs that outlast retention
//! history/sled/     the index, which is disposable
//! ```
//!
//! Events are written in large batches, off the apply path: until a snapshot refers to them, the
//! log can produce them again. Only committed events ever get here, so while the log is replayed
//! the files may be ahead of the state, and are never wrong.

use std::{
    fs,
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
};

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use tokio::sync::Notify;

use super::{Events, carried::Carried, index::Index};
use crate::{
    Error, Event, Retention, Seq, encoding,
    segment::{self, Options, Segments, disk},
};

const BATCH_BYTES: u64 = 1 << 20;
/// Events of a job that lie this close together are fetched with one read.
const NEARBY_EVENTS: u64 = 16;

pub(crate) struct Archive {
    dir: PathBuf,
    events: Events,
    /// Gone after a failed sync, when the kernel may have dropped what was written.
    writer: Mutex<Option<Segments>>,
    jobs: Mutex<Jobs>,
    /// Held shared by an export, whose files must stay.
    exports: RwLock<()>,
    /// Cloned for as long as a snapshot is being written. A backup's history follows its state,
    /// and retention must not overtake that state meanwhile.
    pub snapshots: Arc<()>,
    /// Signalled when a batch is worth writing.
    pub flush_due: Notify,
}

struct Jobs {
    carried: Carried,
    /// How far `carried` had come when it was last saved.
    saved: Seq,
    /// Built by whoever needs it first, and again after any failure.
    index: Option<Index>,
}

impl Archive {
    pub fn open(dir: &Path, retention: Retention) -> io::Result<Self> {
        let file_bytes = (retention.bytes / 16).clamp(16 << 10, 16 << 20) as u32;
        let mut writer =
            Segments::open(&dir.join("events"), Options { file_bytes, zero_fill_bytes: 0 })?;
        disk::remove_staged(dir)?;
        let carried = load(&dir.join("carried"))?;
        let saved = carried.through;
        if writer.next() <= saved.0 {
            writer.reset(saved.next().0)?;
        }
        Ok(Self {
            dir: dir.into(),
            events: Events::on_disk(writer.reader(), saved),
            writer: Mutex::new(Some(writer)),
            jobs: Mutex::new(Jobs { carried, saved, index: None }),
            exports: RwLock::new(()),
            snapshots: Arc::default(),
            flush_due: Notify::new(),
        })
    }

    pub fn events(&self) -> &Events {
        &self.events
    }

    pub fn note_backlog(&self) {
        if self.events.backlog_bytes() >= BATCH_BYTES {
            self.flush_due.notify_one();
        }
    }

    /// Makes every published event durable.
    pub fn flush(&self) -> io::Result<()> {
        let end = self.events.seq();
        self.write(|writer| {
            while writer.next() <= end.0 {
                let batch =
                    self.events.read(Seq(writer.next() - 1), end).map_err(io::Error::other)?;
                writer.append(batch.iter().map(Event::record))?;
            }
            Ok(())
        })
    }

    fn write(&self, change: impl FnOnce(&mut Segments) -> io::Result<()>) -> io::Result<()> {
        let mut slot = self.writer.lock();
        let stopped = || io::Error::other("the disk failed to sync it; check the disk and restart");
        let writer = slot.as_mut().ok_or_else(stopped)?;
        change(writer)?;
        Ok(writer.sync().inspect_err(|_| *slot = None)?)
    }

    /// Makes the files end where a snapshot does, which they must reach. The log gives what follows
    /// again, unless the snapshot is a backup: then the future is another one.
    pub fn end_at(&self, seq: Seq) -> io::Result<()> {
        let last = self.events.archived();
        if last < seq {
            return Err(io::Error::other(format!(
                "{} ends at event {last}, but the snapshot needs it up to {seq}; \
                 rebuild this server from its peers with `forte cluster repair`",
                self.dir.display()
            )));
        }
        let jobs = self.jobs.lock();
        self.write(|writer| Ok(writer.truncate(seq.max(jobs.carried.through).next().0)?))
    }

    /// Brings the index up to date.
    pub fn index(&self) -> Result<(), Error> {
        self.with_index(|_, _| Ok(()))
    }

    /// Runs `query` on an index that covers every published event.
    fn with_index<R>(
        &self,
        query: impl Fn(&Index, &Carried) -> Result<R, Error>,
    ) -> Result<R, Error> {
        let end = self.events.seq();
        let mut jobs = self.jobs.lock();
        let mut attempt = || {
            let mut index = match jobs.index.take() {
                Some(index) => index,
                None => Index::create(&self.dir.join("sled"), jobs.carried.through)?,
            };
            while index.through < end {
                let stretch = self.events.scan(index.through, |event| event.job.is_some())?;
                stretch.events.iter().try_for_each(|event| index.add(event))?;
                index.through = stretch.through;
            }
            let answer = query(&index, &jobs.carried);
            jobs.index = (!matches!(answer, Err(Error::History(_)))).then_some(index);
            answer
        };
        match attempt() {
            Err(Error::History(error)) => {
                tracing::warn!(%error, "rebuilding the index of jobs");
                attempt()
            }
            answer => answer,
        }
    }

    pub fn events_of(&self, job: u64) -> Result<Vec<Event>, Error> {
        self.with_index(|index, carried| {
            let mut seqs = index.events_of(job)?;
            seqs.retain(|seq| *seq > carried.through);
            carried.complete(job, self.fetch(&seqs)?)
        })
    }

    pub fn closed_jobs(&self, before: u64, limit: usize) -> Result<Vec<Event>, Error> {
        self.with_index(|index, _| {
            index.closings(before, limit)?.into_iter().map(|seq| self.events.get(seq)).collect()
        })
    }

    /// The events with these numbers, which ascend.
    fn fetch(&self, seqs: &[Seq]) -> Result<Vec<Event>, Error> {
        let mut events = Vec::with_capacity(seqs.len());
        for run in seqs.chunk_by(|one, next| next.0 - one.0 <= NEARBY_EVENTS) {
            let (mut after, last) = (Seq(run[0].0 - 1), run[run.len() - 1]);
            while after < last {
                let batch = self.events.read(after, last)?;
                after.0 += batch.len() as u64;
                events.extend(
                    batch.into_iter().filter(|event| run.binary_search(&event.seq).is_ok()),
                );
            }
        }
        Ok(events)
    }

    /// Frees the space of what retention has discarded, but for the events of open jobs.
    pub fn compact(&self) -> Result<(), Error> {
        let target = self.events.discarded();
        while self.carry(target)? {}
        let mut jobs = self.jobs.lock();
        if jobs.saved < jobs.carried.through {
            self.flush()?;
            save(&self.dir.join("carried"), &jobs.carried)?;
            jobs.saved = jobs.carried.through;
        }
        let before = jobs.saved.next().0;
        drop(jobs);
        if let Some(_no_export) = self.exports.try_write() {
            self.write(|writer| Ok(writer.purge(before)?))?;
        }
        Ok(())
    }

    /// Takes one step towards `target`, if any is left. Queries get their turn between steps.
    fn carry(&self, target: Seq) -> Result<bool, Error> {
        let Jobs { carried, index, .. } = &mut *self.jobs.lock();
        if carried.through >= target || Arc::strong_count(&self.snapshots) > 1 {
            return Ok(false);
        }
        let batch = self.events.read(carried.through, target)?;
        batch.iter().for_each(|event| carried.absorb(event));
        let closed = batch.iter().filter(|event| event.closes).filter_map(|event| event.job);
        index.take_if(|index| index.discard(carried.through, closed).is_err());
        Ok(true)
    }

    /// Writes all that is kept: the carried events, batches of the rest, and an empty batch.
    pub fn export(&self, mut to: &mut dyn Write) -> io::Result<()> {
        let _files_stay = self.exports.read();
        let jobs = self.jobs.lock();
        let (carried, mut after) = (encoding::to_vec(&jobs.carried)?, jobs.carried.through);
        drop(jobs);
        to.write_all(&carried)?;
        let end = self.events.seq().max(self.events.archived());
        while after < end {
            let batch = self.events.read(after, end).map_err(io::Error::other)?;
            after.0 += batch.len() as u64;
            encoding::write(&mut to, &batch.iter().map(Event::record).collect::<Vec<_>>())?;
        }
        encoding::write(to, &Vec::<Bytes>::new())
    }

    /// Durably adds what an export holds beyond this server's own history.
    pub fn import(&self, mut from: &mut dyn Read) -> io::Result<()> {
        let carried: Carried = encoding::read(&mut from)?;
        let mut number = carried.through.next().0;
        let mut jobs = self.jobs.lock();
        self.write(|writer| {
            if writer.next() < number {
                // Opening finishes this step if a crash cuts it short.
                save(&self.dir.join("carried"), &carried)?;
                self.events.discard(carried.through);
                *jobs = Jobs { saved: carried.through, carried, index: None };
                writer.reset(number)?;
            }
            loop {
                let batch: Vec<Bytes> = encoding::read(&mut from)?;
                if batch.is_empty() {
                    return Ok(());
                }
                writer.append(batch.iter().skip((writer.next() - number) as usize))?;
                number += batch.len() as u64;
            }
        })
    }
}

fn save(path: &Path, carried: &Carried) -> io::Result<()> {
    let mut bytes = encoding::to_vec(carried)?;
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    Ok(disk::replace(path, &bytes)?)
}

fn load(path: &Path) -> io::Result<Carried> {
    if !path.try_exists()? {
        return Ok(Carried::default());
    }
    match fs::read(path)?.split_last_chunk() {
        Some((bytes, sum)) if crc32fast::hash(bytes).to_le_bytes() == *sum => encoding::read(bytes),
        _ => Err(segment::Error::Damaged {
            path: path.into(),
            offset: 0,
            problem: "its checksum is wrong",
        }
        .into()),
    }
}
