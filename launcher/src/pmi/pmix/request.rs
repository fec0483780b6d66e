//! The requests of a PMIx client.

use bytes::Bytes;

use super::codec::{Encoding, Info, Malformed, Proc, Reader, Result, Value};

#[derive(Clone, Debug, PartialEq)]
pub(super) enum Request {
    JobInfo,
    Abort {
        status: i32,
        message: Bytes,
    },
    /// All that the rank has put so far, for ranks on its node and for others, left encoded.
    Commit {
        near: Option<Bytes>,
        far: Option<Bytes>,
    },
    Fence(Vec<Proc>),
    Get(Proc, Infos),
    Finalize,
    Publish(Infos),
    Lookup(Vec<Bytes>, Infos),
    Unpublish(Vec<Bytes>),
    Spawn(Infos, Vec<App>),
    Connect(Vec<Proc>),
    Disconnect(Vec<Proc>),
    RegisterEvents,
    DeregisterEvents,
    /// The keys of every query.
    Query(Vec<Bytes>),
    JobControl(Infos),
    ConstructGroup(Bytes, Vec<Proc>, Infos),
    DestructGroup(Bytes, Vec<Proc>),
    Unsupported,
}

/// One program of a spawn.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct App {
    pub command: Bytes,
    pub argv: Vec<Bytes>,
    pub env: Vec<Bytes>,
    pub cwd: Bytes,
    pub procs: u32,
    pub infos: Infos,
}

/// A request's options.
#[derive(Clone, Debug, PartialEq)]
pub(super) struct Infos(pub Vec<Info>);

impl Infos {
    pub fn get(&self, key: &str) -> Option<&Value> {
        self.0.iter().find(|info| info.key == key).map(|info| &info.value)
    }

    pub fn is_set(&self, key: &str) -> bool {
        self.get(key).is_some_and(|value| *value != Value::Bool(false))
    }

    pub fn number(&self, key: &str) -> Option<u64> {
        self.get(key)?.number()
    }
}

impl Request {
    pub fn parse(body: Bytes, encoding: Encoding) -> Result<Self> {
        let reader = &mut Reader::new(body, encoding);
        let procs = |reader: &mut Reader| reader.list(Reader::proc);
        let infos = |reader: &mut Reader| reader.list(Reader::info).map(Infos);
        let text = |reader: &mut Reader| reader.one(Reader::text);
        Ok(match reader.one(Reader::byte)? {
            0 => Self::JobInfo,
            1 => {
                let status = reader.one(|reader| reader.signed(4))? as i32;
                Self::Abort { status, message: text(reader)? }
            }
            2 => commit(reader)?,
            3 => Self::Fence(procs(reader)?),
            4 => {
                let proc = Proc { namespace: text(reader)?, rank: reader.one(Reader::u32)? };
                Self::Get(proc, infos(reader)?)
            }
            5 => Self::Finalize,
            6 => {
                let _user = reader.one(Reader::u32)?;
                Self::Publish(infos(reader)?)
            }
            7 => Self::Lookup(names(reader)?, infos(reader)?),
            8 => Self::Unpublish(names(reader)?),
            9 => Self::Spawn(infos(reader)?, reader.list(app)?),
            10 => Self::Connect(procs(reader)?),
            11 => Self::Disconnect(procs(reader)?),
            13 => Self::RegisterEvents,
            14 => Self::DeregisterEvents,
            15 => Self::Query(reader.list(query)?.concat()),
            18 => {
                let _targets = procs(reader)?;
                Self::JobControl(infos(reader)?)
            }
            24 => Self::ConstructGroup(text(reader)?, procs(reader)?, infos(reader)?),
            28 => Self::DestructGroup(text(reader)?, procs(reader)?),
            _ => Self::Unsupported,
        })
    }
}

fn commit(reader: &mut Reader) -> Result<Request> {
    const LOCAL: u8 = 1;
    let (mut near, mut far) = (None, None);
    while !reader.is_empty() {
        let scope = if reader.one(Reader::byte)? == LOCAL { &mut near } else { &mut far };
        let (_buffer_type, entries) = (reader.one(Reader::byte)?, reader.binary()?);
        *scope = Some(entries);
    }
    Ok(Request::Commit { near, far })
}

fn names(reader: &mut Reader) -> Result<Vec<Bytes>> {
    let (_user, count) = (reader.one(Reader::u32)?, reader.one(Reader::size)?);
    reader.repeat(count, |reader| reader.one(Reader::text))
}

fn texts(reader: &mut Reader, count: i64) -> Result<Vec<Bytes>> {
    reader.repeat(count.try_into().or(Err(Malformed))?, Reader::text)
}

fn inner_infos(reader: &mut Reader) -> Result<Infos> {
    let count = reader.size()?;
    reader.repeat(count, Reader::info).map(Infos)
}

fn app(reader: &mut Reader) -> Result<App> {
    Ok(App {
        command: reader.text()?,
        argv: reader.int().and_then(|count| texts(reader, count))?,
        env: reader.signed(4).and_then(|count| texts(reader, count))?,
        cwd: reader.text()?,
        procs: reader.int()?.try_into().or(Err(Malformed))?,
        infos: inner_infos(reader)?,
    })
}

fn query(reader: &mut Reader) -> Result<Vec<Bytes>> {
    let keys = reader.signed(4).and_then(|count| texts(reader, count))?;
    let _qualifiers = inner_infos(reader)?;
    Ok(keys)
}
