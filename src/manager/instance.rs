//! A running process, as its admin listeners and its Lease see it.

use std::{
    collections::HashSet,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::RwLock;
use serde_json::Value;
use tokio::sync::{broadcast, watch};

use crate::{
    config::Config,
    engine::{Handle, Tapped, WatcherStatus},
    lease::Standing,
};

/// Deliveries that a slow `tail` may fall behind by before it misses some.
const TAP_CAPACITY: usize = 1024;
/// A watcher that is stopping answers nothing, and a probe has a second by default.
const STATUS_PATIENCE: Duration = Duration::from_millis(800);

/// Cloning is cheap.
#[derive(Clone)]
pub(crate) struct Instance {
    view: Arc<RwLock<View>>,
    tap: broadcast::Sender<Arc<Tapped>>,
    leases: Arc<[watch::Receiver<Standing>]>,
}

#[derive(Clone)]
pub(crate) struct View {
    /// `None` while start-up waits for the API server.
    pub watchers: Option<Vec<Handle>>,
    /// The file that is in force.
    pub config: Arc<Value>,
    /// Why the file on disk is not the one in force.
    pub reload_error: Option<String>,
    pub stopping: bool,
    pub started: Instant,
}

impl Instance {
    pub fn new(config: &Config, leases: Vec<watch::Receiver<Standing>>) -> Self {
        let view = View {
            watchers: None,
            config: config.source.clone(),
            reload_error: None,
            stopping: false,
            started: Instant::now(),
        };
        Self { view: Arc::new(RwLock::new(view)), tap: broadcast::Sender::new(TAP_CAPACITY), leases: leases.into() }
    }

    pub fn view(&self) -> View {
        self.view.read().clone()
    }

    /// Of the watchers that answer.
    pub async fn status(&self) -> Vec<WatcherStatus> {
        let watchers = self.view().watchers.unwrap_or_default();
        let handlers = watchers.iter().flat_map(|watcher| &watcher.spec.handlers);
        let held: HashSet<_> = handlers.filter_map(|handler| handler.finalizer()).collect();
        let answers = watchers.iter().map(|watcher| tokio::time::timeout(STATUS_PATIENCE, watcher.status()));
        let mut statuses: Vec<_> = futures::future::join_all(answers).await.into_iter().flatten().flatten().collect();
        statuses
            .iter_mut()
            .for_each(|status| status.abandoned.retain(|(_, finalizer)| !held.contains(finalizer.as_str())));
        statuses
    }

    /// The Leases that this replica competes for. Empty without leader election.
    pub fn leases(&self) -> Vec<Standing> {
        self.leases.iter().map(|standing| standing.borrow().clone()).collect()
    }

    pub fn tap(&self) -> broadcast::Sender<Arc<Tapped>> {
        self.tap.clone()
    }

    pub(super) fn set_watchers(&self, watchers: Vec<Handle>) {
        self.view.write().watchers = Some(watchers);
    }

    pub(super) fn set_stopping(&self) {
        self.view.write().stopping = true;
    }

    pub(super) fn reloaded(&self, result: Result<&Config, String>) {
        let mut view = self.view.write();
        view.reload_error = result.map(|config| view.config = config.source.clone()).err();
    }
}
