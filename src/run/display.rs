//! What `run` shows on request, before the ranks' output.

use std::fs;

use forte_api::{Client, EventQuery};
use forte_launcher::output::Printer;
use forte_registry::Seq;
use forte_statemachine::{Change, GateName, JobId};

use crate::{
    context::{print, print_to_stderr},
    error::{Error, Result},
    jobs::{all_procs, proc_table},
    mpirun::{ClientOptions, Invocation},
};

/// Shows the map once the job is placed, and the process table once it is launched.
pub async fn preface(client: &Client, job: JobId, invocation: &Invocation) -> Result<()> {
    let (map, processes) = (invocation.client.display.any(), invocation.client.proctable);
    if !map && !processes {
        return Ok(());
    }
    let kinds = Some("job.allocated,gate.opened,job.ended".to_owned());
    let query = EventQuery { after: Some(Seq(0)), job: Some(job), kinds, ..Default::default() };
    let mut events = client.events(&query).await?;
    loop {
        match events.next().await?.parse()? {
            Change::Allocated { placement } if map => {
                super::map::show_map(invocation, &placement);
                if !processes {
                    return Ok(());
                }
            }
            Change::Opened { gate: GateName::Launched, .. } => {
                let procs = all_procs(client, job, &Default::default()).await?;
                print_to_stderr(proc_table(&procs, &invocation.spec));
                return Ok(());
            }
            Change::Ended { .. } => return Ok(()),
            _ => {}
        }
    }
}

pub fn printer(options: &ClientOptions) -> Result<Printer> {
    let Some(path) = &options.output_file else { return Ok(Printer::stdio(options.format)) };
    let file = fs::File::create(path).map_err(Error::io(format!("create {}", path.display())))?;
    Ok(Printer::new(options.format, file, std::io::stderr()))
}

/// Writes this process's id to a file, or as `mpirun` does to stdout for `-` and stderr for `+`.
pub fn report_pid(options: &ClientOptions) -> Result<()> {
    let Some(path) = &options.report_pid else { return Ok(()) };
    let line = format!("{}\n", std::process::id());
    match path.to_str() {
        Some("-") => print(line)?,
        Some("+") => print_to_stderr(line),
        _ => fs::write(path, line).map_err(Error::io(format!("write {}", path.display())))?,
    }
    Ok(())
}
