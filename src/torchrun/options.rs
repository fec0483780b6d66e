//! torchrun's options: with dashes or underscores, shortened, or from `PET_*` variables.

use std::{ffi::OsString, path::PathBuf, time::Duration};

use clap::{ArgAction, ValueHint, builder::FalseyValueParser};
use forte_statemachine::RankSet;
use serde::{Deserialize, Serialize};

use super::passed::Passed;

const EXAMPLES: &str = "\
Examples:
  forte torchrun --nproc-per-node 4 train.py
  forte torchrun --hostfile hosts --nproc-per-node 8 --max-restarts 3 train.py
  forte torchrun --nnodes 2 --node-rank $R --master-addr $A train.py      on every node";

/// What an option's value should have been.
type Parsed<T> = Result<T, &'static str>;

#[derive(clap::Args)]
#[command(infer_long_args = true, args_override_self = true, after_help = EXAMPLES)]
#[command(mut_args(|arg| arg.hide_env_values(true)))]
pub struct Torchrun {
    /// How many nodes [default: 1, or every host of --host or --hostfile]
    #[arg(long, env = "PET_NNODES", value_name = "N|MIN:MAX", value_parser = nodes)]
    pub(super) nnodes: Option<Nodes>,
    /// Workers on each node: a number, auto, cpu or gpu
    #[arg(long, alias = "nproc_per_node", env = "PET_NPROC_PER_NODE", value_name = "N")]
    #[arg(default_value = "1", value_parser = workers)]
    pub(super) nproc_per_node: Workers,
    /// Restart all workers up to N times
    #[arg(long, alias = "max_restarts", env = "PET_MAX_RESTARTS", value_name = "N")]
    #[arg(default_value_t = 0)]
    pub(super) max_restarts: u32,
    /// One node, whatever the --rdzv options say
    #[arg(long, env = "PET_STANDALONE", value_parser = FalseyValueParser::new())]
    pub(super) standalone: bool,
    /// This node's number, where the command is typed on every node
    #[arg(long, alias = "node_rank", env = "PET_NODE_RANK", value_name = "N")]
    pub(super) node_rank: Option<u32>,
    /// The address of node 0
    #[arg(long, alias = "master_addr", env = "PET_MASTER_ADDR", value_name = "HOST")]
    #[arg(value_parser = host)]
    pub(super) master_addr: Option<String>,
    /// Rank 0's port [default: a free one, or 29500 if the nodes cannot agree on one]
    #[arg(long, alias = "master_port", env = "PET_MASTER_PORT", value_name = "PORT")]
    pub(super) master_port: Option<u16>,
    /// This node's address, should it get rank 0
    #[arg(long, alias = "local_addr", env = "PET_LOCAL_ADDR", value_name = "HOST")]
    #[arg(value_parser = host)]
    pub(super) local_addr: Option<String>,
    /// With any but static, the nodes meet through the cluster, which gives out their ranks
    #[arg(long, alias = "rdzv_backend", env = "PET_RDZV_BACKEND", value_name = "NAME")]
    #[arg(default_value = "static")]
    pub(super) rdzv_backend: Backend,
    /// With static, rank 0's address; otherwise only a part of the job's name
    #[arg(long, alias = "rdzv_endpoint", env = "PET_RDZV_ENDPOINT", value_name = "HOST[:PORT]")]
    #[arg(value_parser = endpoint)]
    pub(super) rdzv_endpoint: Option<Endpoint>,
    /// The name by which the job's nodes find each other
    #[arg(long, alias = "rdzv_id", env = "PET_RDZV_ID", value_name = "ID")]
    pub(super) rdzv_id: Option<String>,
    /// Limits in seconds [default: join_timeout=600,last_call_timeout=30]
    #[arg(long, alias = "rdzv_conf", env = "PET_RDZV_CONF", value_name = "KEY=VALUE,...")]
    #[arg(value_parser = waits)]
    pub(super) rdzv_conf: Option<Waits>,
    /// The workers' ROLE_NAME
    #[arg(long, env = "PET_ROLE", value_name = "NAME")]
    pub(super) role: Option<String>,
    /// Run the script as `python -m` does
    #[arg(short, long, env = "PET_MODULE", value_parser = FalseyValueParser::new())]
    pub(super) module: bool,
    /// Execute the script itself
    #[arg(long, alias = "no_python", env = "PET_NO_PYTHON")]
    #[arg(value_parser = FalseyValueParser::new())]
    pub(super) no_python: bool,
    /// Run the script with runpy.run_path
    #[arg(long, alias = "run_path", env = "PET_RUN_PATH", value_parser = FalseyValueParser::new())]
    pub(super) run_path: bool,
    /// Show each worker one GPU, and give it a LOCAL_RANK of 0
    #[arg(long, alias = "virtual_local_rank", env = "PET_VIRTUAL_LOCAL_RANK")]
    #[arg(value_parser = FalseyValueParser::new())]
    pub(super) virtual_local_rank: bool,
    /// Also write each worker's output under DIR, on its node
    #[arg(long, alias = "log_dir", env = "PET_LOG_DIR", value_name = "DIR")]
    pub(super) log_dir: Option<PathBuf>,
    /// With 3, write the workers' output only to files
    #[arg(short, long, env = "PET_REDIRECTS", value_name = "0|3", default_value = "0")]
    #[arg(action = ArgAction::Set, value_parser = both_streams)]
    pub(super) redirects: bool,
    /// With 3, write it to files, and show it with tags
    #[arg(short, long, env = "PET_TEE", value_name = "0|3", default_value = "0")]
    #[arg(action = ArgAction::Set, value_parser = both_streams)]
    pub(super) tee: bool,
    /// Show only these local ranks' output
    #[arg(
        long,
        alias = "local_ranks_filter",
        env = "PET_LOCAL_RANKS_FILTER",
        value_name = "RANKS"
    )]
    pub(super) local_ranks_filter: Option<RankSet>,
    /// Seconds from SIGTERM to SIGKILL [default: $TORCH_ELASTIC_SHUTDOWN_TIMEOUT, or 30]
    #[arg(long, alias = "shutdown_timeout", env = "PET_SHUTDOWN_TIMEOUT", value_name = "SECONDS")]
    pub(super) shutdown_timeout: Option<u32>,
    #[command(flatten)]
    _always: Always,
    #[command(flatten)]
    _never: Never,
    /// The training script, and its arguments
    #[arg(required = true, trailing_var_arg = true, value_hint = ValueHint::CommandWithArguments)]
    pub(super) script: Vec<OsString>,
    #[command(flatten)]
    pub(super) passed: Passed,
}

/// Options that ask for what Forte does anyway.
#[derive(clap::Args)]
#[allow(dead_code, reason = "parsing is all that they need")]
struct Always {
    #[arg(long, hide = true, alias = "monitor_interval", env = "PET_MONITOR_INTERVAL")]
    monitor_interval: Option<f64>,
    #[arg(long, hide = true, alias = "start_method", env = "PET_START_METHOD")]
    #[arg(value_parser = ["spawn", "fork", "forkserver"])]
    start_method: Option<String>,
    #[arg(long, hide = true, alias = "signals_to_handle", env = "PET_SIGNALS_TO_HANDLE")]
    #[arg(value_delimiter = ',')]
    #[arg(value_parser = ["SIGTERM", "SIGINT", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2"])]
    signals_to_handle: Vec<String>,
}

/// Options that are refused, unless they have torchrun's default.
#[derive(clap::Args)]
#[allow(dead_code, reason = "parsing is all that they need")]
struct Never {
    #[arg(long, hide = true, alias = "event_log_handler", env = "PET_EVENT_LOG_HANDLER")]
    #[arg(value_parser = only("null", "Forte runs no Python handlers; see `forte events`"))]
    event_log_handler: Option<String>,
    #[arg(long, hide = true, alias = "logs_specs")]
    #[arg(value_parser = only("default", "Forte runs no Python plug-ins; see --log-dir"))]
    logs_specs: Option<String>,
    #[arg(long, hide = true, alias = "numa_binding")]
    #[arg(value_parser = only("", "Forte does not bind workers near their GPUs; leave it out"))]
    numa_binding: Option<String>,
    #[arg(long, hide = true, alias = "duplicate_stdout_filters")]
    #[arg(env = "PET_DUPLICATE_STDOUT_FILTERS", value_parser = only("", NO_FILTERS))]
    duplicate_stdout_filters: Option<String>,
    #[arg(long, hide = true, alias = "duplicate_stderr_filters")]
    #[arg(env = "PET_DUPLICATE_STDERR_FILTERS", value_parser = only("", NO_FILTERS))]
    duplicate_stderr_filters: Option<String>,
}

const NO_FILTERS: &str = "Forte does not filter lines; search the files under --log-dir";

fn only(default: &'static str, why: &'static str) -> impl Fn(&str) -> Parsed<String> + Clone {
    move |value| if value == default { Ok(value.into()) } else { Err(why) }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Nodes {
    pub min: u32,
    pub max: u32,
}

fn nodes(text: &str) -> Parsed<Nodes> {
    let (min, max) = text.split_once(':').unwrap_or((text, text));
    match (min.trim().parse(), max.trim().parse()) {
        (Ok(min @ 1..), Ok(max)) if min <= max => Ok(Nodes { min, max }),
        _ => Err("give a number from 1 up, or a range such as 2:4"),
    }
}

#[derive(Clone, Copy)]
pub enum Workers {
    Count(u32),
    Auto,
    Cpu,
    Gpu,
}

fn workers(text: &str) -> Parsed<Workers> {
    match (text, text.trim().parse()) {
        ("auto", _) => Ok(Workers::Auto),
        ("cpu", _) => Ok(Workers::Cpu),
        ("gpu", _) => Ok(Workers::Gpu),
        (_, Ok(count @ 1..)) => Ok(Workers::Count(count)),
        _ => Err("give a number from 1 up, auto, cpu or gpu"),
    }
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Backend {
    Static,
    #[value(name = "c10d", aliases = ["etcd", "etcd-v2"])]
    Dynamic,
}

fn host(text: &str) -> Parsed<String> {
    let bare = text.trim().trim_start_matches('[').trim_end_matches(']');
    if bare.is_empty() { Err("give a host's name or address") } else { Ok(bare.into()) }
}

#[derive(Clone)]
pub struct Endpoint {
    pub host: String,
    pub port: Option<u16>,
}

fn endpoint(text: &str) -> Parsed<Endpoint> {
    let text = text.trim();
    let Some((name, port)) = text.rsplit_once(':').filter(|_| !text.ends_with(']')) else {
        return Ok(Endpoint { host: host(text)?, port: None });
    };
    let port = port.parse().map_err(|_| "a port is a number up to 65535")?;
    Ok(Endpoint { host: host(name)?, port: Some(port) })
}

/// How long nodes wait for each other.
#[derive(Clone, Copy)]
pub struct Waits {
    /// For the least number of nodes.
    pub join: Duration,
    /// For more, once that number has come.
    pub last_call: Duration,
}

impl Default for Waits {
    fn default() -> Self {
        Self { join: Duration::from_secs(600), last_call: Duration::from_secs(30) }
    }
}

fn waits(text: &str) -> Parsed<Waits> {
    let mut waits = Waits::default();
    for setting in text.split(',').filter(|setting| !setting.trim().is_empty()) {
        let (key, value) = setting.split_once('=').ok_or("write KEY=VALUE")?;
        let seconds = value.trim().parse::<u32>().map_err(|_| "give whole seconds");
        let limit = seconds.map(|seconds| Duration::from_secs(seconds.into()));
        match key.trim() {
            "join_timeout" | "timeout" => waits.join = limit?,
            "last_call_timeout" => waits.last_call = limit?,
            // These tune a store that one of the nodes hosts, and here none does.
            "is_host" | "read_timeout" | "close_timeout" => {}
            _ => {
                return Err("the keys are join_timeout and last_call_timeout; \
                     --lease says how long a node may be silent");
            }
        }
    }
    Ok(waits)
}

fn both_streams(text: &str) -> Parsed<bool> {
    match text {
        "0" => Ok(false),
        "3" => Ok(true),
        _ => Err("Forte treats all streams alike; give 0 or 3, and see --local-ranks-filter"),
    }
}
