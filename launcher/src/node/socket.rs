//! Reaching and leaving the Unix sockets between an agent, its nursery and its shepherds.

use std::{
    fs::File,
    io,
    net::Shutdown,
    os::{fd::AsRawFd, unix::net::UnixStream},
    path::{Path, PathBuf},
};

/// The longest path that fits in a socket address.
const LONGEST_PATH: usize = 107;

/// Calls `using` with a path to the socket at `path` that is short enough for a socket address.
pub(super) fn at<T>(path: &Path, using: impl FnOnce(PathBuf) -> io::Result<T>) -> io::Result<T> {
    if path.as_os_str().len() <= LONGEST_PATH {
        return using(path.into());
    }
    let directory = File::open(path.parent().unwrap_or(path))?;
    let short = PathBuf::from(format!("/proc/self/fd/{}", directory.as_raw_fd()));
    if !short.exists() {
        return Err(io::Error::other(format!(
            "without /proc, {} is too long for a socket; mount /proc or choose a shorter directory",
            path.display()
        )));
    }
    using(short.join(path.file_name().unwrap_or_default()))
}

/// Says that nothing more will come, and waits until the other end has closed too.
pub(super) async fn hang_up(socket: UnixStream) -> io::Result<()> {
    socket.shutdown(Shutdown::Write)?;
    socket.set_nonblocking(true)?;
    let mut socket = tokio::net::UnixStream::from_std(socket)?;
    tokio::io::copy(&mut socket, &mut tokio::io::sink()).await.map(drop)
}
