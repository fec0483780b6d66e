//! The bytes of a segment file, as docs/storage.md describes them. No I/O happens here.
//!
//! A crash can persist any subset of the sectors written since the last sync, so good records may
//! follow a bad one in a harmless tail. To tell that from damage, every header states how much of
//! the file had been synced when it was written: a bad record is damage if any header vouches for it.

const MAGIC: &[u8; 8] = b"FORTESEG";
const VERSION: u32 = 1;

/// Magic, version, salt, the first record's number, and a checksum.
pub const FILE_HEADER_BYTES: u32 = 28;

/// Length, payload checksum, synced offset, and a checksum of those.
pub const HEADER_BYTES: u32 = 16;

/// Keeps offsets, and any sum of one with a header, within a `u32`.
const MAX_FILE_BYTES: u32 = 1 << 31;

/// A header with no record, which ends a file's records. It stands where a length would.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Mark {
    /// Vouches for the latest records until the next one overwrites it.
    Synced = u32::MAX,
    /// There is a later file, so its loss is noticed.
    Continued = u32::MAX - 1,
}

pub enum BadFileHeader {
    Damaged,
    Version(u32),
}

pub fn file_header(salt: u32, first: u64) -> Vec<u8> {
    let fields = [MAGIC, &VERSION.to_le_bytes()[..], &salt.to_le_bytes(), &first.to_le_bytes()];
    let mut header = fields.concat();
    header.extend(crc32fast::hash(&header).to_le_bytes());
    header
}

/// The file's salt and the number of its first record.
pub fn parse_file_header(file: &[u8]) -> Result<(u32, u64), BadFileHeader> {
    let [_, _, version, salt, low, high, checksum] = words(file).ok_or(BadFileHeader::Damaged)?;
    if !file.starts_with(MAGIC) || checksum != crc32fast::hash(&file[..24]) {
        return Err(BadFileHeader::Damaged);
    }
    if version != VERSION {
        return Err(BadFileHeader::Version(version));
    }
    Ok((salt, u64::from(high) << 32 | u64::from(low)))
}

struct Header {
    length: u32,
    payload_checksum: u32,
    synced: u32,
}

impl Header {
    /// Covers the file's random salt and the header's offset, so neither a user's data nor a stale
    /// block passes for a header.
    fn checksum(&self, salt: u32, offset: u32) -> u32 {
        let words = [salt, offset, self.length, self.payload_checksum, self.synced];
        crc32fast::hash(words.map(u32::to_le_bytes).as_flattened())
    }

    fn put(&self, out: &mut Vec<u8>, salt: u32, offset: u32) {
        let words = [self.length, self.payload_checksum, self.synced, self.checksum(salt, offset)];
        out.extend_from_slice(words.map(u32::to_le_bytes).as_flattened());
    }

    fn parse(bytes: &[u8], salt: u32, offset: u32) -> Option<Self> {
        let [length, payload_checksum, synced, checksum] = words(bytes)?;
        let header = Self { length, payload_checksum, synced };
        let plausible = (FILE_HEADER_BYTES..=offset).contains(&synced);
        (plausible && header.checksum(salt, offset) == checksum).then_some(header)
    }
}

fn words<const N: usize>(bytes: &[u8]) -> Option<[u32; N]> {
    Some(bytes.as_chunks().0.first_chunk()?.map(u32::from_le_bytes))
}

/// Encodes a record that will lie at `offset`. Returns where it ends, unless that is too far.
pub fn put_record(
    out: &mut Vec<u8>,
    salt: u32,
    offset: u32,
    synced: u32,
    payload: &[u8],
) -> Option<u32> {
    let length = u32::try_from(payload.len()).ok()?;
    let end = (offset + HEADER_BYTES).checked_add(length).filter(|&end| end < MAX_FILE_BYTES)?;
    Header { length, payload_checksum: crc32fast::hash(payload), synced }.put(out, salt, offset);
    out.extend_from_slice(payload);
    Some(end)
}

pub fn mark(salt: u32, offset: u32, mark: Mark) -> Vec<u8> {
    let mut out = Vec::new();
    Header { length: mark as u32, payload_checksum: 0, synced: offset }.put(&mut out, salt, offset);
    out
}

/// The payload of the intact record at the start of `bytes`, which lie at `offset`.
pub fn parse_record(bytes: &[u8], salt: u32, offset: u32) -> Option<&[u8]> {
    let header = Header::parse(bytes, salt, offset)?;
    let payload = bytes[HEADER_BYTES as usize..].get(..header.length as usize)?;
    (crc32fast::hash(payload) == header.payload_checksum).then_some(payload)
}

/// What follows a file's intact records.
#[derive(PartialEq, Eq)]
pub enum Tail {
    /// At most a [`Mark::Synced`], and zeros.
    Clean,
    /// A [`Mark::Continued`].
    Continued,
    /// Parts of records that were never synced.
    Torn,
    /// A bad record that had been synced.
    Damaged,
}

/// Where each intact record starts and the last one ends, and what follows them.
pub fn scan(file: &[u8], salt: u32) -> (Vec<u32>, Tail) {
    let file = &file[..file.len().min(MAX_FILE_BYTES as usize)];
    let mut end = FILE_HEADER_BYTES;
    let mut offsets = vec![end];
    while let Some(payload) = parse_record(&file[end as usize..], salt, end) {
        end += HEADER_BYTES + payload.len() as u32;
        offsets.push(end);
    }

    let header_at = |offset| Header::parse(&file[offset as usize..], salt, offset);
    let marked = |mark: Mark| header_at(end).is_some_and(|header| header.length == mark as u32);
    if marked(Mark::Continued) {
        return (offsets, Tail::Continued);
    }
    let rest = if marked(Mark::Synced) { end + HEADER_BYTES } else { end };
    let written = rest..rest + before_zeros(&file[rest as usize..]) as u32;
    let tail = if written.is_empty() {
        Tail::Clean
    } else if written.filter_map(header_at).any(|header| header.synced > end) {
        Tail::Damaged
    } else {
        Tail::Torn
    };
    (offsets, tail)
}

/// A length that leaves out only zeros, and is 0 if there is nothing else.
fn before_zeros(bytes: &[u8]) -> usize {
    const PAGE: usize = 4096;
    let last = bytes.chunks(PAGE).rposition(|page| page != &[0; PAGE][..page.len()]);
    last.map_or(0, |page| bytes.len().min((page + 1) * PAGE))
}
