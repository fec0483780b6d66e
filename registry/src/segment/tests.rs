use std::os::unix::fs::PermissionsExt;

use proptest::{collection::vec, prelude::*, sample::Index, test_runner::RngSeed};
use tempfile::tempdir;

use super::*;

const SMALL_FILES: Options = Options { file_bytes: 400, zero_fill_bytes: 256 };
const ONE_FILE: Options = Options { file_bytes: 1 << 20, zero_fill_bytes: 16 << 10 };

fn read_all(segments: &Segments, from: u64) -> Vec<Bytes> {
    let mut all = Vec::new();
    loop {
        let some = segments.reader().read(from + all.len() as u64..u64::MAX, 150).unwrap();
        if some.is_empty() {
            return all;
        }
        all.extend(some);
    }
}

fn write_synced(dir: &Path, options: Options, batches: &[Vec<Vec<u8>>]) -> Segments {
    let mut segments = Segments::open(dir, options).unwrap();
    for batch in batches {
        segments.append(batch).unwrap();
        segments.sync().unwrap();
    }
    segments
}

fn batch(max_bytes: usize) -> impl Strategy<Value = Vec<Vec<u8>>> {
    vec(vec(any::<u8>(), 0..max_bytes), 1..5)
}

#[derive(Clone, Debug)]
enum Step {
    Append(Vec<Vec<u8>>),
    Sync,
    Truncate(Index),
    Purge(Index),
    Reset(u64),
    Reopen,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        8 => batch(100).prop_map(Step::Append),
        2 => Just(Step::Sync),
        2 => any::<Index>().prop_map(Step::Truncate),
        2 => any::<Index>().prop_map(Step::Purge),
        1 => (0..50u64).prop_map(Step::Reset),
        3 => Just(Step::Reopen),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 100,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn segments_behave_like_a_list(steps in vec(step(), 1..30)) {
        let dir = tempdir().unwrap();
        let mut segments = Segments::open(dir.path(), SMALL_FILES).unwrap();
        let (mut first, mut list) = (0, Vec::new());
        for step in steps {
            match step {
                Step::Append(batch) => {
                    segments.append(&batch).unwrap();
                    list.extend(batch);
                }
                Step::Sync => segments.sync().unwrap(),
                Step::Truncate(kept) => {
                    list.truncate(kept.index(list.len() + 1));
                    segments.truncate(first + list.len() as u64).unwrap();
                }
                Step::Purge(count) => {
                    first += list.drain(..count.index(list.len() + 1)).count() as u64;
                    segments.purge(first).unwrap();
                }
                Step::Reset(next) => {
                    (first, list) = (next, Vec::new());
                    segments.reset(next).unwrap();
                }
                Step::Reopen => segments = Segments::open(dir.path(), SMALL_FILES).unwrap(),
            }
            prop_assert_eq!(segments.next(), first + list.len() as u64);
            prop_assert_eq!(&read_all(&segments, first), &list);
        }
    }

    #[test]
    fn a_power_cut_keeps_every_synced_record_whichever_sectors_it_loses(
        synced in vec(batch(300), 0..3),
        unsynced in batch(1500),
        lost in any::<u32>(),
    ) {
        let dir = tempdir().unwrap();
        let mut segments = write_synced(dir.path(), ONE_FILE, &synced);
        segments.reserve().unwrap();
        let before = fs::read(&segments.file.path).unwrap();
        segments.append(&unsynced).unwrap();
        let mut after = fs::read(&segments.file.path).unwrap();
        for (sector, (new, old)) in after.chunks_mut(512).zip(before.chunks(512)).enumerate() {
            if lost >> (sector % 32) & 1 == 1 {
                new[..old.len()].copy_from_slice(old);
            }
        }
        fs::write(&segments.file.path, after).unwrap();

        let mut segments = Segments::open(dir.path(), ONE_FILE).unwrap();
        let mut kept = read_all(&segments, 0);
        prop_assert!(kept.len() >= synced.concat().len());
        prop_assert_eq!(&kept, &[synced.concat(), unsynced].concat()[..kept.len()]);

        // What was dropped stays dropped, even behind a record that ends where a lost one began.
        segments.append([b"next"]).unwrap();
        kept.push(Bytes::from_static(b"next"));
        prop_assert_eq!(read_all(&Segments::open(dir.path(), ONE_FILE).unwrap(), 0), kept);
    }

    #[test]
    fn any_flipped_bit_in_synced_data_is_refused_by_file_and_offset(
        batches in vec(batch(100), 1..8),
        (file, byte, bit) in (any::<Index>(), any::<Index>(), 0..8u8),
    ) {
        let dir = tempdir().unwrap();
        let segments = write_synced(dir.path(), SMALL_FILES, &batches);
        let index = segments.reader.0.index.read();
        let victim = file.get(&index);
        let byte = byte.index(victim.end() as usize);
        let mut bytes = fs::read(&victim.file.path).unwrap();
        bytes[byte] ^= 1u8 << bit;
        fs::write(&victim.file.path, &bytes).unwrap();

        let error = Segments::open(dir.path(), SMALL_FILES).unwrap_err().to_string();
        let offset = victim.offsets.iter().rfind(|&&start| start as usize <= byte).unwrap_or(&0);
        let expected = format!("{} is damaged at offset {offset}:", victim.file.path.display());
        prop_assert!(error.starts_with(&expected), "{}", error);
        prop_assert_eq!(fs::read(&victim.file.path).unwrap(), bytes);
    }
}

#[test]
fn a_missing_file_is_refused_in_the_middle_and_at_the_end() {
    for victim in [1, 2] {
        let dir = tempdir().unwrap();
        write_synced(dir.path(), SMALL_FILES, &vec![vec![vec![7; 400]]; 3]);
        fs::remove_file(&file::list(dir.path()).unwrap()[victim]).unwrap();
        let error = Segments::open(dir.path(), SMALL_FILES).unwrap_err();
        assert!(error.to_string().contains("missing"), "{error}");
    }
}

#[test]
fn a_file_cut_short_anywhere_keeps_its_whole_records() {
    let dir = tempdir().unwrap();
    let path = write_synced(dir.path(), ONE_FILE, &[vec![vec![7; 4]; 2]]).file.path.clone();
    let whole = fs::read(&path).unwrap();
    for length in 0..50 {
        fs::write(&path, &whole[..format::FILE_HEADER_BYTES as usize + length]).unwrap();
        assert_eq!(Segments::open(dir.path(), ONE_FILE).unwrap().next(), length as u64 / 20);
    }
}

#[test]
fn damage_after_opening_is_found_on_reading() {
    let dir = tempdir().unwrap();
    let segments = write_synced(dir.path(), ONE_FILE, &[vec![vec![7; 100]]]);
    segments.file.write(100, b"rot").unwrap();
    assert!(matches!(segments.reader().read(0..1, 0), Err(Error::Damaged { offset: 28, .. })));
}

#[test]
fn purging_frees_files_and_says_so_to_readers() {
    let dir = tempdir().unwrap();
    let mut segments = write_synced(dir.path(), SMALL_FILES, &vec![vec![vec![7; 400]]; 3]);
    segments.purge(2).unwrap();
    assert_eq!(file::list(dir.path()).unwrap().len(), 1);
    assert!(matches!(segments.reader().read(1..3, 0), Err(Error::Purged { first: 2 })));
}

#[test]
fn only_the_owner_can_read_the_files() {
    let parent = tempdir().unwrap();
    let dir = parent.path().join("log");
    let segments = Segments::open(&dir, ONE_FILE).unwrap();
    let mode = |path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!((mode(&dir), mode(&segments.file.path)), (0o700, 0o600));
}
