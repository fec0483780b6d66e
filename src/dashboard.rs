//! `forte dashboard`: a way in for a browser, or for Prometheus.

use std::process::ExitCode;

use serde_json::json;

use crate::{context::Context, error::Result};

const EXAMPLES: &str = "\
Examples:
  xdg-open \"$(forte dashboard)\"
  (umask 077; forte dashboard --token > forte.token)    for Prometheus's credentials_file";

#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub struct Dashboard {
    /// Print the token that only reads, in place of a link
    #[arg(long)]
    token: bool,
}

impl Dashboard {
    pub async fn execute(self, context: &Context) -> Result<ExitCode> {
        let client = context.client()?;
        let (field, text) = match self.token {
            true => ("token", client.reader_token().await?.expose().to_owned()),
            false => ("link", client.dashboard_link().await?),
        };
        context.report(&json!({field: text}), |_| format!("{text}\n"))?;
        Ok(ExitCode::SUCCESS)
    }
}
