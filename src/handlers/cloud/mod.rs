//! Handlers that keep a cloud in step with the cluster, and the providers that they talk to.
//!
//! A provider is a config struct that implements [`ProviderConfig`] and is registered with
//! [`Registry::provider`](crate::Registry::provider). It offers [`Capabilities`], which report facts and carry out
//! single actions. Ownership, ordering, retries and safety are decided here, once.

#[cfg(feature = "aws")]
mod aws;
mod balancers;
pub mod conformance;
mod controllers;
mod error;
mod guard;
mod instances;
mod owner;
mod provider;
mod resources;
mod rest;
mod routes;
pub mod step;
mod sync;
mod throttle;

/// Capability traits are implemented with this attribute.
pub use async_trait::async_trait;

pub use self::{
    balancers::{Backend, Ingress, LoadBalancers},
    error::{ErrorKind, ProviderError, ProviderResult},
    guard::{Clearance, Guard, GuardConfig},
    instances::{Address, Instance, Instances, Presence},
    owner::{Origin, Owner},
    provider::{Capabilities, Provider, ProviderConfig, ProviderRef, Providers},
    resources::{Consistency, Listed, Mark, Observed, Phase, Request, Resources, Wanted},
    routes::{IpNet, Route, Routes},
    sync::{CloudSync, CloudSyncConfig},
};
use crate::{Context, Registry};

pub(super) fn register(registry: Registry) -> Registry {
    #[cfg(feature = "aws")]
    let registry = registry.provider::<aws::AwsConfig>("aws");
    controllers::register(registry)
        .section::<Providers>("providers")
        .handler::<CloudSyncConfig>("cloud-sync")
        .provider::<rest::RestConfig>("rest")
}

/// The key of an annotation that belongs to one handler, and is valid whatever the handler is called.
fn annotation_key(prefix: &str, context: &Context) -> String {
    format!("{prefix}{}", context.finalizer().rsplit('/').next().unwrap_or_default())
}
