//! The running watchers, and how they are started, replaced and stopped.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
    time::{Duration, Instant},
};

use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

use super::{Instance, leadership::Leadership};
use crate::{
    cluster::{Cluster, Identity},
    config::{Config, ServiceAccount, WatcherSpec},
    engine::{Built, Finish, Handle, Past, Stopped, Wiring},
    handler::{Environment, Sections},
    object::Masker,
    source::Sources,
};

/// Keeps a watcher that crashes at once from spinning.
const RESTART_PAUSE: Duration = Duration::from_secs(1);

/// Gives each watcher its [`Environment`]. Watchers that act as the same user share their watches.
pub(crate) struct Environments {
    base: Environment,
    masker: Masker,
    start_jitter: Duration,
    by_account: HashMap<ServiceAccount, Sources>,
    pub(super) leadership: Leadership,
}

impl Environments {
    pub fn new(
        config: &Config,
        cluster: Cluster,
        identity: &Identity,
        masker: Masker,
        stop: CancellationToken,
    ) -> Self {
        let base = Environment {
            sources: Some(Sources::with(cluster, masker.clone(), config.start_jitter)),
            cluster_id: identity.name().into(),
            state_dir: config.state_dir.clone(),
            stop,
            ..Environment::default()
        };
        Self {
            base,
            masker,
            start_jitter: config.start_jitter,
            by_account: HashMap::new(),
            leadership: Leadership::default(),
        }
    }

    pub fn shared(&self, sections: &Sections) -> Environment {
        Environment { sections: sections.clone(), ownership: self.leadership.ownership(None), ..self.base.clone() }
    }

    pub fn of(&mut self, watcher: &WatcherSpec, sections: &Sections) -> anyhow::Result<Environment> {
        let mut environment =
            Environment { ownership: self.leadership.ownership(Some(watcher)), ..self.shared(sections) };
        if let Some(account) = &watcher.service_account {
            if !self.by_account.contains_key(account) {
                let cluster = self.base.cluster()?.as_service_account(&account.namespace, &account.name)?;
                self.by_account.insert(account.clone(), Sources::with(cluster, self.masker.clone(), self.start_jitter));
            }
            environment.sources = self.by_account.get(account).cloned();
        }
        Ok(environment)
    }
}

pub(super) struct Fleet {
    pub environments: Environments,
    wiring: Wiring,
    instance: Instance,
    running: BTreeMap<Arc<str>, (Handle, AbortOnDropHandle<Stopped>)>,
    /// The watchers whose state is kept, with their handlers. One that a reload removes keeps its state until the
    /// next start, in case the removal is undone.
    stored: BTreeMap<Arc<str>, Vec<String>>,
    stopped: Vec<Stopped>,
}

impl Fleet {
    pub fn new(environments: Environments, wiring: Wiring, instance: Instance) -> Self {
        Self { environments, wiring, instance, running: BTreeMap::new(), stored: BTreeMap::new(), stopped: Vec::new() }
    }

    /// Whether this very entry is running.
    pub fn runs(&self, spec: &WatcherSpec) -> bool {
        self.running.get(&spec.name).is_some_and(|(handle, _)| handle.spec.source == spec.source)
    }

    /// Builds the handlers of `specs`, and changes nothing that runs.
    pub fn build(&mut self, specs: &[Arc<WatcherSpec>], sections: &Sections) -> anyhow::Result<Vec<Built>> {
        specs.iter().map(|spec| Built::new(spec.clone(), self.environments.of(spec, sections)?)).collect()
    }

    /// Stops what is not `selected`, and starts `built`, each from what its namesake knew.
    pub async fn apply(
        &mut self,
        config: &Config,
        selected: &[Arc<WatcherSpec>],
        built: Vec<Built>,
    ) -> anyhow::Result<()> {
        let deadline = Instant::now() + config.shutdown_grace;
        let mut ending = Vec::new();
        for (name, (handle, _)) in &self.running {
            let is_replaced = built.iter().any(|built| built.spec.name == *name);
            if is_replaced || selected.iter().all(|spec| spec.name != *name) {
                handle.finish(if is_replaced { Finish::HandOver } else { Finish::Drain }, deadline);
                ending.push(name.clone());
            }
        }
        let mut handed_over = HashMap::new();
        for name in ending {
            if let Some((_, task)) = self.running.remove(&name) {
                handed_over
                    .extend(task.await.ok().and_then(|stopped| stopped.snapshot).map(|snapshot| (name, snapshot)));
            }
        }

        if let Some(store) = &self.wiring.store {
            let handlers = |spec: &WatcherSpec| spec.handlers.iter().map(|handler| handler.name.clone()).collect();
            self.stored.extend(config.watchers.iter().map(|spec| (spec.name.clone(), handlers(spec))));
            match store.retain(self.stored.clone().into_iter().collect()).await {
                Ok(gone) => {
                    gone.iter().for_each(|what| tracing::warn!("no longer in the file, so removed from state: {what}"))
                }
                Err(error) => tracing::warn!("cannot remove unused state: {error}"),
            }
        }
        for built in built {
            let past = handed_over.remove(&built.spec.name).map(Past::HandedOver);
            self.start(built, past).await?;
        }
        self.publish();
        Ok(())
    }

    async fn start(&mut self, built: Built, past: Option<Past>) -> anyhow::Result<()> {
        let watcher = built.spec.name.clone();
        let past = match (past, &self.wiring.store) {
            (Some(past), _) => past,
            (None, None) => Past::Nothing,
            (None, Some(store)) => match store.load(watcher.clone()).await.map_err(anyhow::Error::msg)? {
                Some(snapshot) => {
                    tracing::info!(%watcher, objects = snapshot.objects.len(), "resuming from state");
                    Past::Stored(snapshot)
                }
                None => {
                    tracing::info!(%watcher, "starting with empty state: every existing object is announced as added");
                    Past::Nothing
                }
            },
        };
        self.running.insert(watcher, built.start(past, self.wiring.clone())?);
        Ok(())
    }

    fn publish(&self) {
        self.instance.set_watchers(self.running.values().map(|(handle, _)| handle.clone()).collect());
    }

    /// Waits for a watcher to end untold, which only a bug can cause. Cancel-safe.
    pub async fn crash(&mut self) -> Arc<WatcherSpec> {
        let (spec, ended) =
            super::first_ended(self.running.values_mut().map(|(handle, task)| (handle.spec.clone(), task))).await;
        self.running.remove(&spec.name);
        let cause = ended.err().map(|error| error.to_string()).unwrap_or_default();
        tracing::error!(watcher = %spec.name, "the watcher crashed, and will start again: {cause}");
        spec
    }

    pub async fn restart(&mut self, spec: &Arc<WatcherSpec>, config: &Config) -> anyhow::Result<()> {
        tokio::time::sleep(RESTART_PAUSE).await;
        let built = Built::new(spec.clone(), self.environments.of(spec, &config.sections)?)?;
        self.start(built, None).await?;
        self.publish();
        Ok(())
    }

    /// Ends all watchers. If this is cancelled, a later call can end them another way.
    pub async fn finish(&mut self, how: Finish, deadline: Instant) -> Vec<Stopped> {
        self.running.values().for_each(|(handle, _)| handle.finish(how, deadline));
        while let Some(mut next) = self.running.first_entry() {
            let stopped = (&mut next.get_mut().1).await.unwrap_or_else(|error| Stopped {
                snapshot: None,
                unfinished: vec![format!("{}: {error}", next.key())],
                progress: Default::default(),
            });
            drop(next.remove());
            self.stopped.push(stopped);
        }
        std::mem::take(&mut self.stopped)
    }
}
