//! `forte kv lease`.

use forte_registry::{Lease, LeaseId};
use forte_statemachine::{Span, Time};

use crate::{context::Context, error::Result};

#[derive(clap::Subcommand)]
pub enum LeaseCommand {
    /// Take a lease, and print its id
    Grant {
        /// How long it lasts from each renewal
        ttl: Span,
    },
    /// Start a lease's time afresh
    Renew { id: LeaseId },
    /// Show when a lease ends
    Status { id: LeaseId },
    /// End a lease, and delete its keys
    Revoke { id: LeaseId },
}

impl LeaseCommand {
    pub async fn execute(self, context: &Context) -> Result<()> {
        let client = context.client()?;
        let end =
            |lease: &Lease| format!("lease {} ends at {}\n", lease.id, Time(lease.expires_ms));
        match self {
            Self::Grant { ttl } => context
                .report(&client.grant_lease(ttl.into()).await?, |lease| format!("{}\n", lease.id)),
            Self::Renew { id } => context.report(&client.renew_lease(id).await?, |_| ""),
            Self::Status { id } => context.report(&client.lease(id).await?, end),
            Self::Revoke { id } => context.report(&client.revoke_lease(id).await?, |_| ""),
        }
    }
}
