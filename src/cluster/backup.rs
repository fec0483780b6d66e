//! `forte cluster backup` and `forte cluster restore`.

use std::{fs::File, io::Write, path::Path, process::ExitCode};

use forte_api::Client;
use forte_registry::{
    raft::{self, Backup},
    segment::disk::Staged,
};
use serde_json::json;

use super::{
    admin::AdminError,
    roster::{ROSTER_FILE, Role},
    up::Up,
};
use crate::{
    context::Context,
    error::{Error, Result, say},
    server::DATA_DIR,
};

/// How many servers may die in mid-download before the command gives up.
const ATTEMPTS: usize = 3;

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
    let cluster = up.enrol()?;
    let founders = cluster.roster.founders.iter().map(|seat| (seat.id, seat.endpoint.clone()));
    let founders = founders.collect();
    for server in cluster.servers() {
        if let Role::Server(settings) = &server.role {
            let (dir, id) = (server.home.join(DATA_DIR), settings.seat.id);
            raft::restore(path, &dir, id, &founders).map_err(AdminError::from)?;
        }
    }
    Up::start(&cluster, context).await
}
