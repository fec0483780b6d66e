//! Runs a job through the Rust client, and reports each of its gates as it opens.
//!
//! ```sh
//! forte cluster up demo --nodes 1 --slots 2
//! FORTE_CLUSTER=demo cargo run --example client
//! ```
//!
//! Nothing here handles a failover. The client does that.

use std::{env, error::Error, fs, io::Write, path::Path};

use forte_api::{Client, EventQuery, RankQuery};
use forte_registry::{
    Seq,
    net::{Dialer, Endpoint, Token},
};
use forte_statemachine::{App, Change, JobSpec};

/// What `forte cluster up` wrote in `cluster.json`.
#[derive(serde::Deserialize)]
struct Access {
    endpoints: Vec<Endpoint>,
    token: Token,
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> Result<(), Box<dyn Error>> {
    let cluster =
        env::var_os("FORTE_CLUSTER").ok_or("set FORTE_CLUSTER to a cluster's directory")?;
    run(Path::new(&cluster), &mut std::io::stdout()).await
}

/// Runs two ranks of `hostname` on the cluster, and tells `out` how it goes.
pub async fn run(cluster: &Path, out: &mut impl Write) -> Result<(), Box<dyn Error>> {
    let Access { endpoints, token } =
        serde_json::from_slice(&fs::read(cluster.join("cluster.json"))?)?;
    let mut dialer = Dialer::new(token);
    if endpoints.iter().any(Endpoint::is_tls) {
        dialer = dialer.trusting(&fs::read_to_string(cluster.join("ca.pem"))?)?;
    }
    let client = Client::new(endpoints, dialer);

    let app = App { argv: vec!["hostname".into()], procs: Some(2), ..App::default() };
    let id = client.submit(&JobSpec { apps: vec![app], ..JobSpec::default() }).await?.summary.id;

    let from_the_start = EventQuery { job: Some(id), after: Some(Seq(0)), ..EventQuery::default() };
    let mut events = client.events(&from_the_start).await?;
    let state = loop {
        match events.next().await?.parse()? {
            Change::Opened { gate, .. } => writeln!(out, "gate {gate} opened")?,
            Change::Ended { state, .. } => break state,
            _ => {}
        }
    };

    for proc in client.procs(id, &RankQuery::default()).await?.procs {
        writeln!(out, "rank {} ran on {}", proc.rank, proc.node)?;
    }
    Ok(writeln!(out, "job {id} {state}")?)
}
