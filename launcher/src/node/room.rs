//! How much of a node's disk its jobs' output may take.
//!
//! Output may take a share of what would be free without it. That is the same as leaving a certain
//! amount free, and the amount does not change as output is written or deleted. So the agent works
//! it out now and then, and each shepherd holds it against the disk by itself, even with no agent.

use std::{fmt, io, path::Path, str::FromStr};

use serde::{Deserialize, Serialize};

/// Output never takes the last of a disk, which a server there may need: this much, or an eighth
/// of a small disk.
const RESERVE_BYTES: u64 = 64 << 20;

/// A run that keeps much output asks for at least this much room at a time.
pub(super) const WORTHWHILE_BYTES: u64 = 1 << 20;

/// The bounds of one file of a spool. Received output is deleted a file at a time.
const FILE_BYTES: (u64, u64) = (1 << 20, 64 << 20);

/// The share of a disk's free space that output may take.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "f64")]
pub struct OutputShare(f64);

/// A share that is out of range, or no percentage.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("expected a percentage above 0% and up to 90%, such as 25%")]
pub struct InvalidShare;

impl Default for OutputShare {
    fn default() -> Self {
        Self(50.0)
    }
}

impl TryFrom<f64> for OutputShare {
    type Error = InvalidShare;

    fn try_from(percent: f64) -> Result<Self, InvalidShare> {
        if percent > 0.0 && percent <= 90.0 { Ok(Self(percent)) } else { Err(InvalidShare) }
    }
}

impl FromStr for OutputShare {
    type Err = InvalidShare;

    /// The sign is required, since `0.5` could mean half or half a percent.
    fn from_str(text: &str) -> Result<Self, InvalidShare> {
        let percent = text.strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
        percent.ok_or(InvalidShare)?.try_into()
    }
}

impl fmt::Display for OutputShare {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

/// A filesystem, in bytes.
#[derive(Clone, Copy, Debug)]
pub(super) struct Disk {
    pub free: u64,
    pub size: u64,
}

impl Disk {
    pub fn of(path: &Path) -> io::Result<Self> {
        let stat = rustix::fs::statvfs(path)?;
        // Some filesystems count nothing. There, only a failed write shows that room has run out.
        if stat.f_blocks == 0 {
            return Ok(Self { free: u64::MAX / 4, size: u64::MAX / 4 });
        }
        let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
        Ok(Self { free: bytes(stat.f_bavail), size: bytes(stat.f_blocks) })
    }
}

/// What a shepherd must know to stay within the node's bound.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Room {
    pub share: OutputShare,
    /// Write nothing that leaves less than this free.
    pub keep_free: u64,
    /// Start a new file at this size.
    pub file_bytes: u64,
}

impl Room {
    /// The room on `disk`, where output already takes `used` bytes.
    pub fn new(share: OutputShare, disk: Disk, used: u64) -> Self {
        let without_output = disk.free.saturating_add(used);
        let bound = (without_output as f64 * share.0 / 100.0) as u64;
        let reserve = RESERVE_BYTES.min(disk.size / 8);
        Self {
            share,
            keep_free: without_output.saturating_sub(bound).max(reserve),
            file_bytes: (bound / 16).clamp(FILE_BYTES.0, FILE_BYTES.1),
        }
    }

    /// What must stay free after a write by a run that keeps `kept` bytes. A large run stops a
    /// little before the bound, so that it does not hold back the small ones beside it.
    pub fn keep_free_for(self, kept: u64) -> u64 {
        self.keep_free.saturating_add(kept / 16)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: u64 = 1 << 30;

    fn keep_free(share: &str, free: u64, used: u64) -> u64 {
        Room::new(share.parse().unwrap(), Disk { free, size: 200 * GIB }, used).keep_free
    }

    #[test]
    fn writing_output_does_not_move_the_bound() {
        assert_eq!(keep_free("50%", 80 * GIB, 0), 40 * GIB);
        assert_eq!(keep_free("50%", 50 * GIB, 30 * GIB), 40 * GIB);
        assert_eq!(keep_free("25%", 50 * GIB, 30 * GIB), 60 * GIB);
    }

    #[test]
    fn the_last_of_a_disk_is_left_to_the_servers() {
        assert_eq!(keep_free("90%", 100 << 20, 0), RESERVE_BYTES);
    }

    #[test]
    fn a_share_is_a_percentage_that_leaves_some_room() {
        assert_eq!("0.5%".parse(), Ok(OutputShare(0.5)));
        for text in ["0.5", "50", "0%", "100%", "-1%", "NaN%", "%"] {
            assert_eq!(text.parse::<OutputShare>(), Err(InvalidShare), "{text}");
        }
    }
}
