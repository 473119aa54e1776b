//! Says how far a long first sync has got.

use std::time::Duration;

use crate::manager::Instance;

const EVERY: Duration = Duration::from_secs(2);

/// Ends with the first sync. It logs whole lines, since events and other logs share the terminal.
pub(super) async fn show(instance: Instance) {
    let mut shown = Vec::new();
    loop {
        tokio::time::sleep(EVERY).await;
        let mut lines = Vec::new();
        for watcher in instance.status().await {
            let unsynced = || watcher.handlers.iter().filter(|handler| handler.active && !handler.synced);
            if !watcher.listed || unsynced().next().is_some() {
                let waiting: usize = unsynced().map(|handler| handler.stats.backlog).sum();
                let listed = if watcher.listed { "listed" } else { "so far" };
                lines.push((
                    watcher.name.clone(),
                    format!("{} objects {listed}, {waiting} events to go", watcher.objects),
                ));
            }
        }
        if lines.is_empty() && instance.view().watchers.is_some() {
            return;
        }
        for (watcher, line) in lines.iter().filter(|line| !shown.contains(*line)) {
            tracing::info!(%watcher, "syncing: {line}");
        }
        shown = lines;
    }
}
