//! A rendezvous as a cluster's keys under `torchrun/v1/JOB/`: `round`, and `nodes/LEASE` for each.

use forte_api::{Client, CurrentKeys, KeyQuery, PutOptions, ReceivedEvent, WatchStart};
use forte_registry::{Entry, Json, Key, LeaseId, Seq};
use futures_util::{Stream, stream};
use serde::Deserialize;
use uuid::Uuid;

use super::round::{Meeting, Member, Round};
use crate::{error::Result, torchrun::TorchrunError};

pub struct Records<'a> {
    client: &'a Client,
    prefix: String,
    /// What the keys held when this node last heard.
    pub meeting: Meeting,
    /// That of the round's key, or 0 without one.
    revision: Seq,
    /// The revision that this node has already tried to replace.
    proposed: Option<Seq>,
}

impl<'a> Records<'a> {
    /// The records of the job that all its nodes call `name`.
    pub fn of(name: &[u8], client: &'a Client) -> Self {
        let prefix = format!("torchrun/v1/{}/", Uuid::new_v5(&Uuid::NAMESPACE_OID, name));
        Self { client, prefix, meeting: Meeting::default(), revision: Seq(0), proposed: None }
    }

    /// What the keys hold, and then each change, for [`Records::note`].
    pub async fn watch(&self) -> Result<impl Stream<Item = Result<ReceivedEvent>> + use<>> {
        let start = WatchStart { after: None, current: true };
        let events = self.client.watch(&self.everything(), start).await?;
        Ok(stream::unfold(events, |mut it| async {
            Some((it.next().await.map_err(Into::into), it))
        }))
    }

    fn everything(&self) -> KeyQuery {
        KeyQuery { prefix: self.prefix.clone(), ..KeyQuery::default() }
    }

    fn key(&self, name: &str) -> Result<Key, TorchrunError> {
        Ok(format!("{}{name}", self.prefix).parse()?)
    }

    /// Takes in a change to the keys.
    pub fn note(&mut self, event: &ReceivedEvent) -> Result<()> {
        #[derive(Deserialize)]
        struct Deleted {
            key: Key,
        }

        match event.kind() {
            "key.current" => {
                (self.meeting, self.revision) = (Meeting::default(), Seq(0));
                event.parse::<CurrentKeys>()?.entries.iter().try_for_each(|it| self.read(it))?;
            }
            "key.put" => self.read(&event.parse()?)?,
            "key.deleted" => match last_part(&event.parse::<Deleted>()?.key).parse::<LeaseId>() {
                Ok(id) => drop(self.meeting.members.remove(&id)),
                Err(_) => (self.meeting.round, self.revision) = (None, Seq(0)),
            },
            _ => {}
        }
        Ok(())
    }

    fn read(&mut self, entry: &Entry) -> Result<(), TorchrunError> {
        if last_part(&entry.key) != "round" {
            let member: Member = serde_json::from_str(entry.value.as_str())?;
            self.meeting.members.insert(member.id, member);
            return Ok(());
        }
        let round: Round = serde_json::from_str(entry.value.as_str())?;
        (self.meeting.round, self.revision) = (Some(round), entry.revision);
        Ok(())
    }

    /// Writes a node's record, which goes when its lease does.
    pub async fn publish(&self, member: &Member) -> Result<()> {
        let record = Json::of(member).map_err(TorchrunError::Record)?;
        let options = PutOptions { lease: Some(member.id), ..PutOptions::default() };
        self.client
            .put_with(&self.key(&format!("nodes/{}", member.id))?, &record, &options)
            .await?;
        Ok(())
    }

    /// Writes the round, unless another node has been quicker.
    pub async fn propose(&mut self, round: &Round) -> Result<()> {
        if self.proposed.replace(self.revision) == Some(self.revision) {
            return Ok(());
        }
        let record = Json::of(round).map_err(TorchrunError::Record)?;
        let options = PutOptions { if_revision: Some(self.revision), ..PutOptions::default() };
        match self.client.put_with(&self.key("round")?, &record, &options).await {
            Err(error) if error.code() != Some("condition-failed") => Err(error.into()),
            _ => Ok(()),
        }
    }

    /// Removes this node's record and, if that was the last, the round.
    pub async fn leave(&self, id: LeaseId) -> Result<()> {
        self.client.revoke_lease(id).await?;
        let left = self.client.keys(&self.everything(), &Default::default()).await?.entries;
        if let [only] = &left[..]
            && last_part(&only.key) == "round"
        {
            self.client.delete(&only.key, Some(only.revision)).await?;
        }
        Ok(())
    }
}

fn last_part(key: &Key) -> &str {
    key.as_str().rsplit('/').next().unwrap_or_default()
}
