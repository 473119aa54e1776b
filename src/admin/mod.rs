//! How a running instance is seen from outside: health, metrics, and the calls behind `status`, `tail` and `confirm`.

mod authorize;
mod client;
mod configz;
mod health;
mod local;
mod metrics;
mod socket;
mod status;

use std::path::Path;

use anyhow::Context as _;
use axum::{Router, middleware, routing::get};
use tokio::task::JoinSet;
use tokio_util::sync::CancellationToken;

use self::{authorize::Authorizer, health::Reasons};
pub(crate) use self::{
    client::Client,
    local::{Delivery, TailFilter, TailLine},
    status::{Phase, Status, Target},
};
use crate::{cluster::Cluster, config::Admin, manager::Instance, transport::server::Server};

/// Opens the private socket of the file at `path`, and the listeners of `admin`. They serve until the set is dropped,
/// so that probes are answered throughout a stop.
pub(crate) async fn serve(
    admin: &Admin,
    path: &Path,
    instance: &Instance,
    cluster: &Cluster,
) -> anyhow::Result<JoinSet<()>> {
    let mut tasks = JoinSet::new();
    let metrics = || Router::new().route("/metrics", get(metrics::scrape));
    if let Some(address) = admin.listen {
        let mut guarded = metrics();
        if admin.authorize {
            guarded = guarded.route_layer(middleware::from_fn_with_state(Authorizer::new(cluster), authorize::guard));
        }
        let router = guarded.merge(health::routes(Reasons::Withheld)).with_state(instance.clone());
        let server = Server::bind(address, admin.tls.as_ref()).await.context("admin.listen")?;
        tracing::info!("serving health and metrics on {}", server.local_addr()?);
        tasks.spawn(server.serve(router, CancellationToken::new()));
    }

    let private = local::routes().merge(metrics()).merge(health::routes(Reasons::Given)).with_state(instance.clone());
    if let Some(address) = admin.local {
        let server = Server::bind(address, None).await.context("admin.local")?;
        tracing::info!("serving status, tail and confirm on {}", server.local_addr()?);
        let router = private.clone().layer(middleware::from_fn(local::refuse_web_pages));
        tasks.spawn(server.serve(router, CancellationToken::new()));
    }
    match socket::bind(path).await {
        Ok(listener) => _ = tasks.spawn(socket::serve(listener, private)),
        Err(error) => tracing::warn!("no private socket, so status, tail and confirm need admin.local: {error:#}"),
    }
    Ok(tasks)
}
