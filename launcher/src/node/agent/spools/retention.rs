//! Which output a node deletes, and when.
//!
//! A job's output is kept for as long as its history. At the node's bound, the output of ended
//! jobs goes, the largest first, and then what attached readers have received. A node sees only
//! attempts end, so it asks the leader which jobs have.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BTreeSet, VecDeque},
    fs, io,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use forte_registry::Seq;
use forte_statemachine::{Attempt, JobId, RunId};

use super::{Spools, spool::Spool};
use crate::{
    node::{
        room::{Disk, OutputShare, Room, WORTHWHILE_BYTES},
        wire::SpoolPath,
    },
    output::MEMORY_BYTES,
    protocol::EndedJobs,
};

#[derive(Debug, Default)]
pub(super) struct Retention {
    room: Room,
    /// What all known spools take on disk.
    pub disk_bytes: u64,
    /// What the files take that are being deleted.
    deleting_bytes: Arc<AtomicU64>,
    /// Jobs with an ended attempt here, which may still be running.
    maybe_running: BTreeSet<JobId>,
    /// Ended jobs, each with an event that is no earlier than its last, oldest first.
    ended: VecDeque<(Seq, JobId)>,
    /// Ended runs that have pages in memory, oldest first, and the size of those pages.
    in_memory: VecDeque<(RunId, u64)>,
    memory_bytes: u64,
}

impl Retention {
    pub fn new(share: OutputShare) -> Self {
        Self { room: Room { share, ..Room::default() }, ..Self::default() }
    }

    pub fn run_ended(&mut self, run: RunId, spool: &Spool, has_disk: bool) {
        if has_disk {
            self.maybe_running.insert(run.job);
        }
        if spool.memory_bytes() > 0 {
            self.in_memory.push_back((run, spool.memory_bytes()));
            self.memory_bytes += spool.memory_bytes();
        }
    }

    /// Deleting a large spool takes seconds, in which the agent must go on with its heartbeats.
    fn delete_in_background(&self, bytes: u64, delete: impl FnOnce() + Send + 'static) {
        let deleting_bytes = self.deleting_bytes.clone();
        deleting_bytes.fetch_add(bytes, Relaxed);
        tokio::task::spawn_blocking(move || {
            delete();
            deleting_bytes.fetch_sub(bytes, Relaxed);
        });
    }
}

impl Spools {
    /// What shepherds are to go by, as last measured.
    pub fn room(&self) -> Room {
        self.retention.room
    }

    /// Works out the room anew, and says by how much output is past its bound.
    pub fn measure_room(&mut self) -> u64 {
        for run in self.live.clone() {
            self.update_files(run, Spool::measure);
        }
        let Some(Ok(disk)) = self.directory.as_deref().map(Disk::of) else { return 0 };
        let retention = &mut self.retention;
        // Files that are half deleted count twice, so keep to the last figure until they are gone.
        if retention.deleting_bytes.load(Relaxed) > 0 {
            return 0;
        }
        retention.room = Room::new(retention.room.share, disk, retention.disk_bytes);
        retention.room.keep_free.saturating_sub(disk.free)
    }

    /// Deletes output to free `bytes`, as far as any may go. Returns the highest job that lost all.
    pub fn make_room(&mut self, bytes: u64) -> Option<JobId> {
        if bytes == 0 || self.retention.deleting_bytes.load(Relaxed) > 0 {
            return None;
        }
        let goal = self.retention.disk_bytes.saturating_sub(bytes);
        let mut highest = None;
        let mut jobs = self.deletable_jobs();
        // A job that floods the disk would gain nothing from the last few lines of the others.
        if jobs.iter().map(|(_, bytes)| bytes).sum::<u64>() < bytes.min(WORTHWHILE_BYTES) {
            jobs.clear();
        }
        for (job, bytes) in jobs {
            if self.retention.disk_bytes <= goal {
                break;
            }
            tracing::warn!(%job, bytes, "deleting an ended job's output to make room");
            self.delete_job(job);
            highest = highest.max(Some(job));
        }
        self.delete_received(goal);
        highest
    }

    /// The jobs to ask the leader about, unless there is nothing that its answer could delete.
    pub fn question(&self) -> Option<Vec<JobId>> {
        let Retention { maybe_running, ended, .. } = &self.retention;
        let is_useful = !maybe_running.is_empty() || !ended.is_empty();
        is_useful.then(|| maybe_running.iter().copied().collect())
    }

    /// Takes the leader's answer, and deletes the output of jobs whose history is gone.
    pub fn note_ended(&mut self, EndedJobs { jobs, seq, discarded }: EndedJobs) {
        for job in jobs {
            if self.retention.maybe_running.remove(&job) {
                self.retention.ended.push_back((seq, job));
            }
        }
        while let Some((_, job)) = self.retention.ended.pop_front_if(|(seq, _)| *seq <= discarded) {
            tracing::debug!(%job, "deleting the output of a job whose history is gone");
            self.delete_job(job);
        }
    }

    /// Drops the oldest pages that ended runs have in memory and no reader needs.
    pub fn trim_memory(&mut self) {
        let is_unclaimed = |(run, _): &(RunId, u64)| self.holds.oldest(*run).is_none();
        while self.retention.memory_bytes > MEMORY_BYTES
            && let Some(index) = self.retention.in_memory.iter().position(is_unclaimed)
            && let Some((run, bytes)) = self.retention.in_memory.remove(index)
        {
            self.retention.memory_bytes -= bytes;
            self.spools.entry(run).and_modify(Spool::drop_pages);
        }
    }

    /// The ended jobs that no reader needs, each with its size, largest first.
    fn deletable_jobs(&self) -> Vec<(JobId, u64)> {
        let mut sizes = BTreeMap::<JobId, u64>::new();
        let mut needed = self.retention.maybe_running.clone();
        for (run, spool) in &self.spools {
            *sizes.entry(run.job).or_default() += spool.disk_bytes();
            if spool.live || self.holds.oldest(*run).is_some() {
                needed.insert(run.job);
            }
        }
        sizes.retain(|job, bytes| *bytes > 0 && !needed.contains(job));
        let mut jobs = Vec::from_iter(sizes);
        jobs.sort_by_key(|(_, bytes)| Reverse(*bytes));
        jobs
    }

    fn delete_job(&mut self, job: JobId) {
        let attempts =
            RunId { job, attempt: Attempt(0) }..=RunId { job, attempt: Attempt(u32::MAX) };
        let ended = self.spools.range(attempts).filter(|(_, spool)| !spool.live);
        for (run, bytes) in Vec::from_iter(ended.map(|(run, spool)| (*run, spool.disk_bytes()))) {
            if let Some(path) = self.forget(run) {
                self.retention.delete_in_background(bytes, move || delete_spool(&path));
            }
        }
    }

    /// Deletes the files that every attached reader has received, until output takes only `goal`.
    fn delete_received(&mut self, goal: u64) {
        let claim = |(run, spool): (&RunId, &Spool)| {
            Some((Reverse(spool.disk_bytes()), *run, self.holds.oldest(*run)?))
        };
        for (_, run, received) in BTreeSet::from_iter(self.spools.iter().filter_map(claim)) {
            while self.retention.disk_bytes > goal
                && let Some(Some((file, bytes))) =
                    self.update_files(run, |spool, path| spool.take_file_before(path, received))
            {
                tracing::info!(%run, bytes, "deleting output that its reader has, to make room");
                let delete = move || warn_unless_deleted(fs::remove_file(file));
                self.retention.delete_in_background(bytes, delete);
            }
        }
    }
}

pub(super) fn delete_spool(path: &SpoolPath) {
    warn_unless_deleted(fs::remove_file(path.file(0)));
    warn_unless_deleted(fs::remove_dir_all(path.later_files()));
}

fn warn_unless_deleted(outcome: io::Result<()>) {
    match outcome {
        Err(error) if error.kind() != io::ErrorKind::NotFound => {
            tracing::warn!(%error, "cannot delete output");
        }
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use std::time::Instant;

    use uuid::Uuid;

    use super::*;
    use crate::node::Hold;

    const UNIT: u64 = 64 << 10;

    fn run(job: u64) -> RunId {
        RunId { job: JobId(job), attempt: Attempt(0) }
    }

    /// Job 1 has written `files[0]` files of one unit each, and so on. They are all still running.
    fn spools(directory: &tempfile::TempDir, files: &[u64]) -> Spools {
        let (share, now) = (OutputShare::default(), Instant::now());
        let mut spools = Spools::open(Some(directory.path().into()), share, &[], now).unwrap();
        for (run, &count) in (1..).map(run).zip(files) {
            spools.begin(run, false, now);
            let path = spools.path(run).unwrap();
            let starts = Vec::from_iter((0..count).map(|number| number * UNIT));
            fs::create_dir(path.later_files()).unwrap();
            starts.iter().for_each(|at| fs::write(path.file(*at), [1; UNIT as usize]).unwrap());
            spools.grew(run, count * UNIT, &starts);
        }
        spools.measure_room();
        spools
    }

    fn end_jobs(spools: &mut Spools, jobs: &[u64], seq: u64, discarded: u64) {
        jobs.iter().for_each(|job| spools.end(run(*job), true));
        let jobs = jobs.iter().copied().map(JobId).collect();
        spools.note_ended(EndedJobs { jobs, seq: Seq(seq), discarded: Seq(discarded) });
    }

    /// How many files each job has, once all deleting is done.
    async fn files_left<const JOBS: usize>(spools: &Spools) -> [usize; JOBS] {
        while spools.retention.deleting_bytes.load(Relaxed) > 0 {
            tokio::task::yield_now().await;
        }
        std::array::from_fn(|index| {
            let path = spools.path(run(index as u64 + 1)).unwrap();
            let later = fs::read_dir(path.later_files()).map_or(0, Iterator::count);
            later + usize::from(path.file(0).exists())
        })
    }

    #[tokio::test]
    async fn room_comes_from_the_largest_ended_job_and_then_from_what_a_reader_has() {
        let directory = tempfile::tempdir().unwrap();
        let mut spools = spools(&directory, &[17, 20, 5, 30]);
        end_jobs(&mut spools, &[1, 2], 10, 0);
        // Only an attempt of job 4 has ended.
        spools.end(run(4), true);
        spools.hold(run(3), Hold { reader: Uuid::max(), offset: 2 * UNIT + 1 }, Instant::now());

        assert_eq!(spools.make_room(1), Some(JobId(2)));
        assert_eq!(files_left(&spools).await, [17, 0, 5, 30]);
        assert_eq!(spools.make_room(18 * UNIT), Some(JobId(1)));
        assert_eq!(files_left(&spools).await, [0, 0, 4, 30]);
        assert_eq!(spools.make_room(u64::MAX), None);
        assert_eq!(files_left(&spools).await, [0, 0, 3, 30]);
    }

    #[tokio::test]
    async fn output_goes_with_its_jobs_history() {
        let directory = tempfile::tempdir().unwrap();
        let mut spools = spools(&directory, &[2, 1]);
        end_jobs(&mut spools, &[1], 10, 9);
        assert_eq!(files_left(&spools).await, [2, 1]);
        end_jobs(&mut spools, &[2], 20, 10);
        assert_eq!(files_left(&spools).await, [0, 1]);
    }
}
