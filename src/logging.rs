//! A server's or agent's diagnostics: JSON lines in two files of bounded size.

use std::{
    fs::{self, File},
    io::{self, Write},
    os::unix::fs::OpenOptionsExt,
    path::PathBuf,
    sync::Mutex,
};

use tracing::Level;
use tracing_subscriber::{filter::Targets, layer::SubscriberExt, util::SubscriberInitExt};

use crate::error::{Error, Result};

/// The size at which `log` becomes `log.1`.
const FILE_BYTES: u64 = 8 << 20;

/// Sends this process's diagnostics to `path`. `FORTE_LOG` filters them, as in `forte=debug`.
pub fn start(path: PathBuf) -> Result<()> {
    let filter = match std::env::var("FORTE_LOG") {
        Ok(text) => text.parse().map_err(Error::LogFilter)?,
        // The second tells of a follower that has lost entries.
        Err(_) => Targets::new()
            .with_targets([("forte", Level::INFO), ("openraft::progress", Level::WARN)]),
    };
    let file = Rotating::open(path.clone(), FILE_BYTES);
    let file = file.map_err(Error::io(format!("open {}", path.display())))?;
    let lines = tracing_subscriber::fmt::layer().json().flatten_event(true);
    // Complaints about a full disk would only fill the next one.
    let lines = lines.log_internal_errors(false).with_writer(Mutex::new(file));
    tracing_subscriber::registry().with(filter).with(lines).init();
    Ok(())
}

/// A file that is renamed, over the one before it, whenever it is full. Each write stays whole.
struct Rotating {
    path: PathBuf,
    file: File,
    size: u64,
    limit: u64,
}

impl Rotating {
    fn open(path: PathBuf, limit: u64) -> io::Result<Self> {
        let file = File::options().append(true).create(true).mode(0o600).open(&path)?;
        Ok(Self { size: file.metadata()?.len(), path, file, limit })
    }
}

impl Write for Rotating {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        if self.size + line.len() as u64 > self.limit {
            match fs::rename(&self.path, self.path.with_added_extension("1")) {
                Err(error) if error.kind() != io::ErrorKind::NotFound => return Err(error),
                _ => *self = Self::open(self.path.clone(), self.limit)?,
            }
        }
        self.size += line.len() as u64;
        self.file.write_all(line).map(|()| line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_lines_are_kept_within_the_bound_across_restarts() {
        let dir = tempfile::tempdir().unwrap();
        let path = dir.path().join("log");
        for line in 0..25 {
            let mut log = Rotating::open(path.clone(), 12).unwrap();
            log.write_all(format!("{line:03}\n").as_bytes()).unwrap();
        }
        assert_eq!(fs::read_to_string(dir.path().join("log.1")).unwrap(), "021\n022\n023\n");
        assert_eq!(fs::read_to_string(&path).unwrap(), "024\n");
        assert_eq!(fs::read_dir(&dir).unwrap().count(), 2);
    }
}
