//! Top-level keys of watchers.yaml that plug-ins own, such as `providers`.

use std::{any::Any, sync::Arc};

use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::{Environment, Permission};
use crate::settings::{Invalid, Plugin, PluginKind, Registry};

/// The value of one top-level key. Handlers find it through [`Sections::get`].
///
/// A reload keeps the same value while its YAML is unchanged, so it may hold state that handlers share.
pub trait Section: DeserializeOwned + JsonSchema + Send + Sync + 'static {
    /// Checks what the types cannot, with no I/O.
    fn validate(&self) -> Result<(), Invalid> {
        Ok(())
    }

    fn permissions(&self) -> Vec<Permission> {
        Vec::new()
    }

    /// Whether a file with this section has work to do even with no watchers.
    fn is_service(&self) -> bool {
        false
    }

    /// Runs on every replica, until it is dropped at a stop or at a reload that changes the section.
    /// An error stops crwatcher, or after a reload has the old section run again.
    fn run(&self, _environment: Environment) -> impl Future<Output = anyhow::Result<()>> + Send {
        async { Ok(()) }
    }
}

pub(crate) trait AnySection: Send + Sync {
    fn value(&self) -> Arc<dyn Any + Send + Sync>;
    fn validate(&self) -> Result<(), Invalid>;
    fn permissions(&self) -> Vec<Permission>;
    fn is_service(&self) -> bool;
    fn run(&self, environment: Environment) -> BoxFuture<'_, anyhow::Result<()>>;
}

impl PluginKind for dyn AnySection {
    const NOUN: &'static str = "key";
}

struct Shared<S>(Arc<S>);

impl<S: Section> AnySection for Shared<S> {
    fn value(&self) -> Arc<dyn Any + Send + Sync> {
        self.0.clone()
    }

    fn validate(&self) -> Result<(), Invalid> {
        self.0.validate()
    }

    fn permissions(&self) -> Vec<Permission> {
        self.0.permissions()
    }

    fn is_service(&self) -> bool {
        self.0.is_service()
    }

    fn run(&self, environment: Environment) -> BoxFuture<'_, anyhow::Result<()>> {
        Box::pin(self.0.run(environment))
    }
}

/// The sections that a file has.
#[derive(Clone, Default)]
pub struct Sections(pub(crate) Vec<Plugin<dyn AnySection>>);

impl Sections {
    pub fn get<S: Section>(&self) -> Option<Arc<S>> {
        self.0.iter().find_map(|section| section.value().downcast().ok())
    }
}

impl Registry {
    /// Lets the file have the top-level key `key`, read as `S`.
    pub fn section<S: Section>(self, key: &'static str) -> Self {
        self.plugin::<dyn AnySection, S>(key, |section| Arc::new(Shared(Arc::new(section))))
    }
}
