//! Handlers that keep a cloud in step with the cluster, and the providers that they talk to.
//!
//! A provider is a config struct that implements [`ProviderConfig`] and is registered with
//! [`Registry::provider`](crate::Registry::provider). It offers [`Capabilities`], which report facts and carry out
//! single actions. Ownership, ordering, retries and safety are decided here, once.

#[cfg(feature = "aws")]
mod aws;
pub mod conformance;
mod error;
mod guard;
mod owner;
mod provider;
mod resources;
mod rest;
pub mod step;
mod sync;
mod throttle;

/// Capability traits are implemented with this attribute.
pub use async_trait::async_trait;

pub use self::{
    error::{ErrorKind, ProviderError, ProviderResult},
    guard::{Clearance, Guard, GuardConfig},
    owner::{Origin, Owner},
    provider::{Capabilities, Provider, ProviderConfig, ProviderRef, Providers},
    resources::{Consistency, Listed, Mark, Observed, Phase, Request, Resources, Wanted},
    sync::{CloudSync, CloudSyncConfig},
};
use crate::{Context, Registry};

pub(super) fn register(registry: Registry) -> Registry {
    #[cfg(feature = "aws")]
    let registry = registry.provider::<aws::AwsConfig>("aws");
    registry
        .section::<Providers>("providers")
        .handler::<CloudSyncConfig>("cloud-sync")
        .provider::<rest::RestConfig>("rest")
}

/// The key of an annotation that belongs to one handler, and is valid whatever the handler is called.
fn annotation_key(prefix: &str, context: &Context) -> String {
    format!("{prefix}{}", context.finalizer().rsplit('/').next().unwrap_or_default())
}
