//! A Kubernetes sidecar that sends every add, update and delete to pluggable handlers.
#![allow(dead_code, unused_imports)]

pub mod backoff;
pub mod cluster;
mod event;
pub mod expr;
pub mod handler;
pub mod handlers;
pub mod object;
mod ownership;
pub mod reconcile;
pub mod settings;
pub mod source;
pub mod transport;

pub use self::{
    event::{Cause, Event, EventId, EventType},
    handler::{Context, Failure, Handler, HandlerConfig, HandlerResult, Outcome, Profile},
    object::{Key, Object},
    settings::Registry,
};
