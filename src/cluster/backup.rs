//! `forte cluster backup` and `forte cluster restore`.

use std::{fs::File, io::Write, path::Path, process::ExitCode};

use forte_api::Client;
use forte_registry::{Staged, raft::Backup};
use futures_util::TryStreamExt;
use serde_json::json;
use tokio_util::io::ReaderStream;

use super::{admin::AdminError, roster::ROSTER_FILE, steward::Duty, up::Up};
use crate::{
    context::Context,
    error::{Error, Result, say},
};

/// How many servers may die in mid-download before the command gives up.
const ATTEMPTS: usize = 3;
/// How much of a backup is sent to the servers' hosts at a time.
const PIECE_BYTES: usize = 2 << 20;

/// The file appears only once it is whole, checked and synced.
pub async fn save(context: &Context, path: &Path) -> Result<ExitCode> {
    if path.symlink_metadata().is_ok() {
        return Err(AdminError::Exists(path.to_owned()).into());
    }
    let client = context.client()?;
    let mut attempts = 1..ATTEMPTS;
    let (staged, bytes) = loop {
        match download(&client, path).await {
            Err(Error::Client(error)) if error.is_transient() && attempts.next().is_some() => {}
            outcome => break outcome?,
        }
    };
    Backup::verify(staged.file(), path).map_err(Error::io("check the backup"))?;
    staged.publish().map_err(Error::io("write the backup"))?;
    if !context.json {
        say(format!("wrote {bytes} bytes to {}; they include secrets", path.display()));
    }
    context.acknowledge(&json!({"file": path.to_string_lossy(), "bytes": bytes}))?;
    Ok(ExitCode::SUCCESS)
}

async fn download(client: &Client, path: &Path) -> Result<(Staged, usize)> {
    let staged = Staged::new(path).map_err(Error::io("write the backup"))?;
    let (mut download, mut bytes) = (client.backup().await?, 0);
    while let Some(chunk) = download.chunk().await? {
        staged.file().write_all(&chunk).map_err(Error::io("write the backup"))?;
        bytes += chunk.len();
    }
    Ok((staged, bytes))
}

/// The roster is written last, so an interrupted restore leaves nothing that could be started.
pub async fn restore(context: &Context, path: &Path, up: &Up) -> Result<ExitCode> {
    let checked = File::open(path).and_then(|file| Backup::verify(&file, path));
    checked.map_err(AdminError::BadBackup)?;
    if up.dir.join(ROSTER_FILE).exists() {
        return Err(AdminError::Occupied(up.dir.clone()).into());
    }
    let (cluster, mut crew) = up.enrol().await?;
    let failed = || Error::io(format!("read {}", path.display()));
    let file = File::open(path).map_err(failed())?;
    let mut pieces = ReaderStream::with_capacity(tokio::fs::File::from_std(file), PIECE_BYTES);
    while let Some(piece) = pieces.try_next().await.map_err(failed())? {
        crew.ask(&cluster, Duty::Receive(piece)).await?;
    }
    crew.ask(&cluster, Duty::Restore).await?;
    Up::start(&cluster, crew, context).await
}
