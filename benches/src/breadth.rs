//! Every feature that has no peer, at a usual size and at ten times that, so that one which grows
//! faster than its input stands out.

use std::{fs, time::Duration};

use forte_api::{Arrive, Client, KeyQuery, NamePaging};
use forte_registry::{Operation, TriggerSpec, Txn, When};
use forte_statemachine::{GateName, JobId, Rank};
use tempfile::TempDir;
use tokio::runtime::Runtime;

use crate::{
    harness::{Bench, Cluster, Result, access, command, heading, median, milliseconds, row},
    registry::share,
};

/// The sizes at a scale of 1.
const KEYS: usize = 10_000;
const TRIGGERS: usize = 1000;
const RANKS: usize = 10_000;
const ARRIVALS: usize = 3200;
const BYTES: usize = 10 << 20;
const VARIABLES: usize = 1000;

const GATE_RANKS: usize = 32;

/// What is timed, as a script. Job 1 has passed gates, job 2 is mapped, and job 3 has written.
const SCRIPTS: &[(&str, &str)] = &[
    ("List 10,000 keys, command", "forte kv list app/"),
    ("A page of them, HTTP", "get 'kv?prefix=app/&limit=1000'"),
    ("The hundredth of them with a token, command", "forte kv list app/ --token t7"),
    ("Those with a value, command", "forte kv list app/ --where =7"),
    ("List 1,000 triggers, command", "forte trigger list"),
    ("A job after 3,200 arrivals at a gate, `?at=`", "get 'jobs/1?at=999999999'"),
    ("Its events, command", "forte events --job 1 --after 0 --count $((3200 * SCALE))"),
    ("Its timeline, dashboard", "get jobs/1/timeline"),
    ("Its trace, HTTP", "get jobs/1/trace"),
    ("List 10,000 ranks, command", "forte procs 2"),
    ("Their grid, dashboard", "get jobs/2/nodes"),
    ("Read 10 MB of output, command", "forte logs 3"),
    ("10 MB of input", "forte run -n 1 wc -c <data"),
    ("10 MB of input, standalone", "FORTE_CLUSTER= forte run -n 1 wc -c <data"),
    ("Preload 10 MB", "date +%N >>data; forte run -n 1 --preload-files data true"),
    ("1,000 variables of 100 bytes", "set -a; . ./variables; forte run -n 4 true"),
    ("Back all of that up", "rm -f backup; forte cluster backup backup"),
    ("Rebuild a server from its peers", "forte cluster repair $(follower)"),
];

const PRELUDE: &str = r#"
forte() { "$FORTE" "$@"; }
get() { curl -fsS --noproxy '*' -H "Authorization: Bearer $TOKEN" "$ENDPOINT/v1/$1"; }
follower() { forte cluster status | awk '/follower/ { print $1; exit }'; }
"#;

type Row = (&'static str, Duration);

pub fn compare(bench: &Bench) -> Result<()> {
    let [usual, large] = [Site::new(bench, 1)?.measure()?, Site::new(bench, 10)?.measure()?];
    heading("Each feature at two sizes", &["", "This size", "Ten times that", "Growth"]);
    for ((case, usual), (_, large)) in usual.into_iter().zip(large) {
        let growth = format!("{:.1}x", large.div_duration_f64(usual));
        row([case.into(), milliseconds(usual), milliseconds(large), growth]);
    }
    Ok(())
}

struct Site<'a> {
    bench: &'a Bench,
    scale: usize,
    cluster: Cluster<'a>,
    client: Client,
    files: TempDir,
    runtime: Runtime,
}

impl<'a> Site<'a> {
    fn new(bench: &'a Bench, scale: usize) -> Result<Self> {
        let cluster = bench.cluster(&format!("--nodes 4 --slots {}", RANKS * scale))?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let (client, files) = (cluster.client()?, tempfile::tempdir()?);
        let line = "x".repeat(99) + "\n";
        fs::write(files.path().join("data"), line.repeat(BYTES * scale / line.len()))?;
        let variables = (0..VARIABLES * scale).map(|number| format!("V{number}={line}"));
        fs::write(files.path().join("variables"), variables.collect::<String>())?;
        Ok(Self { bench, scale, cluster, client, files, runtime })
    }

    fn measure(&self) -> Result<Vec<Row>> {
        self.shell(&format!("forte run --detach -n {GATE_RANKS} sleep 600"))?;
        let mut rows = self.runtime.block_on(self.through_the_client())?;
        self.shell(&format!(
            "forte cancel 1; forte run --detach --hold mapped -n {} true
             forte run -n 4 --map-by node head -c {} data",
            RANKS * self.scale,
            BYTES * self.scale / 4
        ))?;
        for (case, script) in SCRIPTS {
            let runs: Result<Vec<_>> = (0..3).map(|_| self.shell(script)).collect();
            let mut runs = runs.map_err(|error| format!("{case}: {error}"))?;
            rows.push((case, median(&mut runs).unwrap_or_default()));
        }
        let up = format!("forte cluster up other --nodes {}", 5 * self.scale);
        rows.push(("`cluster up` with 5 nodes", self.shell(&up)?));
        rows.push(("`cluster down`", self.shell("forte cluster down other")?));
        Ok(rows)
    }

    /// Stores what the scripts read, and times that too.
    async fn through_the_client(&self) -> Result<Vec<Row>> {
        let Self { client, scale, .. } = self;
        let put = async |number: usize| {
            let (key, tokens) = (format!("app/{number}").parse()?, [format!("t{}", number % 100)]);
            let (value, tokens) = (((number % 100) as i64).into(), tokens.into());
            client.transact(&Txn::from(Operation::Put { key, value, tokens, lease: None })).await?;
            Ok(())
        };
        let list = async |_| {
            let query = KeyQuery { prefix: "app/".into(), ..KeyQuery::default() };
            let mut paging = NamePaging::default();
            while let Some(next) = client.keys(&query, &paging).await?.next {
                paging.after = Some(next.to_string());
            }
            Ok(())
        };
        let counter = &"count/all".parse::<forte_registry::Key>()?;
        let define = async |number: usize| {
            let when = When::AtLeast { key: counter.clone(), at_least: 1 + number as i64 };
            let name = format!("count/{number}");
            client.define_trigger(&TriggerSpec { name, when, repeat: false, attach: None }).await?;
            Ok(())
        };
        let count = async |_| Ok(client.increment(counter, 1).await.map(drop)?);
        let gate: GateName = "step".parse()?;
        let arrive = async |number: usize| {
            let arrive = Arrive { rank: Rank((number % GATE_RANKS) as u32), ..Arrive::default() };
            Ok(client.arrive(JobId(1), &gate, &arrive).await.map(drop)?)
        };
        Ok(vec![
            ("Put 10,000 keys with tokens, client", share(KEYS * scale, 64, put).await?),
            ("Page through them, client", share(1, 1, list).await?),
            (
                "Define 1,000 triggers on a counter, client",
                share(TRIGGERS * scale, 64, define).await?,
            ),
            ("Fire them one by one, client", share(TRIGGERS * scale, 64, count).await?),
            (
                "3,200 arrivals at a gate, client",
                share(ARRIVALS * scale, GATE_RANKS, arrive).await?,
            ),
        ])
    }

    fn shell(&self, script: &str) -> Result<Duration> {
        let (endpoints, dialer) = access(self.cluster.dir())?;
        let mut shell = command("sh", "-ec");
        shell.arg(format!("{PRELUDE}{script}")).current_dir(&self.files);
        shell.env("FORTE", self.bench.binary()).env("FORTE_CLUSTER", self.cluster.dir());
        shell.env("ENDPOINT", endpoints[0].to_string()).env("TOKEN", dialer.token().expose());
        self.bench.time(shell.env("SCALE", self.scale.to_string()))
    }
}
