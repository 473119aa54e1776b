//! Runs the file's sections, such as `lifecycleHooks`.

use std::{collections::BTreeMap, sync::Arc};

use tokio_util::task::AbortOnDropHandle;

use crate::{
    handler::{AnySection, Environment},
    settings::Plugin,
};

#[derive(Default)]
pub(super) struct Services(BTreeMap<&'static str, Service>);

struct Service {
    section: Plugin<dyn AnySection>,
    environment: Environment,
    /// `None` once it has ended without an error.
    task: Option<AbortOnDropHandle<anyhow::Result<()>>>,
    /// What it replaced in a reload, to run again if it fails.
    fallback: Option<Plugin<dyn AnySection>>,
}

impl Services {
    /// Makes the running sections those of `environment`.
    pub async fn apply(&mut self, environment: Environment) {
        let mut old = std::mem::take(&mut self.0);
        for section in &environment.sections.0 {
            let service = match old.remove(section.type_name()) {
                Some(service) if Arc::ptr_eq(service.section.config(), section.config()) => service,
                Some(Service { section: replaced, task, .. }) => {
                    // Its listener must be closed before the new one binds.
                    if let Some(task) = task {
                        task.abort();
                        _ = task.await;
                    }
                    Service::start(section.clone(), environment.clone(), Some(replaced))
                }
                None => Service::start(section.clone(), environment.clone(), None),
            };
            self.0.insert(section.type_name(), service);
        }
    }

    /// Waits for a section to fail with nothing to fall back on. Cancel-safe.
    pub async fn failure(&mut self) -> anyhow::Error {
        loop {
            let (key, ended) =
                super::first_ended(self.0.iter_mut().filter_map(|(key, service)| Some((*key, service.task.as_mut()?))))
                    .await;
            let Some(service) = self.0.get_mut(key) else { continue };
            service.task = None;
            let Err(error) = ended.map_err(anyhow::Error::from).flatten() else { continue };
            let Some(fallback) = service.fallback.take() else { return error.context(key) };
            tracing::error!("the new `{key}` failed, so the old one runs again: {error:#}");
            *service = Service::start(fallback, service.environment.clone(), None);
        }
    }
}

impl Service {
    fn start(
        section: Plugin<dyn AnySection>,
        environment: Environment,
        fallback: Option<Plugin<dyn AnySection>>,
    ) -> Self {
        let (running, given) = (section.clone(), environment.clone());
        let task = AbortOnDropHandle::new(tokio::spawn(async move { running.run(given).await }));
        Self { section, environment, task: Some(task), fallback }
    }
}
