//! `cloud-sync`: one cloud resource for each watched object.

mod config;
mod look;
mod memory;
mod orphans;
mod outputs;
mod record;
mod standing;
mod steps;
mod visit;

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio_util::task::AbortOnDropHandle;

pub use self::config::CloudSyncConfig;
pub(super) use self::config::OnDelete;
use self::{config::Mode, memory::Memory, orphans::Orphans, visit::Visit};
use super::{Guard, Provider, Resources};
use crate::{
    Context, Event, EventType, Handler, HandlerResult, Outcome,
    handler::{Planned, Report},
    reconcile::{Recorder, Target},
};

/// The `cloud-sync` handler.
pub struct CloudSync {
    shared: Arc<Shared>,
    scanner: Mutex<Option<AbortOnDropHandle<()>>>,
}

struct Shared {
    config: CloudSyncConfig,
    context: Context,
    provider: Provider,
    resources: Arc<dyn Resources>,
    recorder: Recorder,
    guard: Guard,
    memory: Memory,
    orphans: Orphans,
}

impl CloudSync {
    fn new(config: CloudSyncConfig, context: Context) -> anyhow::Result<Self> {
        let (provider, resources) = config.resolve(context.sections())?;
        let (recorder, guard) = (Recorder::new(&context), Guard::new(&context, config.guard));
        let (memory, orphans) = Default::default();
        let shared = Arc::new(Shared { config, context, provider, resources, recorder, guard, memory, orphans });
        Ok(Self { shared, scanner: Mutex::default() })
    }
}

impl Handler for CloudSync {
    async fn handle(&self, event: &Event) -> HandlerResult {
        let (shared, object) = (&*self.shared, &event.object);
        let holds_finalizer = object.has_finalizer(shared.context.finalizer());
        if shared.config.mode == Mode::Observe && holds_finalizer && !event.is_real_delete() {
            // It is left from a time when this handler managed.
            Target::watched(&shared.context, object)?.remove_finalizer(shared.context.finalizer()).await?;
        }
        if event.kind == EventType::Deleted {
            visit::let_go(shared, event).await?;
        } else if (!object.is_deleting() || (holds_finalizer && shared.config.mode != Mode::Observe))
            && let Some(visit) = Visit::begin(shared, event).await?
        {
            return visit.run().await;
        }
        Ok(Outcome::done())
    }

    async fn synced(&self) -> anyhow::Result<()> {
        self.shared.guard.synced();
        if self.shared.config.mode != Mode::Observe {
            let scanning = tokio::spawn(orphans::watch(self.shared.clone()));
            *self.scanner.lock() = Some(AbortOnDropHandle::new(scanning));
        }
        Ok(())
    }

    async fn stop(&self) {
        self.scanner.lock().take();
    }

    async fn plan(&self, event: &Event) -> anyhow::Result<Vec<Planned>> {
        let unheld = event.object.is_deleting() && !event.object.has_finalizer(self.shared.context.finalizer());
        if event.kind == EventType::Deleted || unheld {
            return Ok(Vec::new());
        }
        let Some(visit) = Visit::begin(&self.shared, event).await? else { return Ok(Vec::new()) };
        Ok(visit.plan().await?.into_iter().collect())
    }

    async fn plan_orphans(&self) -> anyhow::Result<Vec<Planned>> {
        if self.shared.config.mode == Mode::Observe {
            return Ok(Vec::new());
        }
        orphans::scan(&self.shared).await?;
        Ok(self.shared.orphans.planned())
    }

    fn report(&self) -> Report {
        self.shared.orphans.report(self.shared.guard.held())
    }

    /// One confirmation does one thing: it lifts the guard if that holds, and otherwise removes orphans.
    async fn confirm(&self) -> anyhow::Result<usize> {
        match self.shared.guard.confirm() {
            0 => orphans::remove(&self.shared).await,
            lifted => Ok(lifted),
        }
    }
}

impl Shared {
    /// When to look at an object again if nothing is under way. Polls are spread out.
    fn poll(&self) -> Option<Duration> {
        let poll = self.config.poll.0;
        (!poll.is_zero()).then(|| poll.mul_f64(1.0 - fastrand::f64() / 10.0))
    }
}

/// How people are told of a resource.
fn label(kind: &str, name: &str) -> String {
    format!("{kind} {name}").replace(char::is_control, " ")
}
