//! The interface for health checks. The built-in ones use nothing else.

use std::{sync::Arc, time::Duration};

use futures::future::BoxFuture;
use schemars::JsonSchema;
use serde::de::DeserializeOwned;

use super::Subject;
use crate::{Registry, handler::Permission, settings::PluginKind, source::Namespaces};

/// One kind of check. The type is its config: the value of the key under which it is
/// [registered](Registry::health_check).
pub trait HealthCheck: DeserializeOwned + JsonSchema + Send + Sync + 'static {
    /// An error says that the health could not be found out, and makes the condition `Unknown`. Details and errors
    /// go into the object's status, so text that differs from run to run causes a write each time.
    fn check(&self, subject: &Subject<'_>) -> impl Future<Output = anyhow::Result<Finding>> + Send;

    /// What the check needs in the local cluster, where it looks in `namespaces`; see [`Subject::to_read`].
    fn permissions(&self, _namespaces: &Namespaces) -> Vec<Permission> {
        Vec::new()
    }
}

/// What a check has found.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Finding {
    pub state: State,
    pub detail: String,
    /// For programs that read the condition, such as `ERR_INFRA_QUOTA_EXCEEDED`.
    pub codes: Vec<String>,
    /// How long `Progressing` may last before it counts as unhealthy.
    pub progressing_threshold: Option<Duration>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Healthy,
    Unhealthy,
    Progressing,
    /// Counts as an error of the check.
    Unknown,
}

impl Finding {
    pub fn new(state: State, detail: impl Into<String>) -> Self {
        Self { state, detail: detail.into(), codes: Vec::new(), progressing_threshold: None }
    }

    pub fn healthy() -> Self {
        Self::new(State::Healthy, "")
    }

    pub fn unhealthy(detail: impl Into<String>) -> Self {
        Self::new(State::Unhealthy, detail)
    }

    pub fn with_code(mut self, code: impl Into<String>) -> Self {
        self.codes.push(code.into());
        self
    }

    pub fn with_threshold(self, threshold: Duration) -> Self {
        Self { progressing_threshold: Some(threshold), ..self }
    }
}

pub(super) trait AnyCheck: Send + Sync {
    fn run<'a>(&'a self, subject: &'a Subject<'a>) -> BoxFuture<'a, anyhow::Result<Finding>>;
    fn needs(&self, namespaces: &Namespaces) -> Vec<Permission>;
}

impl PluginKind for dyn AnyCheck {
    const NOUN: &'static str = "check";
}

impl<C: HealthCheck> AnyCheck for C {
    fn run<'a>(&'a self, subject: &'a Subject<'a>) -> BoxFuture<'a, anyhow::Result<Finding>> {
        Box::pin(self.check(subject))
    }

    fn needs(&self, namespaces: &Namespaces) -> Vec<Permission> {
        self.permissions(namespaces)
    }
}

impl Registry {
    /// Lets an entry of a `health` handler's `checks` have the key `key`, read as `C`.
    pub fn health_check<C: HealthCheck>(self, key: &'static str) -> Self {
        self.plugin::<dyn AnyCheck, C>(key, |check| Arc::new(check))
    }
}
