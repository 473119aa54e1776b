//! `crwatcher confirm`: lets held deletes go ahead.

use std::io::Write as _;

use super::instance::Locator;
use crate::{
    admin::{Phase, Target},
    transport::terminal::printable,
};

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    instance: Locator,
    #[command(flatten)]
    target: Target,
    /// Only list what is held
    #[arg(long)]
    dry_run: bool,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let client = self.instance.client().await?;
        let status = client.status(&self.target).await?;
        anyhow::ensure!(status.phase != Phase::Starting, "the instance is still starting; see `crwatcher status`");
        let mut lines = Vec::new();
        for (name, handler) in status.handlers() {
            lines.extend(handler.report.held.iter().map(|held| printable(&format!("{name}: {held}"), 1000)));
        }
        let verdict = if lines.is_empty() {
            let stands_by = status.handlers().any(|(_, handler)| !handler.active);
            anyhow::ensure!(!stands_by, "this replica is a standby; ask the one that holds the Lease");
            "Nothing is held.".to_owned()
        } else if self.dry_run {
            "Nothing was confirmed.".to_owned()
        } else {
            // Before any output, so that a closed pipe cannot pass for a confirmation.
            format!("Confirmed: {}.", client.confirm(&self.target).await?)
        };
        lines.push(verdict);
        Ok(writeln!(std::io::stdout(), "{}", lines.join("\n"))?)
    }
}
