//! Scenes in which one feature works alone at scale. Each checks its result, panics if that is wrong, and prints its
//! figures with [`figure`].

mod cloud;
mod cloud_controllers;
mod operator;
mod process;
mod sinks;

use std::{fmt::Display, path::PathBuf};

use futures::{StreamExt as _, future::LocalBoxFuture};
use testkit::{ControlPlane, Crwatcher};

/// A name, the number of objects, and how to play it, as in `("file", 1_000, |scale| Box::pin(file::play(scale)))`.
pub type Scene = (&'static str, usize, fn(Scale) -> LocalBoxFuture<'static, ()>);

#[rustfmt::skip]
pub const SCENES: &[Scene] = &[
    ("restart", 20_000, |scale| Box::pin(process::restart(scale))),
    ("relists", 2_000, |scale| Box::pin(process::relists(scale))),
    ("takeover", 1_000, |scale| Box::pin(process::takeover(scale))),
    ("check", 5_000, |scale| Box::pin(process::check(scale))),
    ("cloud", 1_000, |scale| Box::pin(cloud::play(scale))),
    ("operator", 1_000, |scale| Box::pin(operator::play(scale))),
    ("file", 20_000, |scale| Box::pin(sinks::file(scale))),
    ("nats", 50_000, |scale| Box::pin(sinks::nats(scale))),
    ("exec", 20_000, |scale| Box::pin(sinks::exec(scale))),
    ("cloud-controllers", 1_000, |scale| Box::pin(cloud_controllers::play(scale))),
];

pub struct Scale {
    pub binary: PathBuf,
    pub size: usize,
}

impl Scale {
    /// crwatcher as an administrator of `cluster`.
    pub fn crwatcher(&self, cluster: &ControlPlane, config: &str) -> Crwatcher {
        Crwatcher::new(&self.binary).kubeconfig(cluster.kubeconfig()).config(config)
    }
}

/// Runs `write(0)` to `write(count - 1)`, as many at once as keep the API server busy.
pub async fn write_all<F: Future>(count: usize, write: impl FnMut(usize) -> F) {
    futures::stream::iter(0..count).map(write).buffer_unordered(8).count().await;
}

pub fn figure(what: &str, value: impl Display) {
    println!("  {what:<58} {value}");
}
