//! Decides when a watcher's changes are committed.

use std::time::{Duration, Instant};

use super::core::Core;
use crate::{
    dispatch::Bucket,
    state::{Store, Unspilled},
};

/// Commits that events wait for go at once when they are rare, and in groups under load.
const COMMITS_PER_SECOND: f64 = 10.0;
const COMMIT_BURST: u32 = 10;
/// How long an acceptance may go unstored, and so the window for duplicates after a crash.
const LAZY: Duration = Duration::from_millis(500);
const RETRY_AFTER_FAILURE: Duration = Duration::from_secs(2);

pub(super) struct Saver {
    store: Store,
    budget: Bucket,
    /// When the changes that no event waits for are due.
    due: Option<Instant>,
    pub in_progress: bool,
    pub error: Option<String>,
}

impl Saver {
    pub fn new(store: Store) -> Self {
        Self {
            store,
            budget: Bucket::new(COMMITS_PER_SECOND, COMMIT_BURST),
            due: None,
            in_progress: false,
            error: None,
        }
    }

    pub fn is_due(&mut self, core: &Core, now: Instant) -> bool {
        if self.in_progress || !core.is_dirty() {
            return false;
        }
        now >= *self.due.get_or_insert(now + LAZY)
            || (self.error.is_none() && core.awaits_commit() && self.budget.take(now))
    }

    pub fn next_wake(&self, core: &Core) -> Option<Instant> {
        let token = self.budget.next_token().filter(|_| self.error.is_none() && core.awaits_commit());
        self.due.into_iter().chain(token).min().filter(|_| !self.in_progress)
    }

    pub fn start(&mut self, core: &mut Core) -> impl Future<Output = Result<Unspilled, String>> + use<> {
        (self.in_progress, self.due) = (true, None);
        self.store.commit(core.spec.name.clone(), core.take_changes())
    }

    pub fn finish(&mut self, core: &mut Core, result: Result<Unspilled, String>, now: Instant) {
        let watcher = &core.spec.name;
        match (&result, &self.error) {
            (Ok(_), Some(_)) => tracing::info!(%watcher, "state is being written again"),
            (Err(error), None) => tracing::error!(
                %watcher,
                "cannot write state: {error}. Events still flow, but a restart before this is fixed may repeat or miss some"
            ),
            _ => {}
        }
        self.in_progress = false;
        self.error = result.as_ref().err().cloned();
        self.due = self.error.as_ref().map(|_| now + RETRY_AFTER_FAILURE);
        core.committed(result.ok(), now);
    }
}
