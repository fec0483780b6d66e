//! What both stores are made to do, written once.

use std::time::{Duration, Instant};

use bytes::Bytes;
use forte_api::{Client, Events, KeyQuery, WatchStart, client::Call};
use forte_registry::{Json, Operation, Txn};
use futures_util::{future::try_join_all, try_join};

use crate::{
    etcd::{EtcdClient, EtcdWatch},
    harness::{Result, median},
};

const VALUE_BYTES: usize = 256;
/// How many different keys puts and gets go to.
const KEYS: usize = 10_000;
const KEYS_PER_TRANSACTION: usize = 100;

/// A client of a replicated store, and the value that it writes.
pub trait Store {
    type Watch;

    async fn put(&self, key: &str) -> Result<()>;
    async fn put_all(&self, keys: &[String]) -> Result<()>;
    /// Returns the length of the value.
    async fn get(&self, key: &str) -> Result<usize>;
    async fn watch(&self, directory: &str) -> Result<Self::Watch>;
    /// Waits for changes, and says how many it took.
    async fn changes(watch: &mut Self::Watch) -> Result<usize>;
}

pub struct OfForte(pub Client, Json);
pub struct OfEtcd(EtcdClient, Bytes);

fn value() -> String {
    format!("\"{}\"", "v".repeat(VALUE_BYTES - 2))
}

impl OfForte {
    pub fn new(client: Client) -> Result<Self> {
        Ok(Self(client, value().parse()?))
    }

    /// Puts as a client that does not batch them would.
    pub async fn put_over_plain_http(&self, count: usize, clients: usize) -> Result<Duration> {
        let put = async |n: usize| {
            let call = Call::put(format!("/v1/kv/{}", key(n % KEYS))).bytes(value());
            Ok(self.0.fetch(call).await.map(drop)?)
        };
        share(count, clients, put).await
    }
}

impl OfEtcd {
    pub fn new(client: EtcdClient) -> Self {
        Self(client, value().into())
    }
}

impl Store for OfForte {
    type Watch = Events;

    async fn put(&self, key: &str) -> Result<()> {
        self.0.put(&key.parse()?, &self.1).await?;
        Ok(())
    }

    async fn put_all(&self, keys: &[String]) -> Result<()> {
        let puts = keys.iter().map(|key| Ok(Operation::put(key.parse()?, self.1.clone())));
        self.0
            .transact(&Txn { operations: puts.collect::<Result<_>>()?, ..Txn::default() })
            .await?;
        Ok(())
    }

    async fn get(&self, key: &str) -> Result<usize> {
        Ok(self.0.get(&key.parse()?).await?.value.as_str().len())
    }

    async fn watch(&self, directory: &str) -> Result<Events> {
        let query = KeyQuery { prefix: format!("{directory}/"), ..KeyQuery::default() };
        Ok(self.0.watch(&query, WatchStart::default()).await?)
    }

    async fn changes(watch: &mut Events) -> Result<usize> {
        watch.next().await?;
        Ok(1)
    }
}

impl Store for OfEtcd {
    type Watch = EtcdWatch;

    async fn put(&self, key: &str) -> Result<()> {
        self.0.put(key, &self.1).await
    }

    async fn put_all(&self, keys: &[String]) -> Result<()> {
        self.0.put_all(keys, &self.1).await
    }

    async fn get(&self, key: &str) -> Result<usize> {
        Ok(self.0.get(key).await?.len())
    }

    async fn watch(&self, directory: &str) -> Result<EtcdWatch> {
        self.0.watch(directory).await
    }

    async fn changes(watch: &mut EtcdWatch) -> Result<usize> {
        watch.next().await
    }
}

/// One thing to time.
#[derive(Clone, Copy)]
pub enum Workload {
    Puts {
        count: usize,
        clients: usize,
    },
    Gets {
        count: usize,
        clients: usize,
    },
    /// The median time from the start of a put to its arrival at one subscriber.
    Delay {
        count: usize,
    },
    /// The time until every subscriber has every put.
    Deliveries {
        count: usize,
        clients: usize,
        subscribers: usize,
    },
}

impl Workload {
    pub async fn run<S: Store>(self, store: &S) -> Result<Duration> {
        let put = async |n: usize| store.put(&key(n % KEYS)).await;
        match self {
            Self::Puts { count, clients } => share(count, clients, put).await,
            Self::Gets { count, clients } => {
                let get = async |n: usize| match store.get(&key(n % KEYS)).await? {
                    VALUE_BYTES => Ok(()),
                    length => Err(format!("read a value of {length} bytes").into()),
                };
                fill(store, KEYS).await?;
                share(count, clients, get).await
            }
            Self::Delay { count } => {
                let (mut watch, mut delays) = (store.watch("bench").await?, Vec::new());
                for n in 0..count {
                    let start = Instant::now();
                    let seen = async { S::changes(&mut watch).await.map(|_| start.elapsed()) };
                    delays.push(try_join!(put(n), seen)?.1);
                }
                Ok(median(&mut delays).unwrap_or_default())
            }
            Self::Deliveries { count, clients, subscribers } => {
                let mut watches = Vec::new();
                for _ in 0..subscribers {
                    watches.push(store.watch("bench").await?);
                }
                let start = Instant::now();
                let all =
                    watches.iter_mut().map(async |watch| see::<S>(watch, &mut 0, count).await);
                try_join!(share(count, clients, put), try_join_all(all))?;
                Ok(start.elapsed())
            }
        }
    }
}

/// Writes `count` different keys, and says how long that took.
pub async fn fill(store: &impl Store, count: usize) -> Result<Duration> {
    let keys =
        |batch| (0..KEYS_PER_TRANSACTION).map(move |n| key(batch * KEYS_PER_TRANSACTION + n));
    let put_all = async |batch| store.put_all(&Vec::from_iter(keys(batch))).await;
    share(count / KEYS_PER_TRANSACTION, 8, put_all).await
}

/// Barriers made of keys: in each round, everyone puts a key and waits to see everyone's.
pub async fn barriers<S: Store>(store: &S, participants: usize, rounds: usize) -> Result<Duration> {
    let mut watches = try_join_all((0..participants).map(|_| store.watch("barrier"))).await?;
    let start = Instant::now();
    let take_part = async |(rank, watch): (usize, &mut S::Watch)| -> Result<()> {
        let mut seen = 0;
        for round in 1..=rounds {
            store.put(&format!("barrier/{rank}")).await?;
            see::<S>(watch, &mut seen, round * participants).await?;
        }
        Ok(())
    };
    try_join_all(watches.iter_mut().enumerate().map(take_part)).await?;
    Ok(start.elapsed())
}

async fn see<S: Store>(watch: &mut S::Watch, seen: &mut usize, wanted: usize) -> Result<()> {
    while *seen < wanted {
        *seen += S::changes(watch).await?;
    }
    Ok(())
}

/// Shares `count` steps among clients that each take one at a time, and says how long they took.
pub async fn share(
    count: usize,
    clients: usize,
    step: impl AsyncFn(usize) -> Result<()>,
) -> Result<Duration> {
    let start = Instant::now();
    let client = async |first| -> Result<()> {
        for n in (first..count).step_by(clients) {
            step(n).await?;
        }
        Ok(())
    };
    try_join_all((0..clients).map(client)).await?;
    Ok(start.elapsed())
}

fn key(number: usize) -> String {
    format!("bench/key{number:07}")
}
